import random

import pytest

from tune_headroom.core.declines import Declines
from tune_headroom.core.policy import Policy
from tune_headroom.core.state import Demand, Ticket
from tune_headroom.units import GiB, MiB

ROOM = 8 * GiB


def ticket(name, **settings):
    return Ticket(name, Demand(), 0, 0.0, settings=settings, identity=repr(settings))


def declined(declines, tickets, room=ROOM):
    return {decision.trial for decision in declines.among(tickets, {"host": room, "gpu": 0})}


def after(finished, too_large, bound=ROOM):
    declines = Declines(Policy())
    for index, (settings, size) in enumerate(finished):
        declines.finished(ticket(f"done{index}", **settings), {"host": int(size)})
    declines.too_large(ticket("large", **too_large), "host", bound, ROOM)
    return declines


def test_a_repeat_is_declined_until_a_larger_pool_comes():
    declines, queue = after([], {"width": 9}), [ticket("same", width=9), ticket("more", width=99)]
    assert declined(declines, queue) == {"same"}
    assert declined(declines, queue, 2 * ROOM) == set()


def test_a_config_that_has_finished_is_never_declined():
    assert declined(after([({"width": 9}, GiB)], {"width": 9}), [ticket("t", width=9)]) == set()


def test_a_clear_law_declines_what_is_well_beyond_the_room_only():
    finished = [({"width": w}, w * w * MiB) for w in (12, 20, 33, 41, 58, 66, 75, 84)]
    queue = [ticket(str(width), width=width) for width in (60, 88, 130, 170)]
    assert declined(after(finished, {"width": 150}), queue) == {"130", "170"}


LAWS = {
    "square": lambda config, rng: config["width"] ** 2 * MiB,
    "levels off": lambda config, rng: min(config["width"], 80) * 90 * MiB,
    "unrelated": lambda config, rng: rng.uniform(0.1, 0.9) * ROOM,
    "flat": lambda config, rng: GiB,
}


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("seed", range(4))
def test_one_trial_that_diverges_costs_no_config_that_fits(law, seed):
    rng = random.Random(seed)
    configs = [{"width": rng.randint(10, 180), "lr": 10 ** rng.uniform(-5, 0)} for _ in range(60)]
    sized = [(config, LAWS[law](config, rng)) for config in configs]
    fitting = [(config, size) for config, size in sized if size < ROOM]
    done, to_come = fitting[:12], fitting[12:]
    declines = after(done, {**done[0][0], "lr": 1.0}, bound=rng.choice((ROOM, 10**14)))
    queue = [ticket(str(index), **config) for index, (config, _) in enumerate(to_come)]
    assert queue
    assert declined(declines, queue) == set()
