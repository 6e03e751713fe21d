"""Trials with a bundle on another node."""

from tune_headroom.core.ledger import Demand
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.planner import Planner
from tune_headroom.core.readings import NodeReading, PoolReading, WorkerReading
from tune_headroom.units import GiB, MiB

SPREAD = Demand((("front", 1.0),), elsewhere=(("back", 1.0),))


class Scene:
    """Trials' own actors are small and on one node. Their helpers take `helper` on the other."""

    def __init__(self, trials, helper, back_slots=8):
        self.planner, self.now, self.helper, self.back_slots = Planner(), 0.0, helper, back_slots
        for index in range(trials):
            self.planner.enqueue(f"t{index}", {}, SPREAD, self.now, hints={"host": 200 * MiB})

    def step(self, *, report=True):
        self.now += 0.1
        leases = list(self.planner.leases())
        for node, slots, size in (("front", 8, 200 * MiB), ("back", self.back_slots, self.helper)):
            sizes, ours = {f"{node}/host": size}, size * len(leases)
            pool = PoolReading(f"{node}/host", "host", "", 8 * GiB, "", 8 * GiB - ours, ours, 0)
            workers = {a.worker: WorkerReading(a.id, "running", sizes, sizes) for a in leases}
            self.planner.read(node, {node: slots}, NodeReading((pool,), workers), self.now)
        for lease in leases if report else ():
            self.planner.progressed(lease, self.now, {}, self.now, is_report=True)
        self.planner.plan(self.now)
        return [lease.ticket.trial for lease in self.planner.leases()]


def settled(scene):
    return [scene.step() for _ in range(4)][-1]


def test_one_runs_until_it_has_reported_and_then_as_many_as_the_other_node_holds():
    scene = Scene(trials=6, helper=2 * GiB)
    assert scene.step() == scene.step(report=False) == ["t0"]
    assert len(settled(scene)) == 3
    assert "its other bundles need 2.20 GiB" in scene.planner.blocked["front"].reason


def test_the_other_nodes_resources_count():
    assert len(settled(Scene(trials=6, helper=MiB, back_slots=2))) == 2


def test_a_trial_is_not_too_large_while_others_bundles_crowd_it():
    scene, seen = Scene(trials=2, helper=GiB), []
    for _ in range(3):
        beside = len(settled(scene)) - 1
        lease = scene.planner.tickets["t1"].lease
        error = OutOfMemory("host", requested=7 * GiB)
        verdict = scene.planner.judge(lease, error, fate="raised", now=scene.now)
        seen.append((beside, verdict.action))
        scene.planner.end(lease, scene.now)
        scene.planner.enqueue("t1", {}, SPREAD, scene.now)
        if len(seen) == 2:
            assert settled(scene) == ["t0"]
            scene.planner.end(scene.planner.tickets["t0"].lease, scene.now)
            scene.planner.forget("t0")
            for _ in range(15):
                scene.step()
    assert seen == [(1, "requeue")] * 2 + [(0, "too_large")]
