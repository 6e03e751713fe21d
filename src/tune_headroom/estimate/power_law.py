"""Averages over laws of the form: value = offset + a product of powers of a few columns."""

from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.search import Candidate, Terms, search

_MAX_LAWS = 40
_STEPS = 4
_TYPICAL_NOISE = 0.02
_NOISE_PRIOR_WEIGHT = 0.6
_OFFSET_PRIOR = (0.55, 0.4)
_NO_OFFSET_PRIOR = (0.0, 0.08)
_NEGLIGIBLE = 1e-3


class Laws(NamedTuple):
    """A batch of laws. The parameters are the offset, the log of the scale, and the exponents."""

    columns: np.ndarray
    """Indices into the columns; -1 pads a law that uses fewer."""
    parameters: Floats
    prior_mean: Floats
    prior_variance: Floats

    def evaluate(self, x: Floats) -> tuple[Floats, Floats]:
        """Each law's log value at each row, and its gradient in the parameters."""
        padded = np.concatenate([x, np.zeros((len(x), 1))], axis=1)
        gradient = np.ones((len(self.columns), len(x), self.parameters.shape[1]))
        gradient[:, :, 2:] = padded[:, self.columns].transpose(1, 0, 2)
        power = (gradient[:, :, 1:] @ self.parameters[:, 1:, None])[:, :, 0]
        product = np.exp(np.minimum(np.maximum(power, -60), 60))
        value = np.maximum(self.parameters[:, :1], 0) + product
        gradient *= (product / value)[:, :, None]
        gradient[:, :, 0] = 1 / np.maximum(value, 0.3)
        return np.log(value), gradient

    def select(self, rows: np.ndarray) -> "Laws":
        return Laws(*(part[rows] for part in self))


class PowerLaw:
    """The posterior over laws, given centred columns `x` and values whose least is 1."""

    def __init__(self, x: Floats, values: Floats, doubt: Floats, terms: Terms) -> None:
        candidates = search(x, values, doubt, terms)[:_MAX_LAWS]
        laws = _first_guess(candidates, terms, x, values, doubt)
        noise = np.array([candidate.noise**2 for candidate in candidates])
        evidence, covariance, noise, freedom = _refine(laws, x, np.log(values), doubt, noise)
        evidence += [terms.log_odds[list(candidate.terms)].sum() for candidate in candidates]
        weights = np.exp(evidence - evidence.max())
        kept = np.argsort(-weights)[: np.count_nonzero(weights > _NEGLIGIBLE)]

        self.laws = laws.select(kept)
        self.weights: Floats = weights[kept] / weights[kept].sum()
        self._covariance, self._noise = covariance[kept], noise[kept]
        self.noise = float(self.weights @ self._noise)
        """The variance in log value that no law explains."""
        self.freedom = float(self.weights @ freedom[kept])
        """The degrees of freedom behind `noise`."""

        uses = self.laws.columns[:, :, None] == np.arange(x.shape[1])
        deviation = np.sqrt(np.einsum("lii->li", self._covariance))[:, 2:]
        positive = self.laws.parameters[:, 2:] > 2 * deviation
        odds = np.exp(np.minimum([candidates[row].extensions for row in kept], 0))
        overlooked = odds @ (terms.column[:, None] == np.arange(x.shape[1]))
        self.matters: Floats = self.weights @ (uses.any(axis=1) + overlooked / (1 + overlooked))
        """For each column, the probability that the value depends on it."""
        self.rises: Floats = self.weights @ (uses & positive[:, :, None]).any(axis=1)
        """For each column, the probability that the value clearly rises with it."""
        slopes = np.abs(self.laws.evaluate(x)[1][:, :, 1].mean(axis=1, keepdims=True))
        slopes = slopes * np.abs(self.laws.parameters[:, 2:])
        self.slopes: Floats = self.weights @ (uses * slopes[:, :, None]).sum(axis=1)
        """For each column, how steeply the log value changes with it."""

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of the log value at each row."""
        means, gradient = self.laws.evaluate(x)
        within = ((gradient @ self._covariance) * gradient).sum(axis=2) + self._noise[:, None]
        mean = self.weights @ means
        return mean, self.weights @ (within + (means - mean) ** 2)


def _first_guess(
    candidates: list[Candidate], terms: Terms, x: Floats, values: Floats, doubt: Floats
) -> Laws:
    """Each candidate's linear fit at the offset that the search found for it."""
    size = max(len(candidate.terms) for candidate in candidates)
    chosen = np.array([(*c.terms, *[-1] * (size - len(c.terms))) for c in candidates], dtype=int)
    mean = np.zeros((len(candidates), size + 2))
    variance = np.full_like(mean, 1e4)
    mean[:, 0], variance[:, 0] = _OFFSET_PRIOR[0], _OFFSET_PRIOR[1] ** 2
    mean[:, 2:] = np.append(terms.mean, 0)[chosen]
    variance[:, 2:] = np.append(terms.variance, 1)[chosen]
    laws = Laws(np.append(terms.column, -1)[chosen], np.zeros_like(mean), mean, variance)

    design = laws.evaluate(x)[1][:, :, 1:]
    offset, noise = np.array([(c.offset, c.noise) for c in candidates]).T
    excess = values - offset[:, None]
    weight = (excess / values) ** 2 / (noise[:, None] ** 2 + doubt)
    weighted, precision = _normal_equations(design, weight, variance[:, 1:])
    target = weighted @ np.log(excess)[:, :, None] + (mean / variance)[:, 1:, None]
    laws.parameters[:, 0] = offset
    laws.parameters[:, 1:] = np.linalg.solve(precision, target)[:, :, 0]
    return laws


