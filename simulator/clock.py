"""Simulated time, which jumps from one event to the next."""

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = itertools.count()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + max(seconds, 0.0), next(self._serials), action))

    def step(self) -> bool:
        """Runs the next event. False if there is none."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        return True


class Alarm:
    """Rings once, at the earliest time that it has been set for."""

    def __init__(self, clock: Clock, action: Callable[[], object]) -> None:
        self._clock = clock
        self._action = action
        self._due = math.inf

    def within(self, seconds: float) -> None:
        due = self._clock.now + max(seconds, 0.0)
        if due < self._due:
            self._due = due
            self._clock.after(seconds, lambda: self._ring(due))

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due = math.inf
            self._action()
