"""How trials grow towards their peak, learned from those that ran to their end."""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.units import MiB

STAGES = 20
_KEPT_TRIALS = 32
_KEPT_POINTS = 128
_SHORTEST_PLATEAU_S = 0.5
_NOISE = 8 * MiB
_REPORT_LAG_S = 5.0
"""A busy driver may keep a trial from its next step for this long."""


@dataclass(slots=True)
class Trace:
    """One attempt's use of one pool, over its working time and over its reports."""

    base: int = 0
    peak: int = 0
    grew_at: float = 0.0
    """Working seconds at the last rise of its peak that was more than noise."""
    steady_reports: int = 0
    """Reports since that rise."""
    plateaus: int = 0
    """Levels at which it stayed a while, and then rose from."""
    at_report: int = 0
    """The peak as of the latest report."""
    training_since: float | None = None
    """Working seconds at which it was first seen to train."""
    by_time: list[tuple[float, int]] = field(default_factory=list)
    by_report: list[tuple[int, int]] = field(default_factory=list)
    _worked: float = 0.0
    _settled_at: float = math.inf
    _used: int = 0
    _used_at: float = 0.0
    _area: float = 0.0
    """Bytes x seconds."""
    _areas: list[tuple[float, float]] = field(default_factory=lambda: [(0.0, 0.0)])
    _at_rise: tuple[float, float] = (0.0, 0.0)

    @property
    def growth(self) -> int:
        return max(self.peak - self.base, 0)

    @property
    def is_steady(self) -> bool:
        """It has reported since its last rise, and gone well into the next step without one."""
        into_next_step = self.steady_reports == 1 and self._worked >= self._settled_at
        return self.steady_reports >= 2 or into_next_step

    @property
    def trains_steadily(self) -> bool:
        since = self.training_since
        return since is not None and (self.grew_at <= since or self.has_levelled(0.0))

    def has_levelled(self, least_seconds: float) -> bool:
        """It has gone without a rise for as long as it took to get here."""
        return self._worked - self.grew_at >= max(least_seconds, self.grew_at)

    @property
    def has_shape(self) -> bool:
        return self.growth >= 4 * _NOISE

    @property
    def usual(self) -> int:
        """Its mean use since its peak last rose."""
        since, before = self._at_rise
        seconds = self._used_at - since
        return min(int((self._area - before) / seconds), self.peak) if seconds > 0 else self.peak

    def scaled(self, factor: float, level: int = 0) -> int:
        """Its growth to `level`, or to its peak."""
        level = level or self.peak
        return int(level + max(level - self.base, 0) * (factor - 1))

    def reported(self, factor: float) -> int:
        """Scales the growth up to the latest report. What came since is part of the factor."""
        return self.at_report and self.scaled(factor, min(self.at_report, self.peak))

    def note_use(self, worked: float, used: int) -> None:
        if worked > self._used_at:
            self._area += self._used * (worked - self._used_at)
            self._used_at = worked
            if worked > self._areas[-1][0] * (1 + 1 / STAGES / 2):
                self._areas.append((worked, self._area))
        self._used = used

    def measure(self, worked: float, peak: int) -> None:
        was_level = self.has_levelled(_SHORTEST_PLATEAU_S)
        self.peak, self._worked = peak, max(self._worked, worked)
        last = self.by_time[-1][1] if self.by_time else 0
        if peak > last + max(_NOISE, 0.02 * last):
            self.plateaus += last > self.base + _NOISE and was_level
            self.grew_at, self.steady_reports = worked, 0
            self._at_rise = (self._used_at, self._area)
            self.by_time.append((worked, peak))
            if len(self.by_time) > _KEPT_POINTS:
                del self.by_time[1:-1:2]

    def report(self, count: int) -> None:
        self.steady_reports += 1
        self.at_report = self.peak
        self._settled_at = self._worked + max(self._worked / count / 4, _REPORT_LAG_S)
        if not self.by_report or count >= 1.2 * self.by_report[-1][0]:
            self.by_report.append((count, self.peak))

    def curve(self, worked: float) -> "Curve | None":
        """None where the trial grew too little to have a shape."""
        if not self.has_shape or worked <= 0:
            return None

        def share(size: float) -> float:
            return round(min(max(size - self.base, _NOISE / 8) / self.growth, 1.0), 3)

        ends = np.linspace(0, worked, STAGES + 1)
        times = [time for time, _ in self.by_time]
        reached = [bisect_right(times, end) for end in ends[1:-1]]
        by_time = [share(self.by_time[count - 1][1]) if count else 0.0 for count in reached]
        self.note_use(worked, self._used)
        areas = np.interp(ends, *np.array([*self._areas, (self._used_at, self._area)]).T)
        usual = [share(mean) for mean in (np.diff(areas) / ends[1]).tolist()]
        return Curve([*by_time, 1.0], [(n, share(peak)) for n, peak in self.by_report], usual)


