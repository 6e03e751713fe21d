"""Scenarios for the simulator: the real benchmark's workloads, and seeded families of others."""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import replace

from benchmarks.workloads import PROCESS_MIB, Config, Workload, loss
from simulator import Hardware, Job, Scenario, Step
from tune_headroom.units import GiB, MiB

Shape = Callable[[float, int], list[tuple[float, float, bool]]]
"""From a trial's seconds and steps to its steps: seconds, share of its peak, whether it reports."""


_AGENT_AND_FORK_SERVER = 200 * MiB
HOURS = 4 * 3600
_CORES_PER_TRIAL = (0.5, 1.0, 2.0)
"""Kept busy by a trial that asks Ray for one: by its loader's workers, say."""
_CONTEXT = 300 * MiB
_PARKED_SHARES = (0.2, 0.33, 0.6, 0.9)
"""Of a step's need. Small transformers keep a third, large models with small batches nearly all."""


def under_plugin(scenario: Scenario) -> Scenario:
    """Its own processes take room. Rivals start actors as cheaply, and pay nothing for that."""
    nodes = [replace(node, room=node.room - _AGENT_AND_FORK_SERVER) for node in scenario.nodes]
    return replace(scenario, nodes=nodes)


def replay(workload: Workload, seed: int, trials: int | None = None) -> Scenario:
    on_card = workload.pool == "gpu"

    def job(index: int, config: Config) -> Job:
        steps = [
            Step(seconds, gpu=int((workload.process_mib + mib) * MiB))
            if on_card
            else Step(seconds, int(mib * MiB))
            for seconds, mib in workload.steps(config)
        ]
        score, cores = loss(config, 0) if workload.rungs else 0.0, workload.trainable == "xgboost"
        return Job(f"t{index}", config, steps, score, cores=float(cores))

    room = workload.room_mib * MiB
    return Scenario(
        jobs=[job(*item) for item in enumerate(workload.configs(seed, trials))],
        nodes=[
            Hardware(8 * GiB if on_card else room, workload.cpus, 2, (room,) if on_card else ())
        ],
        gpus=1 / workload.cpus if on_card else 0.0,
        reuse=workload.reuse_actors,
        learning=bool(workload.rungs),
        rungs=workload.rungs,
        seed=seed,
    )


def _even(share: Callable[[float], float]) -> Shape:
    return lambda seconds, count: [
        (seconds / count, share(done / count), True) for done in range(1, count + 1)
    ]


def _validating(first_validation: float) -> Shape:
    """Loads data for a 24th of its time, first reports after a 12th, and doubles to validate."""

    def shape(seconds: float, count: int) -> list[tuple[float, float, bool]]:
        epoch = seconds / 24
        steps = [(epoch, 0.15, False)]
        for done in range(1, 24):
            if done / 23 < first_validation:
                steps.append((epoch, 0.5, True))
            else:
                steps += [(0.9 * epoch, 0.5, False), (0.1 * epoch, 1.0, True)]
        return steps

    return shape


SHAPES: dict[str, Shape] = {
    "flat": _even(lambda progress: 1.0),
    "growing": _even(lambda progress: progress),
    "saturating": _even(lambda progress: min(0.3 + 2 * progress, 1.0)),
    "spike": _even(lambda progress: 1.0 if progress == 1 else 0.4),
    "validating": _validating(0.0),
    "validating-late": _validating(0.7),
    "silent": lambda seconds, count: [(seconds / 20, 0.3, False), (0.95 * seconds, 1.0, True)],
}


def in_hours(workload: Workload, seed: int) -> Scenario:
    """The workload's configs as four-hour trials that validate, on a machine 16 times as large."""
    scenario, rng = replay(workload, seed), random.Random(seed)
    cores = rng.choice(_CORES_PER_TRIAL)
    usual = statistics.median(job.seconds for job in scenario.jobs)

    def lengthened(job: Job) -> Job:
        seconds = HOURS * job.seconds / usual * rng.uniform(0.95, 1.05)
        host = 16 * (job.peak("host") + PROCESS_MIB * MiB)
        steps = [
            Step(time, int(host * share), 0, reports)
            for time, share, reports in SHAPES["validating"](seconds, 0)
        ]
        return replace(job, steps=steps, cores=cores)

    return replace(
        scenario,
        jobs=[lengthened(job) for job in scenario.jobs],
        nodes=[replace(node, room=16 * node.room, cores=16) for node in scenario.nodes],
    )


def _config(rng: random.Random) -> Config:
    return {
        "width": rng.choice((64, 96, 128, 192, 256)),
        "depth": rng.randint(2, 6),
        "batch": rng.choice((16, 32, 64)),
        "lr": 10 ** rng.uniform(-5, -1),
        "optimizer": rng.choice(("adam", "sgd")),
    }


def _share_of_largest(law: str, config: Config, rng: random.Random) -> float:
    width, depth, batch = config["width"] / 256, config["depth"] / 6, config["batch"] / 64
    shares = {
        "product": width * depth * batch,
        "sum": 0.5 * width**2 * depth + 0.45 * width * batch + 0.05,
        "tail": 0.02 + 0.98 * width**2 * depth * batch,
        "unrelated": math.exp(rng.uniform(math.log(0.08), 0)),
    }
    return float(shares[law] * rng.uniform(0.97, 1.0))


