"""Laws of the form: value = offset + one or two products of powers; and how they are fitted."""

from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.distribution import Floats

_TYPICAL_NOISE = 0.02
_NOISE_PRIOR_WEIGHT = 0.6
_OFFSET_PRIOR = (0.55, 0.4**2)
_NO_OFFSET_PRIOR = (0.0, 0.08**2)
_FLAT = 1e4


class Data(NamedTuple):
    x: Floats
    """Centred columns."""
    logs: Floats
    """Log values, in units of the smallest."""
    extra_variance: Floats
    """Each row's variance on top of the noise."""


class Laws(NamedTuple):
    """A batch of laws, with a normal prior on each parameter.

    The parameters are the offset, then for each product the log of its scale and its exponents.
    """

    columns: np.ndarray
    """By law, product and factor. -1 pads a product that has fewer factors."""
    parameters: Floats
    prior_mean: Floats
    prior_variance: Floats

    @classmethod
    def over(cls, columns: np.ndarray) -> "Laws":
        """With the offset's prior, and a flat one on all else."""
        count, products, factors = columns.shape
        mean = np.zeros((count, 1 + products * (1 + factors)))
        variance = np.full_like(mean, _FLAT)
        mean[:, 0], variance[:, 0] = _OFFSET_PRIOR
        return cls(columns, np.zeros_like(mean), mean, variance)

    def evaluate(self, x: Floats) -> tuple[Floats, Floats]:
        """Each law's log value at each row, and its gradient in the parameters."""
        count, products, factors = self.columns.shape
        padded = np.concatenate([x, np.zeros((len(x), 1))], axis=1)
        design = np.ones((count, products, len(x), 1 + factors))
        design[..., 1:] = padded[:, self.columns].transpose(1, 2, 0, 3)
        power = design @ self.parameters[:, 1:].reshape(count, products, -1, 1)
        product = np.exp(np.minimum(np.maximum(power, -60), 60))
        value = self.parameters[:, :1, None] + product.sum(axis=1)
        design *= product / value[:, None]
        by_row = design.transpose(0, 2, 1, 3).reshape(count, len(x), -1)
        return np.log(value[:, :, 0]), np.concatenate([1 / np.maximum(value, 0.3), by_row], axis=2)

    def select(self, rows: np.ndarray) -> "Laws":
        return Laws(*(part[rows] for part in self))


class Fit:
    """The Laplace approximation to each law's posterior, found by Gauss-Newton steps."""

    def __init__(self, laws: Laws, noise: Floats) -> None:
        self.laws = laws
        self.noise = noise
        """The variance in log value that each law leaves."""
        self.freedom = np.ones_like(noise)
        """The degrees of freedom behind `noise`."""
        self.covariance: Floats = np.eye(laws.parameters.shape[1]) * laws.prior_variance[:, None, :]
        self.weights = np.ones_like(noise)
        self.kept = np.arange(len(noise))
        """Where each law stood in the original batch."""

    def step(self, data: Data) -> None:
        _, parameters, prior_mean, prior_variance = self.laws
        fitted, gradient = self.laws.evaluate(data.x)
        residual = data.logs - fitted
        weight = 1 / (self.noise[:, None] + data.extra_variance)
        weighted, precision = normal_equations(gradient, weight, prior_variance)
        self.covariance = np.linalg.inv(precision).astype(float, copy=False)
        slope = weighted @ residual[:, :, None]
        slope -= ((parameters - prior_mean) / prior_variance)[:, :, None]
        step = self.covariance @ slope
        step /= np.maximum(1, np.abs(step[:, 1:]).max(axis=1, keepdims=True))
        parameters += step[:, :, 0]
        negative = parameters[:, 0] < 0
        prior_mean[negative, 0], prior_variance[negative, 0] = _NO_OFFSET_PRIOR
        parameters[negative, 0] = 0

        residual -= (gradient @ step)[:, :, 0]
        leverage = np.minimum(self._variance_along(gradient) * weight, 1)
        trust = self.noise[:, None] * weight
        self.freedom = (trust * (1 - leverage)).sum(axis=1) + _NOISE_PRIOR_WEIGHT
        squares = ((trust * residual) ** 2).sum(axis=1)
        self.noise = (squares + _NOISE_PRIOR_WEIGHT * _TYPICAL_NOISE**2) / self.freedom

    def settle(self, data: Data, log_prior: Floats) -> float:
        """Weigh the laws and keep those that count, best first. Returns the log evidence."""
        _, parameters, prior_mean, prior_variance = self.laws
        fitted, gradient = self.laws.evaluate(data.x)
        weight = 1 / (self.noise[:, None] + data.extra_variance)
        precision = normal_equations(gradient, weight, prior_variance)[1]
        surprise = (
            (weight * (data.logs - fitted) ** 2 - np.log(weight)).sum(axis=1)
            + ((parameters - prior_mean) ** 2 / prior_variance + np.log(prior_variance)).sum(axis=1)
            + np.linalg.slogdet(precision)[1]
            + _NOISE_PRIOR_WEIGHT * (np.log(self.noise) + _TYPICAL_NOISE**2 / self.noise)
            + np.log(self.freedom)
            # The scale's prior is flat in the smallest value, not in the product's share of it.
            - 2 * np.log(np.maximum(1 - parameters[:, 0], 0.1))
            + 2.0 * (prior_mean[:, 0] == _NO_OFFSET_PRIOR[0])
        )
        evidence = log_prior - surprise / 2
        weights = np.exp(evidence - evidence.max())
        self.kept = kept = np.argsort(-weights)[: np.count_nonzero(weights > 1e-3)]
        self.laws = self.laws.select(kept)
        self.covariance = np.linalg.inv(precision[kept]).astype(float, copy=False)
        self.noise, self.freedom = self.noise[kept], self.freedom[kept]
        self.weights = weights[kept] / weights[kept].sum()
        return float(evidence.max() + np.log(weights.sum()))

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the log value at each row."""
        means, gradient = self.laws.evaluate(x)
        within = np.maximum(self._variance_along(gradient), 0) + self.noise[:, None]
        mean = self.weights @ means
        return mean, self.weights @ (within + (means - mean) ** 2)

    def errors(self, data: Data) -> Floats:
        """Each row's standardised error, enlarged for how far the fit leans towards it."""
        mean, variance = self.predict(data.x)
        noise = self.weights @ self.noise
        return np.asarray(
            (data.logs - mean) * np.sqrt(variance / noise / (noise + data.extra_variance))
        )

    def _variance_along(self, gradient: Floats) -> Floats:
        return np.asarray(((gradient @ self.covariance) * gradient).sum(axis=2))


def normal_equations(design: Floats, weight: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """The weighted, transposed design and the posterior precision, for each law."""
    weighted = (design * weight[:, :, None]).transpose(0, 2, 1)
    return weighted, weighted @ design + np.eye(prior.shape[1]) / prior[:, None, :]
