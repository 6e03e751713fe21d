"""How trials grow towards their peak, learned from those that ran to their end."""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tune_headroom.units import MiB

STAGES = 20
_KEPT_TRIALS = 32
_KEPT_POINTS = 128
_NOISE = 8 * MiB
_SWING = 0.2
_BAND = 0.05
_MOSTLY = 3.0
_REPORT_LAG_S = 5.0
"""A busy driver may keep a trial from its next step for this long."""


@dataclass(slots=True)
class Swing:
    """Follows a trial that has come down from its peak, as after loading or validating."""

    rest: int = 0
    """The level that it keeps to when it is well below its peak."""
    rested: float = 0.0
    """Working seconds at that level, since it first came down."""
    raised: float = 0.0
    _worked: float = 0.0
    _low_at: int | None = None
    _stays: dict[int, tuple[float, int]] = field(default_factory=dict)
    """By band of sizes: the seconds spent there, and the most that it held."""

    def note(self, worked: float, used: int, low: bool) -> None:
        seconds, before = worked - self._worked, self._low_at
        self._worked, self._low_at = worked, used if low else None
        if before is None:
            self.raised += seconds if self.rested else 0.0
            return
        self.rested += seconds
        if low and abs(used - before) <= max(_NOISE, _BAND * used):
            band = int(math.log1p(used) / _BAND)
            stayed, most = self._stays.get(band, (0.0, 0))
            self._stays[band] = (stayed + seconds, max(most, used))
            # Levels that it only passes through, on its way up or down, do not count.
            longest, _ = max(self._stays.values())
            self.rest = max(n for time, n in self._stays.values() if time * _MOSTLY >= longest)


@dataclass(slots=True)
class Trace:
    """The peak so far of one attempt in one pool, over time and over reports."""

    base: int = 0
    peak: int = 0
    grew_at: float = 0.0
    """Working seconds at the last rise that was more than noise."""
    steady_reports: int = 0
    """Reports since that rise."""
    at_report: int = 0
    """The peak as of the latest report."""
    by_time: list[tuple[float, int]] = field(default_factory=list)
    by_report: list[tuple[int, int]] = field(default_factory=list)
    swing: Swing = field(default_factory=Swing)
    kept: int = 0
    """The latest peak that it has stayed at for too long to be a brief one."""
    _worked: float = 0.0
    _settled_at: float = math.inf

    @property
    def growth(self) -> int:
        return max(self.peak - self.base, 0)

    @property
    def is_steady(self) -> bool:
        """It has reported since its last rise, and gone well into the next step without one."""
        into_next_step = self.steady_reports == 1 and self._worked >= self._settled_at
        return self.steady_reports >= 2 or into_next_step

    def has_levelled(self, least_seconds: float) -> bool:
        """It has gone without a rise for as long as it took to get here."""
        return self._worked - self.grew_at >= max(least_seconds, self.grew_at)

    @property
    def has_shape(self) -> bool:
        return self.growth >= 4 * _NOISE

    @property
    def brief(self) -> int:
        """The part of its peak that it holds only now and then."""
        swing = self.swing
        known = swing.rest and swing.rested > _MOSTLY * swing.raised
        return max(self.peak - swing.rest, 0) if known else 0

    def note_use(self, worked: float, used: int) -> None:
        low = self.peak - used > max(_SWING * self.growth, 4 * _NOISE)
        self.swing.note(worked, used, low)
        if not low and (worked - self.grew_at) * _MOSTLY > self.grew_at:
            self.kept = self.peak

    def scaled(self, factor: float) -> int:
        return int(self.peak + self.growth * (factor - 1))

    def reported(self, factor: float) -> int:
        """Scales the growth up to the latest report. What came since is part of the factor."""
        then = min(self.at_report, self.peak)
        return int(then + max(then - self.base, 0) * (factor - 1))

    def projected(self, factor: float) -> int:
        return max(self.reported(factor), self.peak)

    def measure(self, worked: float, peak: int) -> None:
        self.peak, self._worked = peak, max(self._worked, worked)
        last = self.by_time[-1][1] if self.by_time else 0
        if peak > last + max(_NOISE, 0.02 * last):
            self.grew_at, self.steady_reports = worked, 0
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

        def share(peak: int) -> float:
            return round(min(max(peak - self.base, _NOISE / 8) / self.growth, 1.0), 3)

        times = [time for time, _ in self.by_time]
        reached = [bisect_right(times, worked * (stage + 1) / STAGES) for stage in range(STAGES)]
        by_time = [share(self.by_time[count - 1][1]) if count else 0.0 for count in reached]
        return Curve([*by_time[:-1], 1.0], [(n, share(peak)) for n, peak in self.by_report])


@dataclass(frozen=True, slots=True)
class Curve:
    """The share of its final growth that a trial had reached."""

    by_time: list[float]
    """By the end of each stage."""
    by_report: list[tuple[int, float]]

    def at_report(self, count: int) -> float:
        shares = [share for number, share in self.by_report if number <= count]
        return max(shares[-1], 1e-3) if shares else 1e-3


class GrowthModel:
    def __init__(self) -> None:
        self.completed = 0
        self.shape: NDArray[np.float64] = np.ones(STAGES)
        """The share of its growth that a trial may have reached by the end of each stage."""
        self._curves: deque[Curve] = deque(maxlen=_KEPT_TRIALS)
        self._to_come: dict[int, tuple[float, float, float]] = {}

    def learn(self, curve: Curve | None) -> None:
        self.completed += 1
        if curve is not None:
            self._curves.append(curve)
            shares = np.sort([curve.by_time for curve in self._curves], axis=0)
            self.shape = shares[-1 - len(shares) // 8]
            self._to_come.clear()

    @property
    def is_late(self) -> bool:
        """Much of the growth comes after the first tenth of a trial."""
        return bool(self.shape[STAGES // 10] < 0.8)

    def to_come(self, reports: int) -> tuple[float, float, float]:
        """Low, typical and high factors by which growth so far is still to be multiplied."""
        if not self._curves:
            return (1.0, 1.0, 1.0)
        # Four significant bits are as fine as the curves are, and bound the cache.
        spare_bits = max(reports.bit_length() - 4, 0)
        stage = reports >> spare_bits << spare_bits
        if stage not in self._to_come:
            factors = sorted(1 / curve.at_report(stage) for curve in self._curves)
            tail = len(factors) // 10
            self._to_come[stage] = (factors[tail], factors[len(factors) // 2], factors[-1 - tail])
        return self._to_come[stage]
