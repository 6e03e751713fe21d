"""What holds of every sweep, on seeded random ones."""

import random

import pytest

from simulator import FixedCap, Hardware, Headroom, Scenario
from tests.simulator.faulty import checked, scenario
from tests.simulator.sweeps import ROOM, job

SEEDS = [*range(9), 733, 775, 1915, 2143, 3515, 7252]


@pytest.mark.parametrize("mishaps", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_trial_that_fits_finishes_once_and_nothing_is_left_behind(seed, mishaps):
    sweep = scenario(seed, mishaps=mishaps)
    outcome = checked(sweep)
    if not mishaps and not sweep.gpus:
        assert outcome.kills == 0


@pytest.mark.parametrize("pool", ["host", "gpu"])
@pytest.mark.parametrize("seed", range(2))
def test_known_sizes_are_never_overbooked(seed, pool):
    rng = random.Random(seed)
    sizes = [rng.choice((200, 700, 1300, 2600)) for _ in range(8)]
    trials = [job(f"t{n}", mib, pool=pool, hinted=True) for n, mib in enumerate(sizes)]
    nodes = [Hardware(ROOM, cards=(ROOM,))]
    sweep = Scenario(jobs=trials, nodes=nodes, gpus=0.125 * (pool == "gpu"))
    outcome = Headroom(sweep).run()

    assert (len(outcome.finished), outcome.kills, outcome.restarts) == (8, 0, 0)
    assert outcome.seconds < FixedCap(sweep, 1).run().seconds


def test_one_seed_gives_one_result():
    assert Headroom(scenario(1, mishaps=True)).run() == Headroom(scenario(1, mishaps=True)).run()
