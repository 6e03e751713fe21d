"""Sweeps under real cgroup v2 limits. `python -m integration.guest` runs them in a guest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from integration import trainables
from integration.clusters import Clusters
from integration.guest.__main__ import MARK
from integration.lab import BetweenSteps, Lab, finished, wait_until
from integration.nodes import headed_by_a_node_without_cpus
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import MiB

if MARK not in Path("/proc/cmdline").read_text():
    pytest.exit("These checks write to cgroups. Run them with: python -m integration.guest")

TOP = Path("/sys/fs/cgroup")
NO_MONITOR = {"RAY_memory_monitor_refresh_ms": "0"}
CROWD = {"mib": 350, "seconds": 0.5}
"""Six of these take twice the room that `Group.leave` gives by default."""


class Group:
    """A cgroup whose processes are in a child of it, as under Slurm and systemd."""

    def __init__(self, name):
        self.path = TOP / name
        (self.path / "step").mkdir(parents=True)
        for parent in (TOP, self.path):
            (parent / "cgroup.subtree_control").write_text("+memory +cpu")
        self.set("memory.swap.max", 0)

    def set(self, name, value):
        (self.path / name).write_text(str(value))

    def read(self, name, key):
        return int(dict(map(str.split, (self.path / name).read_text().splitlines()))[key])

    def enter(self):
        (self.path / "step/cgroup.procs").write_text(str(os.getpid()))

    def leave(self, mib=1200, *, under="memory.max"):
        """Sets a limit that far from what is in use."""
        used = self.read("memory.stat", "anon") + self.read("memory.stat", "shmem")
        self.set(under, used + mib * MiB)

    @property
    def kills(self):
        return self.read("memory.events", "oom_kill")


def leave_group():
    (TOP / "cgroup.procs").write_text(str(os.getpid()))


@pytest.fixture
def group(request):
    yield Group("".join(filter(str.isalnum, request.node.name)))
    leave_group()


@pytest.fixture
def start(group):
    clusters = Clusters()
    group.enter()
    yield clusters.start
    clusters.stop()


def sweep(lab, space=CROWD, trials=6, *, plugin=True, meanwhile=lambda: None):
    scheduler = MemoryAwareScheduler() if plugin else None
    run = {"callbacks": [BetweenSteps(meanwhile)]}
    results = lab.fit(trainables.steady, space, num_samples=trials, scheduler=scheduler, run=run)
    print(f"\n{finished(results)} of {trials} finished; {len(lab.journal('requeue'))} requeued")
    return finished(results)


def sources(lab):
    return " ".join(pool["source"] for pool in lab.journal("pool"))


@pytest.mark.parametrize("plugin", [True, False], ids=["plugin", "stock"])
def test_a_limit_on_a_parent_which_ray_does_not_see(lab, group, start, plugin):
    start()
    group.leave()
    done = sweep(lab, plugin=plugin)
    print(group.kills, "kernel kills")
    assert (done == 6, group.kills == 0) == (plugin, plugin)


def test_a_limit_that_is_lowered_in_mid_run_kills_and_is_followed(lab, group, start):
    start(env=NO_MONITOR)
    group.leave(2400)

    def lower():
        if not group.kills and len([s for s in lab.events("step") if s["step"] == 3]) >= 3:
            group.leave(-400)
            wait_until(lambda: group.kills)
            lab.signal("lowered")

    assert sweep(lab, {**CROWD, "last_step_awaits": "lowered"}, meanwhile=lower) == 6
    print(group.kills, "kernel kills")
    first, *_, last = (pool["limit"] for pool in lab.journal("pool"))
    assert last < first
    assert lab.journal("requeue")


@pytest.mark.parametrize("limit", ["memory.high", "memory.max"])
def test_with_swap_nothing_would_be_killed_and_the_limit_holds_all_the_same(
    lab, group, start, limit
):
    start(env=NO_MONITOR)
    group.set("memory.swap.max", "max")
    group.leave(under=limit)
    swapped = []
    swap = group.path / "memory.swap.current"
    assert sweep(lab, meanwhile=lambda: swapped.append(int(swap.read_text()))) == 6
    print(max(swapped) // MiB, "MiB swapped")
    assert limit in sources(lab)
    assert 2 <= lab.most_at_once <= 3
    assert max(swapped) < CROWD["mib"] * MiB


def test_a_container_with_a_small_shm(lab, group):
    """As under Docker: the limit is at the top of the cgroup mount, where Ray finds it too."""
    group.set("memory.max", 2200 * MiB)
    inside = (
        "umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && "
        "mount -t tmpfs -o size=64m shm /dev/shm && "
        f"exec {sys.executable} -c 'import integration.guest.checks as c; c.contained()' $0"
    )
    (group.path / "cgroup.subtree_control").write_text("-memory -cpu")
    (group.path / "cgroup.procs").write_text(str(os.getpid()))
    subprocess.run(["unshare", "--cgroup", "--mount", "sh", "-c", inside, lab.folder], check=True)
    assert "Ray's memory monitor (95% of 2.15 GiB)" in sources(lab)
    assert not lab.journal("requeue")
    assert group.kills == 0


def contained():
    Clusters().start()
    sys.exit(sweep(Lab(Path(sys.argv[1]))) != 6)


def test_rays_resource_isolation(lab, group):
    clusters = Clusters()
    reserved = {"system_reserved_cpu": 1, "system_reserved_memory": 4400 * MiB}
    clusters.start(enable_resource_isolation=True, cgroup_path=str(group.path), **reserved)
    try:
        assert sweep(lab) == 6
    finally:
        clusters.stop()
    assert "/user memory.high" in sources(lab) or "resource isolation" in sources(lab)
    assert not lab.journal("requeue")


def test_a_pod_that_the_kernel_kills_as_a_whole(lab, group):
    group.set("memory.oom.group", 1)
    with headed_by_a_node_without_cpus() as nodes:
        group.enter()
        pod = nodes.add(cpus=2)
        leave_group()
        group.leave()

        def squeeze():
            if not group.kills and len(lab.events("step")) == 6:
                group.leave(-100)
                wait_until(lambda: group.kills)
                nodes.add(cpus=2)
                lab.signal("replaced")

        assert sweep(lab, {**CROWD, "last_step_awaits": "replaced"}, 4, meanwhile=squeeze) == 4
        assert pod.node_id not in {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    print(group.kills, "kernel kills")
    reasons = [record["reason"] for record in lab.journal("requeue")]
    assert reasons == ["its node was lost near its memory limit"] * 2
