"""What a trial finds in its actor, and what it is handed."""

import pytest

from tests.core.card_scene import CardScene
from tests.core.scene import Scene, worker
from tune_headroom.core import events
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.state import Demand
from tune_headroom.units import GiB


def after_one_that_kept(gib):
    scene = CardScene(1, gpus=1, reuse=True).taught({0: gib})
    scene.queue("a")
    scene.holds("a", {0: gib})
    scene.finish("a", keep=True)
    scene.queue("b")
    return scene


def actions(scene, *wanted):
    return [decision.action for decision in scene.decisions if decision.action in wanted]


def test_an_actor_that_keeps_too_much_for_the_next_trial_is_retired_and_named():
    scene = after_one_that_kept(5)
    assert not scene.running and not actions(scene, "retire")
    scene.step(1.5)
    assert actions(scene, "leak", "retire") == ["leak", "retire"]
    assert any("5.00 GiB of GPU 0" in d.reason for d in scene.decisions if d.action == "leak")


def test_one_that_gives_it_back_within_a_moment_is_reused():
    scene = after_one_that_kept(5)
    [(number, reading)] = scene.workers.items()
    scene.workers[number] = reading._replace(used={**reading.used, "n/0": GiB // 4})
    scene.step()
    assert scene.ledger.attempt("b").reused


@pytest.mark.parametrize(("peak", "credited"), [(3, True), (6, False)])
def test_kept_memory_is_credited_once_a_trial_has_taken_it_over(peak, credited):
    scene = after_one_that_kept(3)
    assert scene.ledger.attempt("b").expected("gpu") > 5 * GiB
    scene.holds("b", {0: peak}, kept={0: 3})
    scene.finish("b", keep=True)
    assert (scene.ledger.kept.beneath("gpu", 3 * GiB) == 0) == credited


def failed_on_top():
    scene = after_one_that_kept(3)
    scene.holds("b", {0: 6}, kept={0: 3})
    verdict = scene.fail("b", OutOfMemory("gpu", 3 * GiB))
    assert (verdict.action, actions(scene, "leak")) == ("requeue", ["leak"])
    assert verdict.bytes < 7 * GiB
    scene.step()
    scene.queue("b")
    return scene


@pytest.mark.parametrize(("alone", "reused_again"), [(6, False), (7.9, True)])
def test_one_failure_on_top_of_it_ends_reuse_unless_the_trial_needs_as_much_alone(
    alone, reused_again
):
    scene = failed_on_top()
    scene.holds("b", {0: alone})
    scene.finish("b", keep=True)
    assert bool(scene.ledger.nodes["n"].idle) == reused_again


@pytest.mark.parametrize(("inputs", "at_once"), [(0, range(5, 9)), (3 * GiB, [2])])
def test_the_first_trials_have_room_to_copy_what_they_are_handed(inputs, at_once):
    scene = Scene()
    scene.tell(events.InputsWeighed(inputs))
    for trial in "abcdefgh":
        scene.tell(events.Queued(trial, {}, Demand((("CPU", 0.1),))))
    # They stay small for a while, as when they import.
    for second in range(20):
        scene.now += 1
        admitted = scene.ledger.nodes["n"].admitted if second else []
        scene.read({k: v for a in admitted for k, v in worker(a, GiB // 8, worked=second).items()})
        scene.plan()
    assert len(admitted) in at_once
