"""One pool's unreserved bytes over the time to come.

Each trial takes what it usually holds. On top of that all share one margin: room for any one of
them to reach its upper peak. The guard sees to it that they do so in turn. On a card, what the
others give up when they are parked counts towards that margin.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tune_headroom.core.state import Forecast
from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.growth import STAGES, GrowthModel

COLUMNS = 80
"""The first column is now. The last stands for all time after the others."""
COLUMNS_PER_TRIAL = 32

_STEPS = np.arange(1, COLUMNS + 1)
_WINDOWS = np.minimum(np.add.outer(_STEPS - 1, _STEPS - 1), COLUMNS - 1)


def _flat(count: float, columns: int) -> Floats:
    return np.full(min(max(columns, 1), COLUMNS), float(count))


@dataclass(frozen=True, slots=True)
class Profile:
    """Bytes in each column from a trial's start. One of full length never ends."""

    usual: Floats
    top: Floats
    parked_share: float = 1.0

    @classmethod
    def flat(
        cls, usual: int, top: int = 0, columns: int = COLUMNS, parked_share: float = 1.0
    ) -> "Profile":
        return cls(_flat(usual, columns), _flat(max(top, usual), columns), parked_share)

    @classmethod
    def along(
        cls,
        growth: GrowthModel,
        forecast: Forecast,
        base: int,
        worked: float,
        column_s: float,
        columns: int,
    ) -> "Profile":
        """For a trial that grows as those before it did."""
        assert forecast.remaining is not None
        seconds = worked + _STEPS[: min(max(columns, 1), COLUMNS)] * column_s
        progress = seconds / max(worked + forecast.remaining, 1e-3)
        stages = np.minimum(progress * STAGES, STAGES - 1).astype(int)
        stages[-2 if columns >= COLUMNS else -1 :] = STAGES - 1
        base = min(base, forecast.expected)
        shares = growth.shares(parkable=forecast.parked_share < 1)
        usual = base + (forecast.expected - base) * shares[stages]
        if forecast.usual and forecast.parked_share < 1:
            so_far = shares[stages[0] : stages[0] + 2].max()
            usual = np.minimum(
                forecast.usual * shares[stages] / max(so_far, 1e-3), forecast.expected
            )
        usual = np.maximum(usual, forecast.usual or forecast.held)
        top = np.maximum(base + (forecast.upper - base) * growth.peak[stages], usual)
        return cls(usual, top, forecast.parked_share)

    def delayed(self, columns: int) -> "Profile":
        """It takes its first column's bytes meanwhile."""
        if columns <= 0:
            return self
        index = np.maximum(np.arange(min(len(self.usual) + columns, COLUMNS)) - columns, 0)
        index[-1] = -1
        return Profile(self.usual[index], self.top[index], self.parked_share)

    def holding(self, count: int) -> "Profile":
        """What is held now is no part of the margin, though it be a peak that will pass."""
        if count <= self.usual[0]:
            return self
        usual = self.usual.copy()
        usual[0] = count
        return Profile(usual, self.top, self.parked_share)

    def ending(self) -> "Profile":
        return Profile(self.usual[: COLUMNS - 1], self.top[: COLUMNS - 1], self.parked_share)


class Timeline:
    def __init__(self, usable: int) -> None:
        self.usable = usable
        self.free = _flat(usable, COLUMNS)
        self.margin = _flat(0, COLUMNS)
        self._parkable = _flat(0, COLUMNS)
        self.lingering = 0
        """Bytes that ended trials have not given back."""
        self._unconfirmed = _flat(0, COLUMNS)

    @property
    def unreserved(self) -> int:
        """Now."""
        return int(self.free[0] - max(self.margin[0] - self._parkable[0], 0))

    @property
    def left(self) -> Floats:
        """At least what a trial could have in each column."""
        return self.free if self._parkable.any() else self.free - self.margin

    def hold(self, count: int, start: int = 0) -> None:
        self.free[start:] -= count

    def take(self, profile: Profile, start: int = 0, credit: int = 0) -> None:
        """The bytes in `credit` are already charged for good, and count towards it."""
        end = min(start + len(profile.usual), COLUMNS)
        usual, top = profile.usual, profile.top
        if end - start < len(usual):
            usual, top = (np.append(each[: end - start - 1], each[-1]) for each in (usual, top))
        if credit:
            usual = np.maximum(usual, credit)
            self.free[start:] += credit
        self.free[start:end] -= usual
        if profile.parked_share < 1:
            self._parkable[start:end] += usual * (1 - profile.parked_share)
            usual = usual * profile.parked_share
        np.maximum(self.margin[start:end], top - usual, out=self.margin[start:end])

    def expect_back(self, count: int, columns: int) -> None:
        """Later starts may count on these bytes. One made now may not: they could fail to come."""
        self.free[:columns] -= count
        self._unconfirmed[columns:] = count

    def starts(self, profile: Profile, credit: int = 0) -> NDArray[np.bool_]:
        """The columns in which `profile` could start."""
        windows = _WINDOWS[:, : len(profile.usual)]
        left = self._left_beside(profile, windows) + credit
        left[0] -= self._unconfirmed[windows[0]]
        return np.asarray((left >= 0).all(axis=1))

    def figures(self, profile: Profile, credit: int) -> tuple[Floats, Floats]:
        """For a start now: what it needs in each column, and what it could have."""
        left = self._left_beside(profile, _WINDOWS[0, : len(profile.usual)]) + credit
        needs = profile.top if profile.parked_share == 1 else profile.usual
        return needs, np.minimum(needs + left, self.usable)

    def _left_beside(self, profile: Profile, columns: NDArray[np.int_]) -> Floats:
        kept = profile.usual * profile.parked_share
        margin = np.maximum(self.margin[columns], profile.top - kept)
        if profile.parked_share < 1 or self._parkable.any():
            margin = np.maximum(margin - self._parkable[columns] - (profile.usual - kept), 0)
        return self.free[columns] - margin - profile.usual
