"""The monitor over real processes that stand in for actors."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from tests.puppet import end, linux_only, spawn_fixture  # noqa: F401
from tune_headroom.config.sizes import PoolRule, Size
from tune_headroom.core.readings import Order, Orders
from tune_headroom.forkserver.folders import FORK_SERVER, WORKER_VARIABLE, sweep_directory
from tune_headroom.node.agent import Rounds
from tune_headroom.node.platform import Brief
from tune_headroom.node.registry import Entry
from tune_headroom.probes.host import Ceiling, HostProbe, RayMonitor
from tune_headroom.trial.slot import open_slot, slot_path
from tune_headroom.units import MiB

HOST = "node/host"
ACTOR = """
import pathlib, sys, time
from tune_headroom.trial.gate import Gatekeeper
keeper = Gatekeeper(pathlib.Path(sys.argv[1]), gpus=0)
keeper.begin(int(sys.argv[2]), wait=True)
blocks = []
for _ in range(int(sys.argv[3])):
    blocks.append(b"x" * 2**20)
    time.sleep(0.002)
time.sleep(30)
"""


class FixedHost(HostProbe):
    """A machine with 1000 MiB free, whatever happens."""

    def __init__(self):
        super().__init__(RayMonitor())
        self.root = Path(os.devnull)  # No parked pages either.

    def ceilings(self):
        return [Ceiling("physical memory", 2000 * MiB, 1000 * MiB)]

    def total(self):
        return 2000 * MiB

    def oom_kills(self):
        return 0


class Sweep:
    def __init__(self, limit=None):
        rule = PoolRule(limit and Size.parse(limit), Size.parse("40MiB"))
        self.brief = Brief(uuid.uuid4().hex[:12], rule, PoolRule())
        self.leases, self.actors, self.events = {}, {}, []
        self.replace_monitor()

    def replace_monitor(self):
        self.monitor = Rounds(self.brief, "node", FixedHost(), {}, os.getpid())

    def start(self, lease, *, takes=0, needs=0, go=True):
        self.leases[lease] = Order(lease, go, {HOST: needs * MiB}, needs * MiB, needs * MiB)
        slot = slot_path(sweep_directory(self.brief.sweep, "node"), lease)
        self.actors[lease] = psutil.Popen(
            [sys.executable, "-c", ACTOR, str(slot), str(lease), str(takes)],
            env={**os.environ, WORKER_VARIABLE: f"{self.brief.sweep}/{lease}"},
            stderr=subprocess.DEVNULL,
        )

    def tick(self):
        self.monitor.tick(Orders(dict(self.leases), issued=max(self.actors)))
        self.reading = self.monitor.reading()
        self.events += [(event.action, event.lease) for event in self.reading.events]

    def phase(self, lease):
        worker = self.reading.workers.get(lease)
        return worker and worker.phase

    def until(self, condition):
        deadline = time.monotonic() + 20
        while self.tick() or not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    for module in ("forkserver.folders", "node.registry"):
        monkeypatch.setattr(f"tune_headroom.{module}.shared_directory", lambda: tmp_path)
    sweeps = []
    yield lambda *args: sweeps.append(Sweep(*args)) or sweeps[-1]
    for made in sweeps:
        made.monitor.platform.close()
        for actor in made.actors.values():
            if actor.poll() is None:
                actor.kill()
                actor.wait()


def test_an_actor_waits_at_its_gate_until_its_lease_is_granted_or_withdrawn(sweep):
    sweep = sweep()
    sweep.start(1, go=False)
    sweep.start(2, go=False)
    sweep.until(lambda: sweep.phase(1) == sweep.phase(2) == "gated")
    sweep.leases = {1: Order(1, True, {HOST: MiB})}
    sweep.until(lambda: sweep.phase(1) == "running" and sweep.actors[2].poll() is not None)
    assert sweep.actors[2].returncode == 1


@linux_only
def test_a_worker_whose_actor_was_called_off_is_ended_but_another_nodes_helper_is_not(sweep):
    sweep = sweep()
    for worker in (1, 2):
        environ = {**os.environ, WORKER_VARIABLE: f"{sweep.brief.sweep}/{worker}"}
        sweep.actors[worker] = psutil.Popen(["ray::IDLE", "30"], executable="sleep", env=environ)
    sweep.leases = {1: Order(1, False, {})}
    sweep.until(lambda: len(sweep.reading.workers) == 2)
    assert sweep.actors[1].poll() is None
    sweep.leases = {}
    sweep.until(lambda: sweep.actors[1].poll() is not None)
    assert sweep.actors[2].poll() is None


def test_two_sweeps_do_not_spend_the_same_free_bytes(sweep):
    first, second = sweep(), sweep()
    first.start(1, needs=700)
    first.until(lambda: first.phase(1) == "running")
    second.start(1, needs=700)
    second.until(lambda: second.phase(1) == "gated")
    second.tick()
    assert second.phase(1) == "gated"
    assert second.reading.pools[0].promised > 600 * MiB
    first.leases.clear()
    second.until(lambda: first.tick() or second.phase(1) == "running")


def test_an_agent_that_is_frozen_with_the_registrys_lock_stops_no_other(sweep, tmp_path):
    sweep = sweep()
    with FileLock(tmp_path / "registry.lock"):
        sweep.start(1)
        sweep.until(lambda: sweep.phase(1) == "running")


def test_the_sweep_that_holds_less_is_owed_its_next_trial():
    rich = Entry("a", held={"host": 900}, wanted={"host": 100})
    poor = Entry("b", held={"host": 100}, wanted={"host": 500})
    assert (poor.owed_before(rich, "host"), rich.owed_before(poor, "host")) == (500, 0)


def test_a_growing_trial_is_suspended_for_a_steady_one_and_resumed_after_it(sweep):
    sweep = sweep("200MiB")
    sweep.start(1, takes=80)
    sweep.until(lambda: sweep.reading.pools[0].ours > 80 * MiB)
    sweep.start(2, takes=140)
    sweep.until(lambda: sweep.actors[2].status() == psutil.STATUS_STOPPED)
    sweep.actors[1].kill()
    sweep.actors[1].wait()
    del sweep.leases[1]
    sweep.until(lambda: sweep.reading.workers[2].used[HOST] > 140 * MiB)
    assert sweep.events == [("hold", 2), ("release", 2)]


def test_a_lone_trial_is_evicted_only_past_the_limit(sweep):
    sweep = sweep("60MiB")
    sweep.start(1, takes=200)
    sweep.until(lambda: sweep.events)
    assert sweep.events == [("evict", 1)]
    assert sweep.reading.workers[1].peak[HOST] > 60 * MiB
    sweep.until(lambda: sweep.actors[1].poll() is not None)
    assert sweep.actors[1].returncode == -9


def test_a_new_monitor_takes_over_the_running_trials(sweep):
    sweep = sweep()
    sweep.start(1, takes=30)
    sweep.until(lambda: sweep.reading.pools[0].ours > 30 * MiB)
    abandoned = sweep.monitor
    sweep.replace_monitor()
    sweep.until(lambda: sweep.phase(1) == "running")
    assert sweep.reading.workers[1].peak[HOST] > 30 * MiB
    abandoned.platform.close()


@linux_only
def test_a_new_monitor_finds_what_a_forked_actor_left_behind(sweep, spawn, monkeypatch):
    sweep = sweep()
    sweep.start(2, go=False)
    slot = slot_path(sweep_directory(sweep.brief.sweep, "node"), 1)
    open_slot(slot, create=True)
    monkeypatch.setenv(WORKER_VARIABLE, f"{sweep.brief.sweep}/{FORK_SERVER}")
    actor = spawn()
    actor.run(f"file = open({str(slot)!r}, 'r+b'); slot = mmap.mmap(file.fileno(), 0)")
    actor.start("fork(lambda: private(50), orphan=True)")
    end(actor.process)
    abandoned = sweep.monitor
    sweep.replace_monitor()
    sweep.tick()
    assert sweep.reading.workers[1].used[HOST] > 50 * MiB
    abandoned.platform.close()