def _refine(
    laws: Laws, x: Floats, logs: Floats, doubt: Floats, noise: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Gauss-Newton steps, in place. Returns log evidence, covariance, noise and its freedom."""
    _, parameters, prior_mean, prior_variance = laws
    prior_squares = _NOISE_PRIOR_WEIGHT * _TYPICAL_NOISE**2
    for _ in range(_STEPS):
        fitted, gradient = laws.evaluate(x)
        residual = logs - fitted
        weight = 1 / (noise[:, None] + doubt)
        weighted, precision = _normal_equations(gradient, weight, prior_variance)
        covariance = np.linalg.inv(precision)
        slope = (weighted @ residual[:, :, None])[:, :, 0]
        slope -= (parameters - prior_mean) / prior_variance
        step = (covariance @ slope[:, :, None])[:, :, 0]
        step /= np.maximum(1, np.abs(step[:, 1:]).max(axis=1, keepdims=True))
        parameters += step
        negative = parameters[:, 0] < 0
        prior_mean[negative, 0] = _NO_OFFSET_PRIOR[0]
        prior_variance[negative, 0] = _NO_OFFSET_PRIOR[1] ** 2
        parameters[negative, 0] = 0

        residual -= (gradient @ step[:, :, None])[:, :, 0]
        leverage = ((gradient @ covariance) * gradient).sum(axis=2) * weight
        trust = noise[:, None] * weight
        freedom = (trust * (1 - leverage)).sum(axis=1) + _NOISE_PRIOR_WEIGHT
        noise = (((trust * residual) ** 2).sum(axis=1) + prior_squares) / freedom

    fitted, gradient = laws.evaluate(x)
    weight = 1 / (noise[:, None] + doubt)
    precision = _normal_equations(gradient, weight, prior_variance)[1]
    surprise = (
        (weight * (logs - fitted) ** 2 - np.log(weight)).sum(axis=1)
        + ((parameters - prior_mean) ** 2 / prior_variance + np.log(prior_variance)).sum(axis=1)
        + np.linalg.slogdet(precision)[1]
        + _NOISE_PRIOR_WEIGHT * np.log(noise)
        + prior_squares / noise
        + np.log(freedom)
        # The scale's prior is flat in the smallest value, not in the product's share of it.
        - 2 * np.log(np.maximum(1 - parameters[:, 0], 0.1))
        + 2.0 * (prior_mean[:, 0] == _NO_OFFSET_PRIOR[0])
    )
    return -surprise / 2, np.linalg.inv(precision), noise, freedom


def _normal_equations(design: Floats, weight: Floats, prior: Floats) -> tuple[Floats, Floats]:
    weighted = (design * weight[:, :, None]).transpose(0, 2, 1)
    return weighted, weighted @ design + np.eye(prior.shape[1]) / prior[:, None, :]
