"""A Gaussian process for what the best law misses: interactions, steps and bends."""

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.laws import Data, Fit

_STEPS = 10
_ROWS_FOR_TUNING = 96
_LEAST_NOISE = 0.015**2
_OPTIMISM = 24  # Tuning on n rows flatters the variance by about this, over n.
_LOG_ODDS_AGAINST = 3.0


class Residual:
    """Refits one law, linearised, together with a smooth departure from it.

    `metric` is a first guess at each column's weight in the distance between two configs.
    """

    def __init__(self, fit: Fit, data: Data, metric: Floats) -> None:
        self._law = law = fit.laws.select(np.array([0]))
        self._x = data.x
        fitted, self._design = (part[0] for part in law.evaluate(data.x))
        # Exponents that the law held at 0, 1 or 2 may move a little here.
        self._prior = np.clip(law.prior_variance[0], 0.05**2, 4.0)
        self._learned = np.where(self._prior < 4, law.parameters[0] - law.prior_mean[0], 0)
        target = data.logs - fitted + self._design @ self._learned
        base = (self._design * self._prior) @ self._design.T + np.diag(data.extra_variance)

        few = slice(_ROWS_FOR_TUNING)
        start = np.log([fit.noise[0] / 6, fit.noise[0] * 2, *np.maximum(metric, 1e-6)])
        tuned = _tune(start, data.x[few], base[few, few], target[few])
        self._noise, self._strength, self._metric = _unpack(tuned)

        identity = np.eye(len(target))
        kernel = _matern(data.x * self._metric, data.x * self._metric)[0]
        covariance = base + self._strength * kernel + self._noise * identity
        self._inverse = np.linalg.inv(covariance)
        self._dual = self._inverse @ target
        plain = base + fit.noise[0] * identity
        gain = target @ (np.linalg.solve(plain, target) - self._dual)
        gain += np.linalg.slogdet(plain)[1] - np.linalg.slogdet(covariance)[1]
        self.log_odds = float(gain - np.sum((tuned - start)[2:] ** 2)) / 2 - _LOG_ODDS_AGAINST
        """That there is a departure."""
        self.errors: Floats = self._dual / np.sqrt(np.abs(np.diag(self._inverse)))
        """Each row's standardised error when it is predicted from the others."""
        self._optimism = 1 + _OPTIMISM / len(target)

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the log value at each row."""
        fitted, gradient = (part[0] for part in self._law.evaluate(x))
        scaled = gradient * self._prior
        near = self._strength * _matern(x * self._metric, self._x * self._metric)[0]
        near += scaled @ self._design.T
        prior = self._strength + (scaled * gradient).sum(axis=1)
        variance = np.maximum(prior - ((near @ self._inverse) * near).sum(axis=1), 0)
        mean = fitted - gradient @ self._learned + near @ self._dual
        return mean, (variance + self._noise) * self._optimism


def _tune(start: Floats, x: Floats, base: Floats, target: Floats) -> Floats:
    """Climbs the posterior of the log noise, strength and metric by resilient propagation."""
    point, stride, heading = start.copy(), np.full_like(start, 0.4), np.zeros_like(start)
    identity = np.eye(len(x))
    for _ in range(_STEPS):
        noise, strength, metric = _unpack(point)
        scaled = x * metric
        kernel, decay = _matern(scaled, scaled)
        inverse = np.linalg.inv(base + strength * kernel + noise * identity)
        dual = inverse @ target
        excess = (np.outer(dual, dual) - inverse) / 2
        pairs = excess * decay
        slope = start - point
        slope[:2] /= 4
        slope[0] += (noise - _LEAST_NOISE) * excess.trace()
        slope[1] += strength * np.vdot(excess, kernel)
        slope[2:] += 6 * strength * ((pairs @ scaled) * scaled).sum(axis=0)
        slope[2:] -= 6 * strength * pairs.sum(axis=0) @ scaled**2
        stride *= np.where(slope * heading < 0, 0.5, 1.15)
        heading = np.sign(slope)
        point += heading * stride
    return point


def _unpack(point: Floats) -> tuple[float, float, Floats]:
    values = np.exp(point)
    return float(values[0]) + _LEAST_NOISE, float(values[1]), values[2:]


def _matern(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The Matérn 3/2 kernel, and its exponential factor."""
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    distance = np.sqrt(3 * np.maximum(squares, 0))
    decay = np.exp(-distance)
    return (1 + distance) * decay, decay