@dataclass(frozen=True, slots=True)
class Curve:
    """A trial's course, in shares of its final growth."""

    by_time: list[float]
    """Its peak by the end of each stage."""
    by_report: list[tuple[int, float]]
    usual: list[float] | None = None
    """Its mean use in each stage."""

    def at_report(self, count: int) -> float:
        shares = [share for number, share in self.by_report if number <= count]
        return shares[-1] if shares else 0.0


class ToCome(NamedTuple):
    """Factors by which a trial's growth so far is still to be multiplied."""

    low: float
    typical: float
    high: float

    @classmethod
    def of(cls, shares: list[float]) -> "ToCome":
        factors = sorted(1 / max(share, 1e-3) for share in shares) or [1.0]
        tail = len(factors) // 10
        return cls(factors[tail], factors[len(factors) // 2], factors[-1 - tail])


class GrowthModel:
    def __init__(self) -> None:
        self.completed = 0
        self.is_late = False
        """Much of the growth comes after the first tenth of a trial."""
        self.peak: Floats = np.ones(STAGES)
        """The share of its growth that a trial may have reached by the end of each stage."""
        self.usual: Floats = np.ones(STAGES)
        """The share that it holds on average in each."""
        self._typical: Floats = np.ones(STAGES)
        """The same for the median trial, with no allowance for a rise within the stage."""
        self._curves: deque[Curve] = deque(maxlen=_KEPT_TRIALS)
        self._by_report: dict[int, ToCome] = {}

    def learn(self, curve: Curve | None) -> None:
        self.completed += 1
        if curve is not None:
            self._curves.append(curve)
            high = -1 - len(self._curves) // 8
            self.peak = np.sort([c.by_time for c in self._curves], axis=0)[high]
            usuals = np.sort([c.usual or c.by_time for c in self._curves], axis=0)
            usual, self._typical = usuals[high], usuals[len(usuals) // 2]
            # While a trial rises its mean lags behind, and that is no room to lend.
            rising = np.diff(self.peak, prepend=0) > 1 / STAGES / 2
            self.usual = np.minimum(np.where(rising, np.append(usual[1:], 1), usual), self.peak)
            self.usual = np.maximum(self.usual, np.minimum(usual, self.peak))
            self.is_late = bool(self.peak[STAGES // 10] < 0.8)
            self._by_report.clear()

    def shares(self, *, parkable: bool) -> Floats:
        """Where others can be parked, a trial that needs more than most costs them only time."""
        return self._typical if parkable else self.usual

    def after_reports(self, reports: int) -> ToCome:
        # Four significant bits are as fine as the curves are, and bound the cache.
        dropped = max(reports.bit_length() - 4, 0)
        count = reports >> dropped << dropped
        if count not in self._by_report:
            self._by_report[count] = ToCome.of([c.at_report(count) for c in self._curves])
        return self._by_report[count]
