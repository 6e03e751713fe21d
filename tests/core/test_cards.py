"""Trials whose bytes are elsewhere than on the one card that they asked for."""

import itertools

import pytest

from tests.core.card_scene import CardScene
from tune_headroom.core import cards
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.readings import WorkerReading
from tune_headroom.diagnostics import cards as advice
from tune_headroom.units import GiB


def closed(scene):
    return {int(each.card): each.share for each in cards.to_close(scene.ledger, scene.now)}


def told(scene, trial):
    return dict(advice.on_attempt(scene.ledger.attempt(trial), trial, ended=True))


def test_trials_whose_workers_get_whole_cards_are_left_to_ray():
    scene = CardScene(4, gpus=0).taught({0: 5}, nested=1.0)
    scene.queue(*"abcde")
    assert scene.running == {trial: [] for trial in "abcde"}
    scene.holds("a", {2: 5}, nested=1.0)
    assert (scene.running["a"], closed(scene), told(scene, "a")) == ([2], {}, {})


def test_a_full_card_is_closed_to_workers_until_they_have_another():
    scene = CardScene(2, gpus=0).taught({0: 5}, nested=1.0)
    scene.outsider(0, 6)
    scene.queue("a")
    assert closed(scene) == {0: 1.0}
    scene.holds("a", {1: 5}, nested=1.0)
    assert closed(scene) == {}


def test_with_every_card_full_such_a_trial_waits_and_is_told_why():
    scene = CardScene(1, gpus=0).taught({0: 5}, nested=1.0)
    scene.outsider(0, 6)
    scene.queue("a")
    assert not scene.running
    assert "GPU 0" in scene.wait and "colleague" in scene.wait


def test_workers_with_a_part_of_a_card_are_admitted_by_bytes_in_rays_order():
    scene = CardScene(2, gpus=0).taught({0: 3}, nested=0.25)
    scene.queue(*"abcde")
    assert scene.running == {"a": [0], "b": [0], "c": [1], "d": [1]}
    assert closed(scene) == {0: 0.5, 1: 0.5}


def test_workers_on_another_node_are_no_leftovers_there_and_free_their_card_here():
    scene = CardScene(1, gpus=0).taught({0: 3}, nested=0.25)
    scene.queue("a")
    attempt = scene.ledger.attempt("a")
    guest = WorkerReading(attempt.lease, "starting", {"far/host": GiB}, nested={"far/0": 0.25})
    scene.read({attempt.worker: guest}, node="far")
    far = scene.ledger.nodes["far"]
    assert (far.leftovers(far.host), attempt.cards) == ({}, ())


def test_trials_that_ask_for_no_card_are_admitted_by_the_one_that_they_pick():
    scene = CardScene(2, gpus=0).taught({1: 3}, picked=[1])
    scene.queue(*"abcd")
    assert scene.running == {"a": [1], "b": [1]}
    assert "GPU 1" in scene.wait
    scene.holds("a", {1: 3}, picked=[1])
    assert "uses GPU 1 without asking" in told(scene, "a")["cards-unasked"]


def test_trials_that_pick_another_card_than_they_are_given_are_admitted_by_that():
    scene = CardScene(2, gpus=0.25)
    scene.queue("first")
    scene.holds("first", {1: 3}, picked=[1])
    assert "was given GPU 0 but uses GPU 1" in told(scene, "first")["card-picked"]
    scene.finish("first")
    scene.taught({1: 3}, picked=[1]).queue(*"abcd")
    assert list(scene.running) == ["a", "b"]
    assert "GPU 1" in scene.wait


def test_trials_that_pick_different_cards_are_not_tied_to_one():
    scene = CardScene(2, gpus=0).taught({0: 5}, picked=[0])
    scene.queue("first")
    scene.holds("first", {1: 5}, picked=[1])
    scene.finish("first")
    scene.queue(*"abc")
    assert scene.running == {"a": [0], "b": [1]}


def test_a_stray_context_on_another_card_is_charged_but_is_no_pick():
    scene = CardScene(2, gpus=1).taught({0: 5})
    scene.queue("a")
    scene.holds("a", {1: 0.3}, picked=[1])
    scene.holds("a", {0: 5, 1: 0.3}, picked=[1])
    scene.queue("b")
    assert (scene.running["b"], told(scene, "a")) == ([1], {})


