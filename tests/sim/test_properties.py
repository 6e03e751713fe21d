"""What holds of every sweep, on seeded random ones."""

import random

import pytest

from tests.sim.sweeps import ROOM, job
from tune_headroom.sim import Fault, FixedCap, Hardware, Headroom, Outsider, Scenario
from tune_headroom.units import MiB

SHAPES = [(1, 1, 1), (0.25, 0.5, 0.75, 1), (0.3, 0.3, 0.3, 1), (0.5, 1, 0.5, 1)]
SEEDS = range(12)


def scenario(seed, *, mishaps):
    rng = random.Random(seed)
    pool, shares = rng.choice(("host", "host", "gpu")), rng.choice(SHAPES)
    seconds = rng.choice((0.5, 0.5, 30))
    length = seconds * len(shares) + 3
    sizes = [rng.choice((100, 300, 900, 1700, 3000)) for _ in range(7)]
    cards = (ROOM,) * rng.choice((1, 2)) if pool == "gpu" else ()
    nodes = [Hardware(ROOM, rng.choice((3, 8)), rng.choice((2, 8)), cards)] * rng.choice((1, 2))
    outsiders, faults, leftover = [], [], (0, 0.0)
    if mishaps:
        arrival = rng.uniform(0, length)
        stay = [(arrival, rng.choice((800, 2500)) * MiB), (arrival + length, 0)]
        outsiders = [Outsider(stay, card=0 if cards else None)]
        faults = [Fault(rng.uniform(0, 2 * length), "agent")]
        faults += [Fault(rng.uniform(0, 2 * length), "node", 1)] * (len(nodes) - 1)
        leftover = (rng.choice((0, 300)) * MiB, length)
    return Scenario(
        jobs=[
            job(f"t{index}", mib, shares=shares, seconds=seconds, pool=pool, leftover=leftover)
            for index, mib in enumerate(sizes)
        ],
        nodes=nodes,
        gpus=0.25 if cards else 0.0,
        reuse=rng.random() < 0.4,
        checkpoints=rng.random() < 0.3,
        learning=rng.random() < 0.3,
        reorder=rng.random() < 0.7,
        outsiders=outsiders,
        faults=faults,
        seed=seed,
    )


class Audited(Headroom):
    """Checks Ray's books after every plan."""

    def _plan(self):
        super()._plan()
        for node in self.planner.nodes.values():
            holders = list(node.holders())
            assert len(holders) <= node.resources["CPU"]
            for card in node.cards.values():
                assert sum(demand.card_share for demand, cards in holders if card in cards) <= 1


@pytest.mark.parametrize("mishaps", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_trial_that_fits_finishes_once_and_nothing_is_left_behind(seed, mishaps):
    sweep = scenario(seed, mishaps=mishaps)
    driver = Audited(sweep)
    outcome = driver.run()

    assert not outcome.stalled
    assert sorted(outcome.finished) == sorted(job.name for job in sweep.jobs)
    assert not driver.planner.tickets
    assert not list(driver.planner.leases())
    actors = [actor for machine in driver.machines for actor in machine.actors.values()]
    assert all(actor.state in ("gone", "idle") and not actor.suspended for actor in actors)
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