def _training(steps: list[Step], parked_share: float, *, validates: bool) -> list[Step]:
    """It takes optimizer steps, except while it loads and while it validates."""
    peak = max(step.gpu for step in steps)
    return [
        step
        if not (index or step.reports) or (validates and step.gpu == peak)
        else step._replace(parked=int(_CONTEXT + (step.gpu - _CONTEXT) * parked_share))
        for index, step in enumerate(steps)
    ]


def drawn(
    name: str,
    seed: int,
    *,
    on_card: bool = False,
    hooked: bool = False,
    hours: bool = True,
    shape: Shape | None = None,
) -> tuple[Scenario, bool]:
    """A random scenario of one shape, and whether its configs explain its sizes."""
    rng, shape = random.Random(f"{name}/{seed}/{on_card}"), shape or SHAPES[name]
    seconds, cores = HOURS if hours else (12, 300)[seed % 2], rng.choice(_CORES_PER_TRIAL)
    room = rng.choice((2, 4, 8) if seconds < 60 else (8, 32, 128)) * GiB
    card = rng.choice((8, 24, 80)) * GiB
    largest = (card if on_card else room) * rng.uniform(0.35, 0.8)
    law = rng.choice(("product", "product", "sum", "tail", "unrelated"))
    larger_take_longer, count = rng.random() < 0.5, rng.choice((6, 10, 20))
    jobs = []
    for index in range(rng.choice((20, 32, 48))):
        config = _config(rng)
        share = _share_of_largest(law, config, rng)
        length = seconds * rng.uniform(0.95, 1.05) * (0.6 + 1.5 * share) ** larger_take_longer
        steps = [
            # A trial that is loading its data has yet to touch the card.
            Step(time, 256 * MiB, (part > 0.15) * int(_CONTEXT + largest * share * part), reports)
            if on_card
            else Step(time, int(largest * share * part), 0, reports)
            for time, part, reports in shape(length, count)
        ]
        if on_card:
            steps = _training(steps, _PARKED_SHARES[seed % 4], validates="validating" in name)
        jobs.append(Job(f"t{index}", config, steps, loss(config, 0), cores=cores))
    slots = rng.choice((8, 16, 32))
    hardware = Hardware(room, slots, cores=slots)
    if on_card:
        hardware = replace(hardware, room=64 * GiB, cards=(card,) * rng.choice((1, 1, 2)))
    pruned = rng.random() < 0.25
    scenario = Scenario(
        jobs=jobs,
        nodes=[hardware],
        # A cap may put as many on a card as there are slots, so the plugin may too.
        gpus=1 / slots if on_card else 0.0,
        hooked=hooked,
        reuse=rng.random() < 0.2,
        learning=pruned,
        rungs=(2, 4) if pruned else (),
        seed=seed,
    )
    return scenario, law != "unrelated"


def plentiful(shape: str, seed: int) -> Scenario:
    """All slots' trials together take a fifth to a half of the room."""
    scenario, _ = drawn(shape, seed, hours=seed % 3 == 2)
    hardware = replace(scenario.nodes[0], slots=(slots := (16, 32)[seed % 2]), cores=slots)
    peaks = sorted(job.peak("host") + scenario.actor for job in scenario.jobs)
    room = int(sum(peaks[-hardware.slots :]) * random.Random(seed).uniform(2, 5))
    return replace(scenario, nodes=[replace(hardware, room=room)])


def two_nodes(workload: Workload, seed: int) -> Scenario:
    scenario = replay(workload, seed)
    [node] = scenario.nodes
    return replace(scenario, nodes=[node, replace(node, room=node.room * 3 // 4)])


def twelve_growing(seed: int) -> Scenario:
    """Twelve trials without checkpoints start small and grow to a third of the room each."""
    rng, room = random.Random(seed), 3 * GiB
    steps = [Step(1.0, (room // 3 - 100 * MiB) * done // 10) for done in range(1, 11)]
    jobs = [Job(f"t{index}", {"lr": rng.random()}, steps) for index in range(12)]
    return Scenario(jobs=jobs, nodes=[Hardware(room, (8, 12, 16)[seed % 3])], seed=seed)


def shared_card(seed: int, *, direct: bool) -> Scenario:
    """Trials of 0.4 to 3.4 GiB on an 8 GiB card. With `direct`, one setting is the size."""
    rng, jobs = random.Random(seed), []
    for index in range(32):
        config = _config(rng)
        gib = 0.4 + 3 * _share_of_largest("product", config, rng)
        if direct:
            gib = rng.uniform(0.4, 3.4)
            config = {"gib": gib, "lr": config["lr"]}
        jobs.append(Job(f"t{index}", config, [Step(0.5, gpu=int(gib * GiB))] * 6))
    nodes = [Hardware(8 * GiB, 8, 2, (8 * GiB,))]
    return Scenario(
        jobs=jobs, nodes=nodes, gpus=0.125, learning=True, reuse=seed % 2 == 1, seed=seed
    )
