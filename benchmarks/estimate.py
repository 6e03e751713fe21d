"""Checks the summary's estimate of a fixed cap against a real run of stock Tune under that cap."""

import tempfile
from pathlib import Path

import click

from benchmarks.launch import Launcher
from benchmarks.runs import OURS, Run
from benchmarks.workloads import WORKLOADS
from tune_headroom.journal.history import History
from tune_headroom.report import replay

_TOLERANCE = 0.2
_TIME_LIMIT_S = 900


@click.command()
@click.argument("workloads", nargs=-1, required=True, type=click.Choice(list(WORKLOADS)))
@click.option("--policy", type=click.Choice(OURS), default="headroom", show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--trials", type=click.IntRange(min=1), help="Trials a sweep, for a quick check.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Keep runs here.")
def main(workloads: list[str], policy: str, seed: int, trials: int | None, keep: Path | None):
    """Fails if an estimate is more than 20% off, or if its cap suffers a kill."""
    missed = []
    click.echo(
        "| Workload | Our time | Cap | Estimate | Real | Error | Kills |" + "\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        launcher = Launcher(folder)
        for name in workloads:
            run = Run(name, policy, seed, trials or WORKLOADS[name].trials)
            ours = launcher.measure(run, _TIME_LIMIT_S)
            history = History.read(max(folder.glob(f"{run}_*/experiment")))
            cap = replay.safe_cap(history)
            estimate = replay.seconds_under(history, cap)
            real = launcher.measure(Run(name, "safe-cap", seed, run.trials, cap), _TIME_LIMIT_S)
            error = estimate / real.seconds - 1
            click.echo(
                f"| `{name}` | {ours.seconds:.1f} | {cap} | {estimate:.1f} | {real.seconds:.1f} "
                f"| {error:+.0%} | {real.kills} |"
            )
            missed += [name] * (abs(error) > _TOLERANCE or real.kills > 0)
    if missed:
        raise click.ClickException(f"the estimate was off for {', '.join(missed)}")


if __name__ == "__main__":
    main()
