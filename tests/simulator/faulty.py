"""Seeded random sweeps, with mishaps, and what must hold of each."""

import random

from simulator import Fault, Hardware, Headroom, Outsider, Scenario
from tests.simulator.sweeps import ROOM, Validated, job, training
from tune_headroom.units import MiB

SHAPES = [(1, 1, 1), (0.25, 0.5, 0.75, 1), (0.3, 0.3, 0.3, 1), (0.5, 1, 0.5, 1)]


def scenario(seed, *, mishaps):
    rng = random.Random(seed)
    pool, shares = rng.choice(("host", "host", "gpu")), rng.choice(SHAPES)
    seconds = rng.choice((0.5, 0.5, 30))
    length = seconds * len(shares) + 5
    sizes = [rng.choice((100, 300, 900, 1700, 3000)) for _ in range(6)]
    cards = (ROOM,) * rng.choice((1, 2)) if pool == "gpu" else ()
    nodes = [Hardware(ROOM, rng.choice((3, 8)), rng.choice((2, 8)), cards)] * rng.choice((1, 2))
    outsiders, faults, leftover = [], [], (0, 0.0)
    if mishaps:
        arrival = rng.uniform(0, length)
        stay = [(arrival, rng.choice((800, 2500)) * MiB), (arrival + length, 0)]
        outsiders = [Outsider(stay, card=0 if cards else None)]
        faults = [Fault(rng.uniform(0, 2 * length), what) for what in ("agent", "stall", "driver")]
        faults += [Fault(rng.uniform(0, 2 * length), "node", 1)] * (len(nodes) - 1)
        leftover = (rng.choice((0, 300)) * MiB, length)
    jobs = [
        job(f"t{index}", mib, shares=shares, seconds=seconds, pool=pool, leftover=leftover)
        for index, mib in enumerate(sizes)
    ]
    return Scenario(
        jobs=[training(each, (0.3, 1)[seed // 2 % 2]) for each in jobs] if seed % 2 else jobs,
        hooked=bool(seed % 2),
        nodes=nodes,
        gpus=0.25 if cards else 0.0,
        reuse=rng.random() < 0.4,
        checkpoints=rng.random() < 0.3,
        learning=rng.random() < 0.3,
        outsiders=outsiders,
        faults=faults,
        seed=seed,
    )


def checked(sweep):
    """Runs a sweep in which every trial fits, and gives its outcome."""
    driver = Headroom(sweep, machine_class=Validated)
    outcome = driver.run()
    assert not outcome.stalled, "it hung"
    assert not outcome.too_large, "a trial that fits was given up"
    assert not outcome.mistaken, "a memory failure was taken for the user's"
    assert sorted(outcome.finished) == sorted(job.name for job in sweep.jobs), "not once each"
    assert not driver.runtime.ledger.tickets, "a ticket was left"
    assert not list(driver.runtime.ledger.attempts()), "an attempt was left"
    actors = [actor for machine in driver.machines for actor in machine.actors.values()]
    assert all(a.state in ("gone", "idle") and not a.suspended for a in actors), "an actor was left"
    return outcome
