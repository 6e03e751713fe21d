"""Trials with a bundle on another node."""

from tests.core import scene as plain
from tune_headroom.core import events
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.state import Demand
from tune_headroom.units import GiB, MiB

SPREAD = Demand((("front", 1.0),), elsewhere=(("back", 1.0),))


class Scene(plain.Scene):
    """Trials' own actors are small and on one node. Their helpers take `helper` on the other."""

    def __init__(self, trials, helper, back_slots=8):
        super().__init__()
        self.helper, self.back_slots = helper, back_slots
        for index in range(trials):
            self.tell(events.Queued(f"t{index}", {}, SPREAD, {"host": 200 * MiB}))

    def step(self, *, report=True):
        attempts = list(self.ledger.attempts())
        for node, slots, size in (("front", 8, 200 * MiB), ("back", self.back_slots, self.helper)):
            workers = {a.worker: plain.worker(a, size, node=node)[a.worker] for a in attempts}
            self.read(workers, node=node, resources={node: slots})
        for attempt in attempts if report else ():
            self.tell(events.Reported(attempt.ticket.trial, self.now - 100, {}))
        self.plan()
        return [attempt.ticket.trial for attempt in self.ledger.attempts()]


def settled(scene):
    return [scene.step() for _ in range(8)][-1]


def test_one_runs_until_it_has_reported_and_then_as_many_as_the_other_node_holds():
    scene = Scene(trials=6, helper=2 * GiB)
    assert scene.step() == scene.step(report=False) == ["t0"]
    assert len(settled(scene)) == 3
    assert "its other bundles need 2.20 GiB" in scene.ledger.nodes["front"].wait.reason


def test_the_other_nodes_resources_count():
    assert len(settled(Scene(trials=6, helper=MiB, back_slots=2))) == 2


def test_a_trial_is_not_too_large_while_others_bundles_crowd_it():
    scene, seen = Scene(trials=2, helper=GiB), []
    for _ in range(3):
        beside = len(settled(scene)) - 1
        [verdict] = scene.decide(
            events.Failed("t1", OutOfMemory("host", requested=6 * GiB), "raised")
        )
        seen.append((beside, verdict.action))
        scene.tell(events.Queued("t1", {}, SPREAD))
        if len(seen) == 2:
            assert settled(scene) == ["t0"]
            scene.tell(events.Ended("t0", "complete"))
            scene.tell(events.Forgotten("t0"))
            for _ in range(15):
                scene.step()
    assert seen == [(1, "requeue")] * 2 + [(0, "too_large")]
