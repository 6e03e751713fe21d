"""Replays a table of measured runs through the estimator and two simpler rules."""

import csv
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from tune_headroom.estimate import LearnedEstimator, Settings
from tune_headroom.units import MiB, format_bytes

RISKS = (0.1, 0.02)
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 10**3, "MB": 10**6, "GB": 10**9}
PONDER_MARGIN = 128 * MiB
PONDER_CORRELATION = 0.3
RIVALS = ("largest seen", "Ponder's rule")
RULES = (*RIVALS, *(f"learned, risk {risk}" for risk in RISKS))

Row = dict[str, str]


@dataclass(frozen=True)
class Run:
    settings: Settings
    size: float
    finished: bool
    """If not, `size` is a lower bound."""


@dataclass(frozen=True)
class Score:
    """Means over the orders: runs underestimated, and unused bytes for each finished run."""

    under_finished: float
    under_failed: float
    unused: float

    @property
    def under(self) -> float:
        return self.under_finished + self.under_failed


def largest_seen(past: Sequence[Run]) -> float:
    return max(run.size for run in past)


def ponder(past: Sequence[Run], settings: Settings) -> float:
    """A line through the best-correlated setting, or else the largest seen; plus a margin."""
    best, reservation = PONDER_CORRELATION, largest_seen(past) + PONDER_MARGIN
    for name, value in settings.items():
        if not isinstance(value, float):
            continue
        pairs = [
            (run.settings[name], run.size)
            for run in past
            if run.finished and isinstance(run.settings[name], float)
        ]
        if len(pairs) < 3:  # Any two points are perfectly correlated.
            continue
        x, y = np.array(pairs).T
        if np.ptp(x) == 0 or np.ptp(y) == 0:
            continue
        correlation = np.mean((x - x.mean()) * (y - y.mean())) / (x.std() * y.std())
        if correlation > best:
            slope = correlation * y.std() / x.std()
            deviation = np.std(y - slope * x, ddof=2)
            line = y.mean() + slope * (value - x.mean())
            best, reservation = correlation, line + max(PONDER_MARGIN, 2 * deviation)
    return reservation


def replay(runs: Sequence[Run]) -> Iterator[tuple[Run, list[float]]]:
    """What each of `RULES` reserves for each run, from the first finished run's successor on."""
    estimator = LearnedEstimator()
    for index, run in enumerate(runs):
        key, past = str(index), runs[:index]
        estimator.add(key, run.settings)
        if estimate := estimator.predict(key):
            rivals = [largest_seen(past), ponder(past, run.settings)]
            yield run, [*rivals, *(estimate.upper(risk) for risk in RISKS)]
        estimator.observe(key, run.size, exact=run.finished)
        estimator.retire(key)


def compare(runs: Sequence[Run], orders: int, seed: int, capacity: float) -> dict[str, Score]:
    rng = np.random.default_rng(seed)
    steps = [
        step
        for _ in range(orders)
        for step in replay([runs[i] for i in rng.permutation(len(runs))])
    ]
    finished = np.array([run.finished for run, _ in steps])
    spare = np.array([np.minimum(reserved, capacity) - run.size for run, reserved in steps])
    return {
        rule: Score(
            np.sum(margin[finished] < 0) / orders,
            np.sum(margin[~finished] < 0) / orders,
            np.maximum(margin[finished], 0).mean(),
        )
        for rule, margin in zip(RULES, spare.T, strict=True)
    }


def verdict(scores: dict[str, Score], rule: str) -> str:
    """Judges against the fewest underestimates and the least unused memory of either rival."""
    fewest = min(scores[rival].under for rival in RIVALS)
    least = min(scores[rival].unused for rival in RIVALS)
    ours = scores[rule]
    holds = ours.under <= fewest and ours.unused <= least / 2
    return (
        f"{rule}: target {'holds' if holds else 'missed'}: "
        f"{ours.under:.1f} underestimates (at most {fewest:.1f}), "
        f"{format_bytes(round(ours.unused))} unused (at most {format_bytes(round(least / 2))})"
    )


