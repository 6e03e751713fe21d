"""Seeded faults on real Ray: outsiders, killed agents, a stalled driver, interrupts, restores."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from tune_headroom.offline import quiet_environment


@click.command(help=__doc__)
@click.option("--faults", default=200, show_default=True, type=click.IntRange(min=1))
@click.option("--seed", default=0, show_default=True)
def main(faults, seed):
    with quiet_environment() as environment:
        os.environ.update(environment)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # Ray reads some of those variables as it is imported.
        from integration.chaos.storm import ROOM_MIB, Storm
        from integration.clusters import Clusters
        from tune_headroom.tune.internals.support import ray_forks

        clusters, folder = Clusters(), Path(tempfile.mkdtemp(prefix="chaos-"))
        clusters.start(room=ROOM_MIB)
        try:
            tally = Storm(seed, faults, forks=ray_forks()).run(folder, trials=24)
        finally:
            clusters.stop()
    # Kept after a failure, whose message names it.
    shutil.rmtree(folder)
    click.echo(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    click.echo("No trial was lost, no result doubled, nothing hung and nothing stayed suspended.")


if __name__ == "__main__":
    main()
