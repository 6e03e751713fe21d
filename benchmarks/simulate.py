"""Compare the shipped core with fixed caps and the oracle, on a simulated clock."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import measured, scenarios
from benchmarks.runs import ResultsFile, Run
from benchmarks.workloads import WORKLOADS, Workload
from simulator import FixedCap, Headroom, Oracle, Outcome, Scenario

Family = Callable[[int], tuple[Scenario, bool]]
"""From a seed to a scenario, and whether its configs explain its sizes."""

_CARD_KINDS = {"card": True, "unguarded-card": False}


def _explained(make: Callable[[int], Scenario], explains: bool = True) -> Family:
    return lambda seed: (make(seed), explains)


def _replayed(workload: Workload, make: Callable[[Workload, int], Scenario]) -> Family:
    return _explained(partial(make, workload), workload.config_explains_size)


GROUPS: dict[str, dict[str, Family]] = {
    "benchmark": {
        name: _replayed(each, scenarios.replay)
        for name, each in WORKLOADS.items()
        if not each.texts
    },
    "hours": {
        **{
            f"{name}-hours": _replayed(WORKLOADS[name], scenarios.in_hours)
            for name in ("mixed", "heavy-tailed", "unrelated", "asha")
        },
        **{f"drawn-{shape}": partial(scenarios.drawn, shape) for shape in scenarios.SHAPES},
    },
    "cases": {
        "twelve-growing": _explained(scenarios.twelve_growing),
        "two-nodes": _replayed(WORKLOADS["mixed"], scenarios.two_nodes),
        "shared-card": _explained(partial(scenarios.shared_card, direct=False)),
        "shared-card-direct": _explained(partial(scenarios.shared_card, direct=True)),
    },
    "minutes": {
        f"quick-{shape}": partial(scenarios.drawn, shape, hours=False) for shape in scenarios.SHAPES
    },
    **{
        f"{kind}s": {
            f"{kind}-{shape}": partial(scenarios.drawn, shape, on_card=True, hooked=hooked)
            for shape in ("flat", "growing", "validating", "validating-late", "silent")
        }
        for kind, hooked in _CARD_KINDS.items()
    },
    "plentiful": {
        f"plenty-{shape}": _explained(partial(scenarios.plentiful, shape))
        for shape in ("flat", "growing", "validating", "silent")
    },
}
FAMILIES = {name: family for group in GROUPS.values() for name, family in group.items()}


def _measured(logs: Path | None, pairs: Path | None) -> dict[str, Family]:
    if logs is None:
        if pairs is not None:
            raise click.UsageError("--pairs needs --logs, for the curves.")
        return {}
    families: dict[str, Family] = {"logged": partial(measured.logged, logs)}
    if pairs is not None:
        for kind, hooked in _CARD_KINDS.items():
            families[f"{kind}-paired"] = partial(measured.paired, logs, pairs, hooked=hooked)
    return families


class Contest(NamedTuple):
    ours: Outcome
    best_cap: float
    oracle: float | None


def best_cap_seconds(scenario: Scenario) -> float:
    """With hindsight, for this very draw. A cap that throws work away counts too."""
    best = float("inf")
    for cap in range(1, scenario.nodes[0].slots + 1):
        outcome = FixedCap(scenario, cap).run()
        if outcome.stalled or outcome.repeated > 0.5:
            break
        best = min(best, outcome.seconds)
    return best


def contest(family: Family, seed: int) -> Contest:
    scenario, explained = family(seed)
    oracle = Oracle(scenario).run().seconds if explained else None
    return Contest(
        Headroom(scenarios.under_plugin(scenario)).run(), best_cap_seconds(scenario), oracle
    )


def _speedups(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def row(name: str, contests: list[Contest]) -> str:
    ours = [contest.ours for contest in contests]
    cells = (
        name,
        f"{statistics.median(outcome.seconds for outcome in ours):.0f}",
        _speedups([c.best_cap / c.ours.seconds for c in contests]),
        _speedups([c.oracle / c.ours.seconds for c in contests if c.oracle]),
        f"{statistics.mean(o.repeated for o in ours):.1%} ({max(o.repeated for o in ours):.1%})",
        sum(outcome.kills for outcome in ours),
        sum(len(outcome.too_large) + outcome.stalled for outcome in ours),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def simulated(run: Run) -> Outcome:
    scenario = scenarios.replay(WORKLOADS[run.workload], run.seed, run.trials)
    if run.policy == "headroom":
        return Headroom(scenarios.under_plugin(scenario)).run()
    if run.policy == "oracle":
        return Oracle(scenario).run()
    return FixedCap(scenario, run.cap or scenario.nodes[0].slots).run()


def calibrate(path: Path) -> None:
    click.echo("| Run | Real seconds | Simulated | Ratio |\n|---|---|---|---|")
    for run, result in ResultsFile(path).results.items():
        if result.ending == "completed" and not result.lost:
            real, seconds = result.seconds, simulated(run).seconds
            click.echo(f"| {run} | {real:.0f} | {seconds:.0f} | {seconds / real:.2f} |")


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *FAMILIES]))
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(min=1))
@click.option("--first-seed", default=0, show_default=True)
@click.option("--logs", type=_FILE, help="Add a family that follows these real memory curves.")
@click.option("--pairs", type=_FILE, help="Add one on a card, with these measured slowdowns.")
@click.option(
    "--beside",
    type=_FILE,
    help="Print simulated beside real times, for each run in this results file.",
)
def main(
    names: tuple[str, ...],
    seeds: int,
    first_seed: int,
    logs: Path | None,
    pairs: Path | None,
    beside: Path | None,
) -> None:
    if beside is not None:
        calibrate(beside)
        return
    asked = (each for group in names or GROUPS for each in GROUPS.get(group, [group]))
    families = {name: FAMILIES[name] for name in asked} | _measured(logs, pairs)
    click.echo(
        "| Workload | Seconds | x best cap (worst) | x oracle (worst) | Repeated (worst) "
        "| Kills | Lost |\n|---|---|---|---|---|---|---|"
    )
    for name, family in families.items():
        click.echo(row(name, [contest(family, first_seed + seed) for seed in range(seeds)]))


if __name__ == "__main__":
    main()
