"""A Gaussian process for what the best power law misses: interactions, steps and bends."""

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.power_law import Laws

_STRENGTHS = np.array([0.0, 1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0])
_LEAST_NOISE = 0.015**2
_LOG_ODDS_AGAINST = 3.0


class Residual:
    """Refits one law, linearised, together with a smooth departure from it.

    Each of `metrics` weighs the columns for one candidate kernel. `trust` is the weight of each
    row against an exact one, and `noise` the variance that the law alone leaves.
    """

    def __init__(
        self, law: Laws, x: Floats, logs: Floats, trust: Floats, noise: float, metrics: list[Floats]
    ) -> None:
        self._law, self._x = law, x
        self._root_trust = np.sqrt(trust)
        fitted, gradient = (part[0] for part in law.evaluate(x))
        design = gradient * self._root_trust[:, None]
        residual = (logs - fitted) * self._root_trust
        # Exponents that the law held at 1 or 2 may move a little here.
        ridge = np.diag(noise / np.maximum(law.prior_variance[0], 0.1**2))
        freedom = max(len(logs) - design.shape[1], 1)

        options = []
        for metric in metrics:
            kernel = _kernel(x * metric, x * metric) * np.outer(self._root_trust, self._root_trust)
            eigenvalues, basis = np.linalg.eigh(kernel)
            damping = 1 / (1 + _STRENGTHS[:, None] * np.maximum(eigenvalues, 0))
            rotated, target = basis.T @ design, basis.T @ residual
            weighted = rotated.T * damping[:, None, :]
            precision = weighted @ rotated + ridge
            pull = weighted @ target
            step = np.linalg.solve(precision, pull[:, :, None])[:, :, 0]
            squares = damping @ target**2 - (step * pull).sum(axis=1) + 2 * _LEAST_NOISE
            fit = np.log(damping).sum(axis=1) - np.linalg.slogdet(precision)[1]
            evidence = (fit - (freedom + 2) * np.log(squares)) / 2
            best = 1 + int(evidence[1:].argmax())
            odds = evidence[best] - evidence[0] - _LOG_ODDS_AGAINST
            options.append((odds, metric, best, basis, damping[best], squares[best]))
        odds, self._metric, best, basis, damping, squares = max(options, key=lambda o: o[0])

        self.weight = float(1 / (1 + np.exp(-odds)))
        """The probability that there is a departure."""
        self.noise = float(squares / freedom)
        self._strength = _STRENGTHS[best]
        self._inverse = (basis * damping) @ basis.T
        self._solved_design = self._inverse @ design
        self._covariance = np.linalg.inv(design.T @ self._solved_design + ridge)
        self._step = self._covariance @ self._solved_design.T @ residual
        self._dual = self._inverse @ (residual - design @ self._step)
        absorbed = ((self._solved_design @ self._covariance) * self._solved_design).sum(axis=1)
        left = np.maximum(np.diag(self._inverse) - absorbed, 1e-12)
        self.errors: Floats = self._dual / np.sqrt(self.noise * left)
        """Each row's standardised error when it is predicted from the others."""

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the log value at each row."""
        fitted, gradient = (part[0] for part in self._law.evaluate(x))
        near = _kernel(x * self._metric, self._x * self._metric) * self._root_trust * self._strength
        unexplained = gradient - near @ self._solved_design
        variance = np.maximum(self._strength - ((near @ self._inverse) * near).sum(axis=1), 0)
        variance += 1 + ((unexplained @ self._covariance) * unexplained).sum(axis=1)
        return fitted + gradient @ self._step + near @ self._dual, self.noise * variance


def _kernel(a: Floats, b: Floats) -> Floats:
    """Matérn 3/2."""
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return np.asarray((1 + distance) * np.exp(-distance))
