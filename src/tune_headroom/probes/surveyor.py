"""Takes footprints' exact readings on another thread, as a CPU budget allows.

One takes a second for a trial of 100 GiB, and the guard must not wait for that.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tune_headroom.probes.footprint import Footprint, Survey

_INTERVAL_S = 1.0


class CpuBudget:
    """A share of one core, of which up to `burst` seconds can be saved up."""

    def __init__(self, share: float, burst: float) -> None:
        self._share = share
        self._burst = self._balance = burst
        self._paid_until: float | None = None
        self._deadline = 0.0

    def balance(self, now: float) -> float:
        if self._paid_until is not None:
            earned = (now - self._paid_until) * self._share
            self._balance = min(self._burst, self._balance + earned)
        self._paid_until = now
        return self._balance

    def charge(self, seconds: float) -> None:
        self._balance -= seconds

    @contextmanager
    def spending(self, now: float, at_most: float) -> Iterator[None]:
        """Charge the block's CPU time. Inside it, `left` says whether to go on."""
        started = time.thread_time()
        self._deadline = started + min(self.balance(now), at_most)
        try:
            yield
        finally:
            self.charge(time.thread_time() - started)

    @property
    def left(self) -> bool:
        return time.thread_time() < self._deadline


class _Job(threading.Thread):
    def __init__(self, footprint: Footprint, budget: CpuBudget) -> None:
        super().__init__(name="headroom-survey", daemon=True)
        self.footprint, self.budget = footprint, budget
        self.survey: Survey = {}
        self.seconds = 0.0

    def run(self) -> None:
        started = time.thread_time()
        self.survey = self.footprint.survey()
        self.seconds = time.thread_time() - started


class Surveyor:
    """Corrects footprints in turn."""

    def __init__(self, share: float, hurried_share: float = 0.0) -> None:
        self._routine = CpuBudget(share, burst=0.1)
        self._hurried = CpuBudget(hurried_share, burst=0.1)
        self._hurried_at = -float("inf")
        self._job: _Job | None = None

    def hurry(self, now: float) -> None:
        """Each footprint is to be surveyed once more, soon."""
        self._hurried_at = now

    def work(self, footprints: Iterable[Footprint], now: float) -> None:
        """Never waits."""
        if (job := self._job) is not None:
            if job.is_alive():
                return
            self._job = None
            job.budget.charge(job.seconds)
            job.footprint.correct(job.survey)
        if self._routine.balance(now) > 0:
            budget, before = self._routine, now - _INTERVAL_S
        elif self._hurried.balance(now) > 0:
            budget, before = self._hurried, min(self._hurried_at, now - _INTERVAL_S)
        else:
            return
        due = (each for each in footprints if each.surveyed_at < before and each.needs_survey)
        if (stalest := min(due, key=lambda each: each.surveyed_at, default=None)) is not None:
            stalest.surveyed_at, self._job = now, _Job(stalest, budget)
            self._job.start()
