"""What the card's guard adds to a PyTorch step, on a stand-in card with plenty of room."""

import statistics
import tempfile

import click

from integration.fakegpu import FakeCards
from integration.fakegpu.card_user import CardUser
from integration.guarded_card import GuardedCard
from tune_headroom.units import GiB

_TIMED = "began = time.monotonic(); train(0.05, {}, {}); took = time.monotonic() - began"


@click.command(help=__doc__)
@click.option("--rounds", default=20, show_default=True, type=click.IntRange(min=2))
@click.option("--step-ms", default=20.0, show_default=True, type=click.FloatRange(min=0))
def main(rounds: int, step_ms: float) -> None:
    users: list[CardUser] = []
    with tempfile.TemporaryDirectory() as folder:
        cards = FakeCards(folder, [12 * GiB], pytorch=True)

        def start_user(**env: str) -> CardUser:
            users.append(CardUser(cards.env | env))
            return users[-1]

        try:
            card = GuardedCard(start_user)
            seconds = {card.trial(guarded=guarded): [] for guarded in (False, True)}
            # In turns, so that the machine's moods reach both alike.
            for trial in [*seconds] * (rounds + 1):
                trial.run(_TIMED.format(50, step_ms / 1000))
                seconds[trial].append(trial.value("took") / 50)
            card.close()
        finally:
            for user in users:
                user.kill()
    plain, guarded = (statistics.median(each[1:]) for each in seconds.values())
    click.echo(
        f"{1000 * plain:.2f} ms a step, and {1000 * guarded:.2f} ms under the guard: "
        f"{guarded / plain - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
