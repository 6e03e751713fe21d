"""A predicted value with its uncertainty, and the shape of its errors."""

import functools
import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Shape: TypeAlias = tuple[float, ...]
"""An error's quantiles, in spreads from the median, at the normal scores `_SCORES`."""

_NORMAL = NormalDist()
_SCORES: Shape = tuple(step / 4 for step in range(-14, 15))
_LEVELS = np.array([_NORMAL.cdf(score) for score in _SCORES])
_MAX_LOG_MARGIN = 30.0
_WIDE_SPREAD = 0.5


@dataclass(frozen=True, slots=True)
class Estimate:
    """A distribution over a positive value, in any unit.

    `spread` is the standard deviation of the value's logarithm. No quantile is below `floor`.
    Past `knee`, a margin that is large beside `give` (in logs) is compressed.
    """

    median: float
    spread: float
    floor: float = 0.0
    shape: Shape = field(default=_SCORES, repr=False)
    knee: float = field(default=math.inf, repr=False)
    give: float = field(default=1.0, repr=False)

    def upper(self, risk: float) -> float:
        """The value that is exceeded with probability `risk`."""
        return self._at(-_score(risk))

    def lower(self, risk: float) -> float:
        """The value that is undercut with probability `risk`."""
        return self._at(_score(risk))

    def at_least(self, bound: float) -> "Estimate":
        """This estimate, for a value that is known to have reached `bound`."""
        if bound <= 0:
            return self
        if self.median <= 0 or self.spread <= 0:
            return replace(self, median=max(self.median, bound), floor=bound)
        reached = math.log(bound / self.median) / self.spread
        # A bound far out in the tail refutes the estimate, so the tail is moved up to meet it.
        score = min(max(_interpolate(reached, self.shape, _SCORES), -8.0), 1.5)
        shift = max(0.0, reached - _interpolate(score, _SCORES, self.shape))
        tail = _cut_scores(round(score, 1))
        shape = np.interp(tail, _SCORES, self.shape) + shift
        middle = float(shape[len(shape) // 2])
        median = max(self.median * math.exp(self.spread * middle), bound)
        return replace(self, median=median, floor=bound, shape=tuple((shape - middle).tolist()))

    def _at(self, score: float) -> float:
        margin = self.spread * _interpolate(score, _SCORES, self.shape)
        value = self.median * math.exp(min(margin, _MAX_LOG_MARGIN))
        if value > (knee := max(self.knee, self.median)):
            value = knee * (1 + math.log(value / knee) / self.give) ** self.give
        return max(self.floor, value)


def error_shape(
    residuals: Floats, freedom: float, spread: float, patience: float
) -> tuple[float, Shape]:
    """The median of standardised errors, and their shape around it.

    It is Student's t at first, and half-way to the residuals' own at `patience` of them.
    """
    from scipy.special import stdtrit

    # A spread that is wide already has little surprise left to allow for.
    normal = np.array(_SCORES)
    quantiles = normal + (stdtrit(freedom, _LEVELS) - normal) / (1 + spread / _WIDE_SPREAD)
    if (count := len(residuals)) >= 8:
        trust = count**2 / (count**2 + patience**2)
        quantiles += trust * (_empirical_quantiles(residuals) - quantiles)
    middle = float(quantiles[len(quantiles) // 2])
    return middle, tuple((quantiles - middle).tolist())


def _empirical_quantiles(sample: Floats) -> Floats:
    """Order statistics, continued past the extremes by the exponential tail that they suggest."""
    count = len(sample)
    ordered = np.sort(sample)
    inside = np.interp(_LEVELS, np.arange(1, count + 1) / (count + 1), ordered)
    beyond = np.maximum(0, -np.log(_LEVELS * (count + 1)))
    return np.asarray(inside + tail_width(sample) * beyond[::-1] - tail_width(-sample) * beyond)


def tail_width(logs: Floats) -> float:
    """How far the highest few values lie above the next, on average."""
    top = np.sort(logs)[-max(3, math.isqrt(len(logs)) // 2) - 1 :]
    return float(np.sum(top - top[0]) / max(len(top) - 1, 1))


@functools.cache
def _cut_scores(cut: float) -> Floats:
    """Where each of `_SCORES` lies in a normal distribution that has lost all below `cut`."""
    return np.array([-_NORMAL.inv_cdf(_NORMAL.cdf(-cut) * level) for level in _LEVELS[::-1]])


def _score(risk: float) -> float:
    if not 0 < risk < 1:
        raise ValueError(f"risk must be between 0 and 1, got {risk}.")
    return _NORMAL.inv_cdf(risk)


def _interpolate(at: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    right = min(max(bisect(xs, at), 1), len(xs) - 1)
    run = max(xs[right] - xs[right - 1], 1e-12)
    return ys[right - 1] + (at - xs[right - 1]) * (ys[right] - ys[right - 1]) / run
