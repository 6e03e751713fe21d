"""What the state machine costs the driver in a large sweep, on simulated nodes."""

import gc
import random
import sys
import time
from types import FunctionType, ModuleType

import click
import numpy as np

from simulator import Hardware, Headroom, Job, Lags, Scenario, Step
from tune_headroom.core import events
from tune_headroom.core.machine import Instruction, Machine
from tune_headroom.units import GiB, MiB, format_bytes

_KINDS = {
    events.Reported: "result",
    events.NodeRead: "reading",
    events.Tick: "look that admits none",
}


class TimedMachine(Machine):
    """Keeps the CPU seconds of each result, reading and admission."""

    costs: dict[str, list[float]]

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        began = time.thread_time()
        instructions = super().handle(event, now)
        spent = time.thread_time() - began
        if admitted := sum(getattr(each, "action", "") == "admit" for each in instructions):
            self.costs["admission"] += [spent / admitted] * admitted
        elif kind := _KINDS.get(type(event)):
            self.costs[kind].append(spent)
        return instructions


def deep_size(root: object) -> int:
    seen, pending, total = set(), [root], 0
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen.add(id(item))
            total += sys.getsizeof(item)
            pending += gc.get_referents(item)
    return total


def scenario(trials: int, nodes: int) -> Scenario:
    rng, jobs = random.Random(0), []
    for index in range(trials):
        width, depth = rng.choice((128, 256, 512, 1024)), rng.randint(2, 8)
        config = {"width": width, "depth": depth, "lr": 10 ** rng.uniform(-5, -1)}
        step = Step(rng.uniform(4.5, 5.5), width * depth * MiB // 5)
        jobs.append(Job(f"t{index}", config, [step] * 3))
    # The fleet spreads its syncs over the nodes, at 200 a second in all.
    lags = Lags(busy_sync=max(nodes / 200, 0.1), calm_sync=max(nodes / 200, 0.25))
    return Scenario(jobs=jobs, nodes=[Hardware(4 * GiB, 8, 8)] * nodes, lags=lags)


@click.command(help=__doc__)
@click.option("--trials", default=10_000, show_default=True, type=click.IntRange(min=100))
@click.option("--nodes", default=100, show_default=True, type=click.IntRange(min=1))
def main(trials: int, nodes: int) -> None:
    driver = Headroom(scenario(trials, nodes), machine_class=TimedMachine)
    kinds = ("result", "admission", "reading", "look that admits none")
    costs: dict[str, list[float]] = {kind: [] for kind in kinds}
    TimedMachine.costs = costs
    sizes = []

    def weigh() -> None:
        sizes.append(deep_size(driver.runtime.ledger))
        driver.log.clear()
        driver.clock.after(60, weigh)

    driver.clock.after(60, weigh)
    # Otherwise the collector would charge the simulator's own objects to the machine.
    gc.freeze()
    outcome = driver.run()

    click.echo(f"{len(outcome.finished)} trials on {nodes} nodes, {outcome.kills} kills")
    click.echo(f"Largest state: {format_bytes(max(sizes, default=0))}\n")
    click.echo("| ms per | Median | p99 | Mean, second tenth | Mean, ninth tenth |")
    click.echo("|---|---|---|---|---|")
    for kind, seconds in costs.items():
        tenths = np.array_split(seconds, 10)
        figures = (*np.percentile(seconds, [50, 99]), tenths[1].mean(), tenths[8].mean())
        click.echo(f"| {kind} | " + " | ".join(f"{1000 * value:.3f}" for value in figures) + " |")


if __name__ == "__main__":
    main()
