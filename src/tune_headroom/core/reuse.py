"""Whether what an idle actor holds serves its next trial, or lies beneath it.

An allocator's cache, or a model that `reset_config` drops, is taken over. A global model or a child
that trains on is not. Until a trial has shown which it is, such memory counts on top of its need.
"""

from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt

_SLIGHT = 0.1
"""Of a trial's size. Less cannot be told from the error of a forecast."""
_TO_BLAME = 0.25


class Reuse:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._taken_over: dict[Kind, bool] = {}
        self._failed: dict[str, tuple[Kind, int]] = {}
        """Trials that failed on top of what was kept, and the peak that would show otherwise."""

    @property
    def is_harmful(self) -> bool:
        return bool(self._failed)

    def beneath(self, kind: Kind, held: int) -> int:
        """The part of what an idle actor holds that its next trial cannot count on."""
        return 0 if self._taken_over.get(kind) else self._kept(kind, held)

    def _kept(self, kind: Kind, held: int) -> int:
        """Beyond what any trial would need for its process and its context."""
        knowledge = self._knowledge
        own = knowledge.durations.base if kind == "host" else knowledge.policy.card_context
        return max(held - own, 0)

    def _lay_beneath(self, attempt: Attempt, kind: Kind, peak: int, share: float) -> int:
        kept, foreseen = self._kept(kind, attempt.course.kept.get(kind, 0)), attempt.foreseen[kind]
        return kept if kept > share * foreseen and peak > foreseen + kept / 2 else 0

    def learn(self, attempt: Attempt) -> None:
        """From a trial that has shown its sizes."""
        for kind in attempt.foreseen:
            peak = attempt.course.peak(kind)
            self._taken_over[kind] = not self._lay_beneath(attempt, kind, peak, _SLIGHT)
        kind, peak = self._failed.get(attempt.ticket.trial, ("host", 0))
        if 0 < peak <= attempt.course.peak(kind):
            del self._failed[attempt.ticket.trial]

    def to_blame(self, attempt: Attempt, pool: Pool | None, bound: int) -> int:
        """What an earlier trial had left in the actor of one that failed, if that is why."""
        if pool is None or pool.kind not in attempt.foreseen:
            return 0
        return self._lay_beneath(attempt, pool.kind, bound, _TO_BLAME)

    def note_failure(self, trial: str, kind: Kind, bound: int, kept: int) -> None:
        self._failed[trial] = (kind, bound + kept // 2)
