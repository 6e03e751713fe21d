"""The command: run the matrix, print its tables and draw its plot."""

import signal
import sys
from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from benchmarks.launch import Launcher, LaunchError
from benchmarks.matrix import Matrix
from benchmarks.runs import POLICIES, Result, ResultsFile, Run, policies_for
from benchmarks.summary import summarise
from benchmarks.tables import results_table, targets_table
from benchmarks.workloads import WORKLOADS
from integration.fakegpu.library import has_cuda_pytorch

_RUNNABLE = [name for name, each in WORKLOADS.items() if has_cuda_pytorch() or not each.texts]
_FOR_REAL_CARDS = [name for name, w in WORKLOADS.items() if w.texts and w.card_share * w.cpus <= 1]
"""A step there waits out its time, which cannot saturate a card."""


def _list_option(
    name: str, item: click.ParamType, default: Collection[str]
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def split(context: click.Context, option: click.Parameter, text: str) -> list[Any]:
        return [item.convert(part.strip(), option, context) for part in text.split(",")]

    return click.option(
        name, default=", ".join(default), show_default=True, callback=split, metavar="A,B,..."
    )


@click.command()
@_list_option("--workloads", click.Choice(list(WORKLOADS)), _RUNNABLE)
@_list_option("--policies", click.Choice(POLICIES), POLICIES)
@_list_option("--seeds", click.IntRange(min=0), ("0", "1", "2"))
@click.option("--trials", type=click.IntRange(min=1), help="Trials a sweep, for a quick check.")
@click.option(
    "--resume",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append to this results file, and skip the runs that it holds.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep each run's experiment folder and logs here.",
)
@click.option(
    "--cap",
    "caps",
    type=click.IntRange(1),
    multiple=True,
    help="Try these caps, and search no further.",
)
@click.option(
    "--real-card",
    is_flag=True,
    help="Run PyTorch workloads on this machine's first card, filled up to the workload's room.",
)
@click.option("--report-only", is_flag=True, help="Run nothing: report on the --resume file.")
def main(
    workloads: list[str],
    policies: list[str],
    seeds: list[int],
    trials: int | None,
    resume: Path | None,
    keep: Path | None,
    caps: tuple[int, ...],
    real_card: bool,
    report_only: bool,
) -> None:
    """Race tune-headroom against its rivals on real Ray. Needs Linux and a quiet machine.

    Results go to a JSON Lines file, and the plot beside it. The tables cover every policy that
    the file holds for the chosen workloads and seeds.
    """
    unfit = [name for name in workloads if name not in _RUNNABLE]
    if unfit and not (report_only or real_card):
        raise click.BadParameter(
            f"{unfit[0]} needs a CUDA build of PyTorch: pip install -e '.[bench,torch-cuda]'",
            param_hint="--workloads",
        )
    if real_card and (unfit := [name for name in workloads if name not in _FOR_REAL_CARDS]):
        raise click.UsageError(f"--real-card runs {', '.join(_FOR_REAL_CARDS)}, not {unfit[0]}.")
    try:
        file = ResultsFile(resume or Path(f"benchmark-{datetime.now():%Y%m%d-%H%M%S}.jsonl"))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--resume") from error
    sizes = {name: trials or WORKLOADS[name].trials for name in workloads}
    # Seed by seed, so that a matrix cut short still covers every workload.
    runs = [
        Run(name, policy, seed, size)
        for seed in seeds
        for name, size in sizes.items()
        for policy in policies
        if policy in policies_for(WORKLOADS[name])
    ]
    launcher = Launcher(keep, real_card=real_card)
    failures = 0 if report_only else _fill(file, runs, launcher, list(caps))
    _report(file, sizes, seeds)
    if failures:
        raise click.ClickException(f"{failures} of {len(runs)} runs gave no result: see above.")


def _fill(file: ResultsFile, runs: list[Run], launcher: Launcher, caps: list[int]) -> int:
    def measure(run: Run, time_limit: float) -> Result:
        result = launcher.measure(run, time_limit)
        failed = result.failed_allocations
        click.echo(
            f"{run}: {result.ending} at {result.seconds:.1f} s, {result.finished} of {run.trials} "
            f"finished, {result.kills} kills, {result.restarts} restarts, "
            f"{result.repeated:.1%} repeated, "
            + (
                f"room {result.room_mib:.0f} MiB"
                if failed is None
                else f"{failed} failed allocations"
            ),
            err=True,
        )
        return result

    # Unwind as for Ctrl-C, so that the running sweep and its Ray end with us.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    matrix = Matrix(file, measure, caps)
    failures = 0
    for run in runs:
        try:
            matrix.fill(run)
        except LaunchError as error:
            click.echo(f"{run}: {error}", err=True)
            failures += 1
    return failures


def _report(file: ResultsFile, sizes: dict[str, int], seeds: list[int]) -> None:
    # Imported late: matplotlib has no business in memory while sweeps are timed.
    from benchmarks.plot import draw

    summary = summarise(
        result
        for run, result in file.results.items()
        if run.seed in seeds and run.trials == sizes.get(run.workload)
    )
    if not summary:
        raise click.ClickException(f"{file.path} has no results for this selection.")
    plot = file.path.with_name(f"{file.path.stem}.png")
    draw(summary, plot)
    click.echo("\n\n".join(filter(None, (results_table(summary), targets_table(summary)))))
    click.echo(f"Results: {file.path}\nPlot: {plot}", err=True)


if __name__ == "__main__":
    main()
