"""The command that runs a program on stand-in cards."""

import os
import subprocess
import sys
import tempfile

import click

from integration.fakegpu import FakeCards, library
from integration.fakegpu.cards import MAX_CARDS
from tune_headroom.units import GiB, MiB


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--card",
    "sizes",
    type=click.FloatRange(0, min_open=True),
    multiple=True,
    default=[12],
    show_default=True,
    metavar="GIB",
    help="A card's size. Give it once for each card.",
)
@click.argument("command", nargs=-1, required=True)
def main(sizes: tuple[float, ...], command: tuple[str, ...]) -> None:
    """Run COMMAND on stand-in cards, which NVML, Ray and a CUDA build of PyTorch see."""
    if len(sizes) > MAX_CARDS:
        raise click.BadParameter(f"at most {MAX_CARDS} cards", param_hint="--card")
    with tempfile.TemporaryDirectory() as folder:
        cards = FakeCards(
            folder, [int(size * GiB) for size in sizes], pytorch=library.has_cuda_pytorch()
        )
        try:
            status = subprocess.call(command, env=os.environ | cards.env)
        except OSError as error:
            raise click.ClickException(str(error)) from error
        peaks = ", ".join(str(cards.peak(card) // MiB) for card in range(len(sizes)))
        click.echo(f"Peak: {peaks} MiB. Failed allocations: {cards.failures}.", err=True)
    sys.exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