@pytest.mark.parametrize(("taken", "runs"), [(0, False), (1, True)])
def test_each_card_of_a_trial_needs_room_for_what_it_holds_there(taken, runs):
    scene = CardScene(2, gpus=2).taught({0: 6, 1: 1})
    scene.outsider(taken, 5)
    scene.queue("a")
    assert bool(scene.running) == runs
    assert runs or ("GPU 0" in scene.wait and "colleague" in scene.wait)


@pytest.mark.parametrize("device", [1, None])
def test_a_failure_names_the_card_and_its_holder_and_raises_that_cards_need(device):
    scene = CardScene(2, gpus=2).taught({0: 6, 1: 1})
    scene.outsider(1, 5)
    scene.queue("a")
    scene.holds("a", {0: 6, 1: 2})
    verdict = scene.fail("a", OutOfMemory("gpu", 2 * GiB, device=device))
    assert (verdict.action, verdict.pool, verdict.bytes) == ("requeue", "n/1", 4 * GiB)
    assert "on GPU 1, where colleague (pid 7) held 5.00 GiB" in verdict.reason
    scene.queue("a")
    assert not scene.running
    assert "GPU 1" in scene.wait


@pytest.mark.parametrize(("sizes", "says"), [({0: 6, 1: 0.3}, True), ({0: 6, 1: 2, 2: 2}, False)])
def test_a_trial_that_leaves_most_of_its_cards_empty_is_told(sizes, says):
    scene = CardScene(4, gpus=4)
    scene.queue("a")
    scene.holds("a", sizes)
    assert ('ask for {"gpu": 1}' in told(scene, "a").get("cards-empty", "")) == says
    assert bool(told(scene, "a")) == says


@pytest.mark.parametrize("gib", [0.6, 4])
def test_what_the_driver_holds_is_out_of_the_capacity_and_is_not_waited_for(gib):
    scene = CardScene(1, gpus=1)
    scene.outsider(0, gib, is_driver=True)
    scene.queue("a")
    assert "colleague (pid 7) holds" in advice.on_driver(scene.ledger.nodes["n"])
    scene.holds("a", {0: 0.3})
    verdict = scene.fail("a", OutOfMemory("gpu", int(7.2 * GiB)))
    assert verdict.action == "too_large"
    assert "as colleague (pid 7) holds" in verdict.reason


@pytest.mark.parametrize(("neighbour", "action"), [(1, None), (6, "requeue")])
def test_a_child_that_fails_counts_only_while_its_card_is_full(neighbour, action):
    scene = CardScene(1, gpus=0.5).taught({0: 1})
    scene.queue("a", "b")
    scene.holds("a", {0: neighbour})
    scene.holds("b", {0: 0.3})
    verdict = scene.fail("b", OutOfMemory("gpu", certain=False))
    assert (verdict and verdict.action) == action


@pytest.mark.parametrize("gpus", [0, 0.5, 1, 2])
@pytest.mark.parametrize("taught", [None, {"picked": [2]}, {"nested": 0.25}, {"nested": 1.0}])
def test_whatever_cards_an_actor_has_at_its_gate_it_is_planned_anew_only_once(gpus, taught):
    for ids, others in itertools.product(["1", "10", "210"], ["given", "picked", "nested"]):
        scene = CardScene(3, gpus)
        if taught:
            scene.taught({2: 1}, **taught)
        scene.queue("a")
        attempt, had = scene.ledger.attempt("a"), tuple(f"n/{card}" for card in ids)
        beyond = had[attempt.ticket.demand.card_count :]
        how = {"picked": {"picked": beyond}, "nested": {"nested": dict.fromkeys(beyond, 0.25)}}
        scene.workers[attempt.worker] = WorkerReading(
            attempt.lease, "gated", {"n/host": GiB // 8}, cards=had, **how.get(others, {})
        )
        scene.step()
        scene.decisions.clear()
        scene.step()
        assert attempt.admitted and not scene.decisions, (ids, others)
