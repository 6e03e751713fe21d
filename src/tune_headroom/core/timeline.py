"""A pool's unreserved bytes over the time to come."""

import numpy as np
from numpy.typing import NDArray

from tune_headroom.estimate.growth import STAGES

COLUMNS = 80
"""The first column is now. The last stands for all time after the others."""
COLUMNS_PER_TRIAL = 32
_AHEAD_OF_SCHEDULE = 1.1

Profile = NDArray[np.float64]
"""Bytes in each column from a trial's start. One of full length never ends."""
Mask = NDArray[np.bool_]

_STEPS = np.arange(1, COLUMNS + 1)
_WINDOWS = np.minimum(np.add.outer(_STEPS - 1, _STEPS - 1), COLUMNS - 1)


def flat(count: float, columns: int = COLUMNS) -> Profile:
    return np.full(min(max(columns, 1), COLUMNS), float(count))


def rising(
    base: int, claim: int, shape: Profile, progress: float, per_column: float, columns: int
) -> Profile:
    """What a trial that grows along `shape` holds by the end of each column."""
    columns = min(max(columns, 1), COLUMNS)
    reached = (progress + _STEPS[:columns] * per_column) * _AHEAD_OF_SCHEDULE
    stages = np.minimum(reached * STAGES, STAGES - 1).astype(int)
    profile: Profile = base + max(claim - base, 0) * shape[stages]
    profile[-2 if columns == COLUMNS else -1 :] = max(claim, base)
    return profile


def delayed(profile: Profile, columns: int, meanwhile: int) -> Profile:
    if columns <= 0:
        return profile
    shifted = np.concatenate([flat(meanwhile, columns), profile])[:COLUMNS]
    shifted[-1] = profile[-1]
    return shifted


class Timeline:
    def __init__(self, usable: int) -> None:
        self.usable = usable
        self.free = flat(usable)
        self.lingering = 0
        """Bytes that ended trials have not given back."""
        self.kept = 0
        """Bytes set aside for doubts, and not counted as free."""
        self.shared = 0
        """Bytes set aside for brief peaks, which trials take in turn."""
        self._unconfirmed: Profile | None = None

    def take(self, profile: Profile, start: int = 0) -> None:
        end = min(start + len(profile), COLUMNS)
        self.free[start:end] -= profile[: end - start]
        if end == COLUMNS:
            self.free[-1] -= profile[-1] - profile[end - start - 1]

    def expect_back(self, count: int, columns: int) -> None:
        """Later starts may count on these bytes. One made now may not: they could fail to come."""
        self.take(flat(count, columns))
        if count and columns < COLUMNS:
            self._unconfirmed = flat(count)
            self._unconfirmed[:columns] = 0

    def starts(self, profile: Profile) -> Mask:
        """The columns in which `profile` could start."""
        mask = np.asarray((self.free[_WINDOWS[:, : len(profile)]] >= profile).all(axis=1))
        if mask[0] and self._unconfirmed is not None:
            mask[0] = ((self.free - self._unconfirmed)[: len(profile)] >= profile).all()
        return mask
