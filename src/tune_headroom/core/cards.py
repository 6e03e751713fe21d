"""Which of a node's cards a trial needs, and how much of each.

| The sweep's trials               | Each is admitted by                                     |
| Ask for a card, or part of one   | Any card with that share free                           |
| Ask for several                  | The emptiest, each for what trials have used of it      |
| Pick a card themselves           | That card, or the emptiest if they do not all pick one  |
| Start workers that take parts    | The card that Ray will give them                        |
| Start workers that take cards    | Nothing, while enough are open: Ray keeps them apart    |
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import Pool
from tune_headroom.core.state import Attempt, Forecast, Node, Ticket

_SLACK = 1e-6


@dataclass(frozen=True, slots=True)
class Wish:
    all_of: dict[Pool, float] = field(default_factory=dict)
    """Each with the part of the trial's need that falls on it. Those that Ray gives come first."""
    one_of: Sequence[Pool] | None = None
    in_order: bool = False
    """The first of those that has room is taken, and not the emptiest."""

    @property
    def cards(self) -> tuple[Pool, ...]:
        return (*self.all_of, *(self.one_of or ()))


class Closed(NamedTuple):
    """A share of a card that Ray should not give to trials' workers."""

    node: str
    card: str
    share: float


def wish(
    ledger: Ledger,
    node: Node,
    ticket: Ticket,
    had: Sequence[Pool],
    unreserved: Callable[[Pool], int],
    now: float,
) -> Wish:
    """`had` are the cards of the actor that it is to run in, if there is one yet."""
    habits, demand, count = ledger.habits, ticket.demand, ticket.demand.card_count
    if not node.cards:
        return Wish()
    picks = ticket.picks or habits.same_pick
    picked = [card for card in node.cards.values() if card.reading.card in picks]
    touched = _touched(node, ticket, had[:count])
    if not count:
        if picked:
            return Wish(touched | dict.fromkeys(picked, 1.0))
        if habits.nested:
            return _for_workers(ledger, node, ticket, touched, now)
        emptiest = sorted(node.cards.values(), key=unreserved, reverse=True)[: bool(habits.picks)]
        return Wish(touched | dict.fromkeys(emptiest, 1.0))
    given = list(had[:count]) or [
        card
        for card in node.rays_cards
        if card.unavailable_until <= now and node.has_share(card, demand)
        if not node.is_saturated(card)
    ]
    if len(given) < count:
        return Wish(one_of=())
    if count == 1 and not (picked or touched):
        return Wish(one_of=given)
    emptiest = sorted(given, key=lambda card: -unreserved(card))[:count]
    given = [card for card in given if card in emptiest]
    parts = [0.0] * count if picked else _parts(ledger, ticket)
    own = dict(zip(given, parts, strict=True))
    return Wish(own | touched | dict.fromkeys(picked, 1.0))


def _touched(node: Node, ticket: Ticket, given: Sequence[Pool]) -> dict[Pool, float]:
    """Its actor's other cards. What it has there already, such as a context, needs no room."""
    reading = node.workers.get(ticket.attempt.worker) if ticket.attempt else None
    if reading is None:
        return {}
    others = (node.cards[card] for card in reading.cards or () if card in node.cards)
    held = {*reading.picked, *reading.nested}
    return {card: float(card.id not in held) for card in others if card not in given}


def _parts(ledger: Ledger, ticket: Ticket) -> list[float]:
    """By each card's place among the trial's. One on which it has failed may need more."""
    count = ticket.demand.card_count
    usual = ledger.habits.parts.get(count, [1.0] * count)
    most = max(_least_need(ledger, ticket), 1)
    floors = (ticket.card_floors.get(place, 0) * ledger.policy.overrun for place in range(count))
    return [min(max(part, floor / most), 1.0) for part, floor in zip(usual, floors, strict=True)]


def part_of(need: Forecast, part: float) -> Forecast:
    if part == 1:
        return need
    expected, upper, held, usual = (
        int(n * part) for n in (need.expected, need.upper, need.held, need.usual)
    )
    return need._replace(expected=expected, upper=upper, held=held, usual=usual)


def _for_workers(
    ledger: Ledger, node: Node, ticket: Ticket, touched: dict[Pool, float], now: float
) -> Wish:
    assert ledger.habits.nested is not None
    count, share = ledger.habits.nested
    if share >= 1:
        full = [card for card in node.rays_cards if _is_full(ledger, node, card, ticket, now)]
        enough = len(node.rays_cards) - len(full) >= min(count, len(node.rays_cards))
        return Wish(touched) if enough else Wish(touched | dict.fromkeys(full, 1.0))
    taken = {card: _taken(ledger, node, card, but=ticket) for card in node.rays_cards}
    # Ray gives a fraction to the fullest card that has it.
    cards = sorted((c for c in taken if taken[c] + share <= 1 + _SLACK), key=lambda c: -taken[c])
    return Wish(touched, cards, in_order=share > 0)


def _taken(ledger: Ledger, node: Node, card: Pool, but: Ticket | None = None) -> float:
    """The share that trials' workers have, or are to be given."""
    _, share = ledger.habits.nested or (0, 0.0)
    planned = sum(card in a.cards and a.ticket is not but for a in _awaiting(node))
    live = (*(attempt.worker for attempt in node.attempts.values()), *node.guests)
    readings = (node.workers[worker] for worker in live if worker in node.workers)
    return planned * share + sum(reading.nested.get(card.id, 0.0) for reading in readings)


def _awaiting(node: Node) -> Iterator[Attempt]:
    return (a for a in node.attempts.values() if not (a.ticket.demand.gpus or a.course.placed))


def _least_need(ledger: Ledger, ticket: Ticket) -> int:
    fitted = ledger.knowledge.sizes["gpu"].fitted(ticket)
    return max(fitted.median if fitted else 0, ticket.record.floors.get("gpu", 0))


def _is_full(ledger: Ledger, node: Node, card: Pool, ticket: Ticket, now: float) -> bool:
    """For the sake of an outsider, or of what ended trials have left."""
    room = card.usable() - sum(node.lingering(card, now).values())
    return not card.is_whole(room + card.reserve) and _least_need(ledger, ticket) > room


def to_close(ledger: Ledger, now: float) -> list[Closed]:
    if not (ledger.habits.nested and ledger.enforce) or ledger.cautious:
        return []
    (count, share), nodes = ledger.habits.nested, ledger.nodes.values()
    awaiting = [attempt for node in nodes for attempt in _awaiting(node)]
    if not (awaiting and share):
        return []
    largest = max((a.ticket for a in awaiting), key=lambda ticket: _least_need(ledger, ticket))
    closed, cards = [], [(node, card) for node in nodes for card in node.rays_cards]
    for node, card in cards:
        left = round(1 - _taken(ledger, node, card), 4)
        if share < 1:
            elsewhere = [a.expected("gpu") for a in awaiting if a.cards and card not in a.cards]
            here = sum(a.expected("gpu") for a in node.attempts.values() if card in a.cards)
            is_full = bool(elsewhere) and here + max(elsewhere) > card.usable()
        else:
            is_full = _is_full(ledger, node, card, largest, now)
        if is_full and left >= share - _SLACK:
            closed.append(Closed(node.id, card.reading.card or "", left))
    # A trial that fails says why. One whose workers wait for Ray does not.
    return closed if share < 1 or len(cards) - len(closed) >= count else []
