"""Says when what the user asked of Ray, and not memory, holds a sweep back."""

from collections.abc import Iterator

from tune_headroom.core.ledger import Ledger
from tune_headroom.core.state import Node
from tune_headroom.estimate import sharing
from tune_headroom.units import format_bytes

_ENOUGH_TRIALS = 3


def on_requests(ledger: Ledger) -> Iterator[tuple[str, str]]:
    """Codes and messages."""
    if ledger.queue and ledger.knowledge.sizes["gpu"].growth.completed >= _ENOUGH_TRIALS:
        for node in ledger.nodes.values():
            if message := _fraction_is_the_cap(ledger, node):
                yield "gpu-fraction", message


def _fraction_is_the_cap(ledger: Ledger, node: Node) -> str | None:
    typical = ledger.knowledge.sizes["gpu"].typical
    attempts = [attempt for attempt in node.attempts.values() if attempt.ticket.demand.gpus]
    if not typical or not attempts or not node.cards or node.wait:
        return None
    demand = attempts[0].ticket.demand
    if demand.gpus > 1 or any(node.has_share(card, demand) for card in node.cards.values()):
        return None
    card = max(node.cards.values(), key=lambda card: card.usable())
    allowed, fitting = int(1 / demand.gpus + 1e-6), card.usable() // typical
    others = (node.resources[name] / n for name, n in demand.resources if n and name != "GPU")
    bounds = [n / len(node.cards) for n in others] + [card.reading.useful or fitting]
    advised = sharing.worth_trying(allowed, fitting, *bounds)
    if advised < 1.5 * allowed or advised <= allowed + (allowed > 1):
        return None
    return (
        f'{{"gpu": {demand.gpus:g}}} lets {allowed} run on a card, but {fitting} trials of the '
        f"usual {format_bytes(typical)} fit in its {format_bytes(card.usable())}. Ask for "
        f'{{"gpu": {sharing.fraction_for(advised):g}}}, unless nvidia-smi shows that the card is '
        "always busy."
    )
