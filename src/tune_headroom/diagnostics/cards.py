"""Says when trials, or the script that runs them, use cards otherwise than the user may think."""

from collections.abc import Iterator

from tune_headroom.core.state import Attempt, Node
from tune_headroom.units import format_bytes

_NEXT_TO_NOTHING = 0.1
"""Of what a trial holds on its busiest card."""


def on_driver(node: Node) -> str | None:
    for card in node.cards.values():
        if card.driver is not None:
            return (
                f"{card.driver} holds {format_bytes(card.driver.used)} of {card.reading.label}, "
                "which no trial can have while the sweep lasts. Keep the script off the GPU: "
                "move models and data there inside the trainable."
            )
    return None


def on_attempt(attempt: Attempt, name: str, *, ended: bool = False) -> Iterator[tuple[str, str]]:
    """Codes and messages."""
    course, given = attempt.course, attempt.given
    picked = [
        card for card in attempt.node.cards.values() if card.reading.card in attempt.ticket.picks
    ]
    on, instead = (" and ".join(card.reading.label for card in cards) for cards in (picked, given))
    if picked and not given:
        yield (
            "cards-unasked",
            f"{name} uses {on} without asking for a GPU, so trials are admitted by the card that "
            "they pick. To have them spread over every card, pass "
            'tune.with_resources(trainable, {"cpu": 1, "gpu": 0.125}).',
        )
    elif course.has_picked:
        yield (
            "card-picked",
            f"{name} was given {instead} but uses {on}, so trials are admitted by the card that "
            "they pick. Leave CUDA_VISIBLE_DEVICES alone, and use the cards in ray.get_gpu_ids().",
        )
    elif ended or course.reports:
        peaks = [course.card_peaks.get(card, 0) for card in given]
        empty = sum(peak < _NEXT_TO_NOTHING * max(peaks) for peak in peaks)
        if empty and 2 * empty >= len(given):
            yield (
                "cards-empty",
                f"{name} was given {len(given)} cards, and leaves {empty} of them empty. Unless it "
                f'needs them later, ask for {{"gpu": {len(given) - empty}}}.',
            )
