"""What a sweep's trials have been seen to do with cards, beyond what they ask of Ray."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import WorkerReading
from tune_headroom.core.state import Attempt


class Nested(NamedTuple):
    """What Ray gives to the actors that a trial starts."""

    cards: int
    share: float
    """Of each. 0 where Ray does not say."""


@dataclass(slots=True)
class Habits:
    picks: set[frozenset[str]] = field(default_factory=set)
    """Ray's ids of the cards that trials have picked for themselves."""
    nested: Nested | None = None
    parts: dict[int, list[float]] = field(default_factory=dict)
    """For trials with so many cards, the most that they hold on each against their busiest."""

    @property
    def same_pick(self) -> frozenset[str]:
        """Empty unless all that picked agree."""
        return next(iter(self.picks)) if len(self.picks) == 1 else frozenset()

    def follow(self, attempt: Attempt, worker: WorkerReading, policy: Policy) -> bool:
        """The cards that it is on count, not those that were planned. Tells if they differ."""
        course, cards, count = attempt.course, attempt.node.cards, attempt.ticket.demand.card_count
        real = [cards[card] for card in worker.cards or () if card in cards]
        picked = [card for card in real if card.id in worker.picked]
        given = [card for card in real if card not in picked]
        # Its bundles' cards show one by one.
        given += [card for card in attempt.given if card not in given][: max(count - len(given), 0)]
        for card in real if course.began else ():
            course.card_peaks[card] = worker.peak.get(card.id, 0)
        course.picked, course.placed = tuple(picked), course.placed or bool(worker.nested)
        course.numbered = () if worker.nested else worker.numbered
        self.note_workers(attempt, worker)
        if course.reports or max(course.card_peaks.values(), default=0) > policy.card_context:
            self.note_picks(attempt)
        shown = course.began and (course.placed or course.has_picked)
        guesses = () if shown else attempt.cards[count:]
        before, attempt.cards = attempt.cards, tuple(dict.fromkeys([*given, *picked, *guesses]))
        self._weigh(attempt)
        return before[:count] != attempt.given or set(before) != set(attempt.cards)

    def note_workers(self, attempt: Attempt, worker: WorkerReading) -> None:
        if worker.nested and not attempt.ticket.demand.gpus:
            cards, share = self.nested or (0, 0.0)
            self.nested = Nested(
                max(cards, len(worker.nested)), min(max(share, *worker.nested.values()), 1.0)
            )

    def note_picks(self, attempt: Attempt) -> None:
        """A stray context beside its work on the card that it was given is no pick."""
        peaks = attempt.course.card_peaks
        most = max(peaks.values(), default=0)
        if picked := [card for card in attempt.course.picked if 2 * peaks.get(card, 0) > most]:
            self.note_pick(attempt, picked)

    def note_pick(self, attempt: Attempt, cards: list[Pool]) -> None:
        attempt.ticket.picks = frozenset(card.reading.card or "" for card in cards)
        attempt.course.has_picked = True
        self.picks.add(attempt.ticket.picks)

    def _weigh(self, attempt: Attempt) -> None:
        course, peaks = attempt.course, attempt.course.card_peaks
        most = max(peaks.values(), default=0)
        picks = attempt.ticket.picks or self.same_pick
        for card in attempt.cards if most else ():
            unplanned = card in course.picked and card.reading.card not in picks
            is_left = course.has_picked and card not in course.picked
            planned = 0.0 if unplanned or is_left else attempt.part(card)
            attempt.parts[card] = max(planned, peaks.get(card, 0) / most)

    def learn(self, attempt: Attempt) -> None:
        """From a trial that has shown its sizes."""
        self.note_picks(attempt)
        peaks = [attempt.course.card_peaks.get(card, 0) for card in attempt.given]
        if len(peaks) > 1 and max(peaks):
            before = self.parts.get(len(peaks), [0.0] * len(peaks))
            parts = zip(peaks, before, strict=True)
            self.parts[len(peaks)] = [max(peak / max(peaks), part) for peak, part in parts]
