"""How long trials run, and how long their actors take to start."""

from collections import deque
from collections.abc import Sequence
from statistics import median_high

from tune_headroom.core.state import Attempt, Ticket
from tune_headroom.estimate import LearnedEstimator, Settings
from tune_headroom.units import MiB

_ALIKE = 1.25


class Durations:
    def __init__(self) -> None:
        self.estimator = LearnedEstimator()
        self.startup = 2.0
        """Seconds from asking for an actor until it is at its gate."""
        self.base = 128 * MiB
        """What an actor holds at its gate."""
        self.typical: float | None = None
        self._alike = True
        """Trials take so nearly the same time that there is nothing to fit."""
        self._length: int | None = None
        """How many reports a trial makes, if they all make the same number."""
        self._starts: deque[tuple[float, int]] = deque(maxlen=7)
        self._durations: deque[float] = deque(maxlen=32)
        self._lengths: deque[int] = deque(maxlen=8)
        self._predicted: dict[str, float | None] = {}
        self._version = -1

    def add(self, trial: str, settings: Settings) -> None:
        self.estimator.add(trial, settings)

    def retire(self, trial: str) -> None:
        self.estimator.retire(trial)
        self._predicted.pop(trial, None)

    def started(self, seconds: float, base: int) -> None:
        self._starts.append((seconds, base))
        self.startup = median_high(seconds for seconds, _ in self._starts) or self.startup
        self.base = median_high(base for _, base in self._starts) or self.base

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        if self._alike:
            return
        if self._version != self.estimator.version:
            self._predicted.clear()
        missing = [ticket.trial for ticket in tickets if ticket.trial not in self._predicted]
        estimates = self.estimator.predict_many(missing) if missing else []
        self._version = self.estimator.version
        for trial, estimate in zip(missing, estimates, strict=True):
            self._predicted[trial] = None if estimate is None else estimate.median

    def duration(self, ticket: Ticket) -> float | None:
        """Working seconds for a trial that is not stopped early."""
        if self._alike:
            return self.typical
        if self._version != self.estimator.version or ticket.trial not in self._predicted:
            self.prepare([ticket])
        return self._predicted[ticket.trial]

    def remaining(self, attempt: Attempt) -> float | None:
        duration = self._by_pace(attempt, attempt.ticket.iteration) or self.duration(attempt.ticket)
        if duration is None:
            return None
        # The later it is, the longer it is likely to go on.
        left = duration - attempt.course.worked
        return left if left >= 0 else -left / 2

    def _by_pace(self, attempt: Attempt, skipped: int) -> float | None:
        course = attempt.course
        if not self._length or not 0 < course.reports <= self._length - skipped:
            return None
        return course.worked_at_report / course.reports * (self._length - skipped)

    def of_whole_run(self, attempt: Attempt, *, complete: bool) -> float | None:
        from_scratch = not attempt.ticket.iteration
        return attempt.course.worked if complete and from_scratch else self._by_pace(attempt, 0)

    def learn(self, trial: str, duration: float | None, length: int | None) -> None:
        if length is not None:
            self._lengths.append(length)
            self._length = length if len(set(self._lengths)) == 1 else None
        if duration:
            self.estimator.observe(trial, duration, exact=True)
            self._durations.append(duration)
            self.typical = median_high(self._durations)
            self._alike = max(self._durations) < _ALIKE * min(self._durations)
