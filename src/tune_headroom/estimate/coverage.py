"""Which part of the space has been measured, and what to expect outside it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.search import Terms
from tune_headroom.estimate.space import Column, Facts, Name, encode

_BEND = 0.08**2
_NEW_LEVEL = 0.6**2
_PRODUCT_SHARE = 0.7


class Coverage:
    def __init__(self, columns: list[Column], trials: Sequence[Facts]) -> None:
        x = encode(columns, trials)
        self._columns = columns
        self._low, self._high, self._centre = x.min(axis=0), x.max(axis=0), x.mean(axis=0)
        self._is_varied = self._high - self._low > 1e-9
        self._levels = {
            name: Counter(facts.get(name) for facts in trials)
            for name in dict.fromkeys(column.name for column in columns if column.kind == "level")
        }
        self.varied = [c for c, varied in zip(columns, self._is_varied, strict=True) if varied]
        """The columns that differ between `trials`; only they can be fitted."""
        self.measured: Floats = (x - self._centre)[:, self._is_varied]

        # Along any other column, the prior is all there is.
        terms, size = Terms.of(columns), len(columns)
        mean = np.bincount(terms.column, terms.chance * terms.mean, size)
        square = np.bincount(terms.column, terms.chance * (terms.mean**2 + terms.variance), size)
        share = np.array([1.0 if column.kind == "guess" else _PRODUCT_SHARE for column in columns])
        self._outer_slope = np.where(self._is_varied, 0, share * mean)
        self._outer_variance = share**2 * (square - mean**2)
        self._new_level: dict[Name, float] = {}

    def weigh(self, matters: Floats) -> None:
        """Take in the probability that each of `varied` matters."""
        self._outer_variance[self._is_varied] = _BEND * matters
        chances = np.zeros(len(self._columns))
        chances[self._is_varied] = matters
        for column, chance in zip(self._columns, chances, strict=True):
            if column.kind == "level":
                penalty = _NEW_LEVEL * max(chance, column.chance / len(self._levels[column.name]))
                self._new_level[column.name] = max(self._new_level.get(column.name, 0), penalty)

    def locate(self, trials: Sequence[Facts]) -> tuple[Floats, Floats, Floats]:
        """Rows like `measured`; and the mean and variance that the unseen adds to a log value."""
        x = encode(self._columns, trials)
        beyond = x - np.minimum(np.maximum(x, self._low), self._high)
        variance = beyond**2 @ self._outer_variance
        for name, penalty in self._new_level.items():
            seen = self._levels[name]
            for row, facts in enumerate(trials):
                if facts.get(name) not in seen:
                    variance[row] += penalty
        return (x - self._centre)[:, self._is_varied], beyond @ self._outer_slope, variance
