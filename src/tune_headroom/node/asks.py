"""The node's side of one trial's requests for a card's memory."""

from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer
from tune_headroom.core.readings import CardUse
from tune_headroom.trial.slot import CardSlot

_AT_WORK_S = Policy().at_work_s


class Asks:
    """Of one attempt. Until it has a slot, it asks for nothing."""

    def __init__(self, card: CardSlot | None = None) -> None:
        self._card = CardSlot() if card is None else card
        self._heard = self._card.answer
        """Its latest ask that had been made when its card was read."""
        self._pool: str | None = None
        self._waits = self._at_work = False
        self._level = (0.0, 0)

    @property
    def latest(self) -> int:
        return int(self._card.ask)

    @property
    def is_open(self) -> bool:
        return self._pool is not None and self._card.is_asking

    @property
    def is_unheard(self) -> bool:
        return self._pool is not None and self.latest != self._heard

    @property
    def at_work(self) -> bool:
        return self._at_work or bool(self._card.usual)

    def attend(self, pool: str | None) -> None:
        """Without one card that can be read nobody would answer, so it must not wait."""
        self._pool, self._card.attended = pool, pool is not None

    def hear(self, ask: int, used: int) -> None:
        """What it holds beyond its allocator is its context. That is exact while it asks."""
        card, self._heard = self._card, ask
        if ask != card.answer:
            card.context = max(used - card.holding, 0)
        else:
            card.context = max(card.context, used - card.most_held)

    def note_level(self, now: float, used: int) -> None:
        """For any framework: what it holds while it keeps its card at work, or else 0."""
        since, level = self._level
        if not level or used != level:
            self._level = (now, used)
        else:
            self._at_work |= now - since >= _AT_WORK_S

    def use(self, worked: float = 0.0) -> CardUse | None:
        card = self._card
        context, asking = card.context, self._heard != card.answer
        if self._pool is None or not card.hooked or (card.obstacle and not asking):
            return None
        return CardUse(
            self._pool,
            context + (card.holding if asking else card.allowance),
            (context + card.asked) * asking,
            bool(card.between_steps),
            bool(card.to_park),
            context + card.parked,
            (context + card.usual) * bool(card.usual),
            card.steps,
            card.stepped_at,
            card.is_stepping(worked),
            self._waits,
        )

    @property
    def peak(self) -> int | None:
        """Since it warmed up, and without its cache. A request that is refused does not count."""
        if (use := self.use()) is None:
            return None
        measured = self._card.context + (self._card.peak or self._card.holding)
        return max(int(measured), use.usual, use.asked * use.waits)

    def answer(self, answer: Answer) -> None:
        card, self._waits = self._card, answer.waits
        card.to_park = answer.to_park
        if answer.allowance is not None:
            card.allowance = answer.allowance - card.context
            card.answer = self._heard

    def obstacle(self, *, has_reported_use: bool) -> str | None:
        """Why it takes a shared card's memory without asking, if it does."""
        card = self._card
        if card.obstacle:
            return str(card.obstacle.decode(errors="ignore"))
        if card.wanted and has_reported_use and self.use() is None:
            return "it does not take it through PyTorch or CuPy, in its own process and on one card"
        return None