def read_table(path: Path) -> tuple[list[str], list[Row]]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, restval="")
            return list(reader.fieldnames or []), list(reader)
    except (UnicodeDecodeError, csv.Error) as error:
        raise click.ClickException(f"{path} is not a UTF-8 CSV file: {error}") from error


def to_runs(
    rows: Sequence[Row], value: str, unit: int, config: Sequence[str], failed: Callable[[Row], bool]
) -> Iterator[Run]:
    for number, row in enumerate(rows, start=1):
        size = _cell(row[value])
        if size is None:
            continue
        if not isinstance(size, float) or size < 0:
            raise click.ClickException(f"Row {number}: {value} must be a size, got {size!r}.")
        yield Run({name: _cell(row[name]) for name in config}, size * unit, not failed(row))


def _cell(text: str) -> float | str | None:
    try:
        number = float(text)
    except ValueError:
        return text.strip() or None
    return None if math.isnan(number) else number if math.isfinite(number) else text


def _names(_context: object, _option: object, given: tuple[str, ...]) -> list[str]:
    return [name for names in given for name in names.split(",")]


@click.command(help=__doc__)
@click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--value", required=True, help="The column of peaks. Rows without one are skipped.")
@click.option("--unit", type=click.Choice(list(UNITS)), required=True, help="That column's unit.")
@click.option("--config", multiple=True, callback=_names, help="Config columns, with commas.")
@click.option("--ignore", multiple=True, callback=_names, help="Or: the columns that are outcomes.")
@click.option(
    "--failed-if",
    multiple=True,
    metavar="COLUMN=TEXT",
    help="Marks rows whose value is a lower bound. COLUMN= matches an empty cell.",
)
@click.option(
    "--capacity",
    type=click.FloatRange(0, min_open=True),
    default=math.inf,
    help="The device's size, in the same unit. No rule reserves more.",
)
@click.option("--orders", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def main(
    table: Path,
    value: str,
    unit: str,
    config: list[str],
    ignore: list[str],
    failed_if: tuple[str, ...],
    capacity: float,
    orders: int,
    seed: int,
) -> None:
    header, rows = read_table(table)
    if not all("=" in condition for condition in failed_if):
        raise click.UsageError("--failed-if takes COLUMN=TEXT, or COLUMN= for an empty cell.")
    marks = [condition.partition("=")[::2] for condition in failed_if]
    outcomes = [value, *ignore, *(name for name, _ in marks)]
    for name in (*outcomes, *config):
        if name not in header:
            raise click.UsageError(f"{table} has no column {name!r}. Its columns are {header}.")
    if leaks := [name for name in config if name in outcomes]:
        raise click.UsageError(f"{leaks[0]!r} is an outcome, so it cannot be in --config.")
    config = config or [name for name in header if name not in outcomes]

    def failed(row: Row) -> bool:
        return any(_cell(row[name]) == _cell(text) for name, text in marks)

    runs = list(to_runs(rows, value, UNITS[unit], config, failed))
    finished = sum(run.finished for run in runs)
    if finished < 2:
        raise click.ClickException(f"A replay needs two finished runs; {table} has {finished}.")
    if largest_seen(runs) > capacity * UNITS[unit]:
        raise click.UsageError(f"--capacity {capacity:g} is below the largest {value}.")

    click.echo(f"{finished} finished and {len(runs) - finished} failed runs, in {orders} orders")
    click.echo(f"Config: {config}\n")
    scores = compare(runs, orders, seed, capacity * UNITS[unit])
    click.echo(f"{'':20}{'underestimates an order':>24}{'unused a':>14}")
    click.echo(f"{'':20}{'finished':>14}{'failed':>10}{'finished run':>14}")
    for rule, score in scores.items():
        unused = format_bytes(round(score.unused))
        click.echo(f"{rule:20}{score.under_finished:14.1f}{score.under_failed:10.1f}{unused:>14}")
    click.echo()
    for rule in RULES[len(RIVALS) :]:
        click.echo(verdict(scores, rule))


if __name__ == "__main__":
    main()
