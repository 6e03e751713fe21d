"""The most that an outsider has held on a card lately."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tune_headroom.units import MiB

NOISE = 64 * MiB
"""Less than any CUDA context: the driver's own bookkeeping, not a process."""
COUNTER_LAG = 3.0
"""The longest that a framework's count may trail the card, in seconds."""
REMEMBERED_FOR = 6 * 3600.0


@dataclass(slots=True)
class _Sighting:
    at: float
    level: int
    stands: Callable[[], bool]


class OutsiderPeak:
    """A sighting counts at once, but for a few seconds can still turn out to be a trial's."""

    def __init__(self) -> None:
        self._recent: deque[_Sighting] = deque()
        self._peaks: deque[tuple[float, int]] = deque()  # Falling levels at rising times.

    @property
    def value(self) -> int:
        levels = [sighting.level for sighting in self._recent if sighting.stands()]
        return max([*levels, self._peaks[0][1] if self._peaks else 0])

    @property
    def lives(self) -> bool:
        return self.value >= NOISE

    def see(self, now: float, level: int, *, stands: Callable[[], bool] = lambda: True) -> None:
        self._recent.append(_Sighting(now, level, stands))
        while now - self._recent[0].at > COUNTER_LAG:
            sighting = self._recent.popleft()
            if sighting.stands():
                while self._peaks and self._peaks[-1][1] <= sighting.level:
                    self._peaks.pop()
                self._peaks.append((sighting.at, sighting.level))
        while self._peaks and now - self._peaks[0][0] > REMEMBERED_FOR:
            self._peaks.popleft()
        if all(sighting.level < NOISE for sighting in self._recent):
            self._peaks.clear()  # Not even a context is left, so it has exited.

    def explain(self, size: int, level_now: int) -> None:
        """Up to `size` bytes of the latest rise above `level_now` were a trial's after all."""
        for sighting in reversed(self._recent):
            if size <= 0 or sighting.level <= level_now:
                break
            sighting.level = max(level_now, sighting.level - size)
