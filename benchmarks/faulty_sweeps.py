"""Check the invariants over many seeded, simulated sweeps with faults."""

from collections import Counter

import click

from tests.simulator.faulty import checked, scenario


@click.command(help=__doc__)
@click.option("--sweeps", default=10_000, show_default=True, type=click.IntRange(min=1))
@click.option("--first-seed", default=0, show_default=True)
def main(sweeps: int, first_seed: int) -> None:
    tally: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + sweeps):
        try:
            outcome = checked(scenario(seed, mishaps=True))
        except Exception as error:
            click.echo(f"Seed {seed}: {error!r}")
            tally["failed"] += 1
        else:
            tally.update(trials=len(outcome.finished), faults=outcome.faults, kills=outcome.kills)
    click.echo(f"{sweeps} sweeps, " + ", ".join(f"{name}: {n}" for name, n in tally.items()))
    if tally["failed"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
