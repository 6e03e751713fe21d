"""Seeded checks on real Ray. First trainables with awkward habits, beside stock Tune. Then faults:
outsiders, killed agents, a stalled driver, interrupts, restores."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from tune_headroom.offline import quiet_environment


@click.command(help=__doc__)
@click.option("--trials", default=200, show_default=True, type=click.IntRange(min=0))
@click.option("--faults", default=200, show_default=True, type=click.IntRange(min=0))
@click.option("--seed", default=0, show_default=True)
def main(trials, faults, seed):
    with quiet_environment() as environment:
        os.environ.update(environment)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # Ray reads some of those variables as it is imported.
        from integration.chaos.differential import compare
        from integration.chaos.storm import ROOM_MIB, Storm
        from integration.clusters import Clusters
        from tune_headroom._ray.support import ray_forks

        clusters, folder = Clusters(), Path(tempfile.mkdtemp(prefix="chaos-"))
        try:
            if trials:
                clusters.start()
                show(compare(folder, seed, trials))
                click.echo("Logs, final metrics, best results and errors equal stock Tune's.")
            if faults:
                clusters.start(room=ROOM_MIB)
                show(Storm(seed, faults, forks=ray_forks()).run(folder, trials=24))
                click.echo("No trial was lost, no result doubled, and nothing hung.")
        finally:
            clusters.stop()
    # Kept after a failure, whose message names it.
    shutil.rmtree(folder)


def show(tally):
    click.echo(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))


if __name__ == "__main__":
    main()
