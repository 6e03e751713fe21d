"""Steering on real Ray, with four cards that exist only in its books."""

import os
import time
from contextlib import closing

import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tune_headroom._ray.steering import Steering

CARDS = ["4", "2", "7", "5"]


@pytest.fixture(scope="module")
def node(clusters):
    clusters.start(cpus=1, env={"CUDA_VISIBLE_DEVICES": ",".join(CARDS)}, num_gpus=len(CARDS))
    return ray.get_runtime_context().get_node_id()


@pytest.fixture
def place(node):
    """Steer and create a trial's group, and return the cards it got. None may be left over."""
    groups = []

    def place(gpus, wanted):
        with closing(Steering(node, gpus, wanted)) as steering:
            if outcome(steering) == "unavailable":
                return None
            groups.append(placement_group([{"GPU": gpus}]))
            assert groups[-1].wait(30)
        return cards_of(groups[-1], gpus)

    yield place
    for group in groups:
        remove_placement_group(group)
    assert live_groups() == []


def outcome(steering):
    while (state := steering.poll()) == "working":
        time.sleep(0.01)
    return state


def live_groups():
    return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]


def cards_of(group, gpus):
    ask = ray.remote(
        num_cpus=0,
        num_gpus=gpus,
        max_calls=0,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
    )(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    return set(ray.get(ask.remote(), timeout=60).split(","))


@pytest.mark.parametrize(("gpus", "rounds"), [(0.125, 4), (0.3, 3)])
def test_fractions_go_round_the_cards_against_rays_preference(place, gpus, rounds):
    for card in CARDS[::-1] * rounds:
        assert place(gpus, [card]) == {card}


def test_whole_cards(place):
    assert place(1, ["7"]) == {"7"}
    assert place(2, ["2", "7", "5"]) == {"2", "5"}
    assert place(0.125, CARDS) == {"4"}


def test_a_card_given_whole_to_someone_else_is_unavailable(place):
    assert place(1, ["2"]) == {"2"}
    assert place(0.125, ["2"]) is None
    assert place(2, ["2", "5"]) is None
    assert place(0.125, ["2", "5"]) == {"5"}


def test_a_card_with_too_small_a_share_left_is_unavailable(place):
    assert place(0.75, ["7"]) == {"7"}
    assert place(0.5, ["7"]) is None
    assert place(1, ["7"]) is None
    assert place(0.25, ["7"]) == {"7"}


def test_cards_and_nodes_that_do_not_exist_are_unavailable(place):
    assert place(0.5, ["0"]) is None
    assert place(0.5, []) is None
    assert outcome(Steering(ray.NodeID.from_random().hex(), 0.5, CARDS)) == "unavailable"


@pytest.mark.parametrize("placeholders", [0, 1, 3])
def test_closing_midway_frees_everything(node, place, placeholders):
    steering = Steering(node, 0.125, ["5"])
    while len(live_groups()) < placeholders:
        assert steering.poll() != "unavailable"
    steering.close()
    steering.close()
    assert (steering.poll(), live_groups()) == ("unavailable", [])
    assert place(4, CARDS) == set(CARDS)


@pytest.mark.parametrize("gpus", [0, -1, 1.5, float("nan")])
def test_a_request_that_ray_would_refuse_is_an_error(gpus):
    with pytest.raises(ValueError, match="fraction of one card or a whole number"):
        Steering("node", gpus, CARDS)
