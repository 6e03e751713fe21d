"""Sweeps under real cgroup v2 limits. `python -m integration.guest` runs them in a guest."""

from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port
from ray.cluster_utils import Cluster

from integration import trainables
from integration.guest.__main__ import MARK
from integration.lab import BetweenSteps, finished, wait_until
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import MiB

if MARK not in Path("/proc/cmdline").read_text():
    pytest.exit("These checks write to cgroups. Run them with: python -m integration.guest")

TOP = Path("/sys/fs/cgroup")
TRIAL = {"mib": 700, "seconds": 1}
ROOM_FOR_TWO = 2300


class Job:
    """A cgroup whose processes are in a child of it, as under Slurm and systemd.

    Ray's monitor does not see such a limit, so only the kernel enforces it.
    """

    def __init__(self, pid):
        self.path = TOP / "job"
        (self.path / "step").mkdir(parents=True)
        for parent in (TOP, self.path):
            (parent / "cgroup.subtree_control").write_text("+memory")
        (self.path / "step/cgroup.procs").write_text(str(pid))
        self.set("memory.swap.max", 0)

    def set(self, name, value):
        (self.path / name).write_text(str(value))

    def read(self, name, key):
        return int(dict(map(str.split, (self.path / name).read_text().splitlines()))[key])

    def leave(self, mib, *, under="memory.max"):
        """Sets a limit that far from what is in use."""
        used = self.read("memory.stat", "anon") + self.read("memory.stat", "shmem")
        self.set(under, used + mib * MiB)

    @property
    def kills(self):
        return self.read("memory.events", "oom_kill")


@pytest.fixture(scope="module")
def job():
    # A raylet waits only 15 s for its helpers to tell their ports, which is too short here.
    ports = {"metrics_agent_port": 20001, "metrics_export_port": 20002}
    ports |= {"runtime_env_agent_port": 20003}

    def in_place_of_the_dashboard(node, **options):
        persist_port(
            node.get_session_dir_path(), node.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, -1
        )

    head = {"num_cpus": 4, "no_monitor": True, "include_log_monitor": False, **ports}
    with mock.patch("ray._private.node.Node.start_api_server", in_place_of_the_dashboard):
        cluster = Cluster(True, True, head)
    # Only its workers are limited. Reading Ray's code back in would take minutes here.
    yield Job(cluster.head_node.all_processes["raylet"][0].process.pid)
    ray.shutdown()
    cluster.shutdown()


def sweep(lab, scheduler, meanwhile=lambda: None, **space):
    run = {"callbacks": [BetweenSteps(meanwhile)]}
    space = {**TRIAL, **space}
    results = lab.fit(trainables.steady, space, num_samples=3, scheduler=scheduler, run=run)
    print(f"\n{finished(results)} of 3 finished; {len(lab.journal('requeue'))} requeued")
    return finished(results)


def seen_by_the_agent(lab):
    """The first reading is the driver's own, and the driver is outside the job's cgroup."""
    return lab.journal("pool")[1:]


def test_no_kill_under_the_limit_and_no_loss_when_it_is_lowered(lab, job):
    job.leave(ROOM_FOR_TWO)
    before, until_lowered = job.kills, []

    def lower():
        if not until_lowered and sum(step["step"] == 3 for step in lab.events("step")) == 2:
            until_lowered.append(job.kills - before)
            job.leave(-150)
            wait_until(lambda: job.kills > before)
            lab.signal("lowered")

    assert sweep(lab, MemoryAwareScheduler(), lower, last_step_awaits="lowered") == 3
    print(until_lowered, "kernel kills before the limit was lowered;", job.kills - before, "in all")
    assert until_lowered == [0]
    assert lab.journal("requeue")
    first, *_, last = seen_by_the_agent(lab)
    assert first["source"] == "cgroup /job memory.max"
    assert last["limit"] < first["limit"]


def test_memory_high_is_a_limit_and_swap_is_no_room(lab, job):
    wait_until(lambda: job.read("memory.stat", "anon") < 50 * MiB)
    job.set("memory.max", "max")
    job.set("memory.swap.max", "max")
    job.leave(ROOM_FOR_TWO, under="memory.high")
    swap, swapped = job.path / "memory.swap.current", []
    try:
        assert (
            sweep(lab, MemoryAwareScheduler(), lambda: swapped.append(int(swap.read_text()))) == 3
        )
    finally:
        job.set("memory.high", "max")
        job.set("memory.swap.max", 0)
    print(max(swapped) // MiB, "MiB swapped; up to", lab.most_at_once, "at once")
    assert psutil.swap_memory().total > TRIAL["mib"] * MiB, "the guest has no swap to resist"
    assert seen_by_the_agent(lab)[0]["source"] == "cgroup /job memory.high"
    assert max(swapped) < TRIAL["mib"] * MiB / 2


def test_stock_tune_loses_trials_to_the_kernel(lab, job):
    wait_until(lambda: job.read("memory.stat", "anon") < 50 * MiB)
    job.leave(ROOM_FOR_TWO)
    before = job.kills
    assert sweep(lab, None, seconds=4) < 3
    print(job.kills - before, "kernel kills")
    assert job.kills > before
