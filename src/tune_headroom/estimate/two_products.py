"""Splits a power law in two, as memory splits into weights and activations."""

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.laws import Data, Fit, Laws
from tune_headroom.estimate.power_law import PowerLaw
from tune_headroom.estimate.search import Terms

_MAX_COLUMNS = 12
_MAX_SPLITS = 4
_FREE_STEPS = 3
_SPARSE_STEPS = 8
_ABSENT = 0.01**2
_LOG_ODDS_AGAINST = 2.0


def split(law: PowerLaw, data: Data, terms: Terms) -> tuple[Fit, float]:
    """Laws with two products over the likeliest columns, and their log evidence."""
    chances = np.bincount(terms.column, terms.chance)
    columns = np.argsort(-(law.matters + chances))[: min(_MAX_COLUMNS, len(data.logs) // 2 + 1)]
    fit = _first_guess(law, data, columns)
    prior = _ExponentPrior(terms, columns)
    for _ in range(_FREE_STEPS):
        fit.step(data)
    for _ in range(_SPARSE_STEPS):
        prior.refine(fit)
        fit.step(data)
    # Columns that are left out have prior odds of 1, as in a power law.
    return fit, fit.settle(data, prior.correction(fit) + prior.log_norm - _LOG_ODDS_AGAINST)


def _first_guess(law: PowerLaw, data: Data, columns: np.ndarray) -> Fit:
    """Halves the best product, and gives one strong column to one half alone."""
    best = law.fit.laws
    exponents = best.parameters[0, 2:] @ (best.columns[0, 0, :, None] == columns)
    strongest = np.argsort(-np.abs(exponents) * data.x[:, columns].std(axis=0))[:_MAX_SPLITS]
    tilt = 0.7 * np.eye(len(columns))[strongest] * np.where(exponents == 0, 1, exponents)
    laws = Laws.over(np.broadcast_to(columns, (len(tilt), 2, len(columns))))
    offset, scale = best.parameters[0, :2]
    second = len(columns) + 2
    laws.parameters[:, 0] = offset / 2
    laws.parameters[:, 2:second] = exponents + tilt
    laws.parameters[:, second + 1 :] = exponents - tilt
    laws.parameters[:, 1] = laws.parameters[:, second] = laws.prior_mean[:, second] = scale - 0.7
    laws.prior_variance[:, 2:] = 1.0
    laws.prior_variance[:, second] = 1.5**2
    return Fit(laws, np.full(len(tilt), law.fit.noise[0]))


class _ExponentPrior:
    """Each exponent is absent or follows one of its column's terms.

    Expectation propagation stands a normal prior in for that mixture.
    """

    def __init__(self, terms: Terms, columns: np.ndarray) -> None:
        owns = terms.column == columns[:, None]
        width = owns.sum(axis=1).max()
        own_terms = np.argsort(~owns, axis=1, kind="stable")[:, :width]
        chance = terms.chance[own_terms] * np.take_along_axis(owns, own_terms, axis=1)
        total = chance.sum(axis=1, keepdims=True)
        # A column that matters is in the first product, the second, or both.
        chance = chance / total * np.maximum(2 / 3 * total, 0.3 * np.sqrt(total))
        absent = 1 - chance.sum(axis=1, keepdims=True)
        self._chance, self._mean, self._variance = (
            np.tile(np.hstack([np.broadcast_to(first, absent.shape), rest]), (2, 1))
            for first, rest in (
                (absent, chance),
                (0.0, terms.mean[own_terms]),
                (_ABSENT, terms.variance[own_terms]),
            )
        )
        self._at = np.delete(np.arange(2, 2 * len(columns) + 3), len(columns))
        self.log_norm = -float(np.log1p(-total).sum())

    def refine(self, fit: Fit) -> None:
        mean, variance = self._cavity(fit)
        weights = self._masses(mean, variance)
        weights /= weights.sum(axis=2, keepdims=True)
        pull = self._variance / (self._variance + variance[:, :, None])
        means = self._mean + pull * (mean[:, :, None] - self._mean)
        new_mean = (weights * means).sum(axis=2)
        spreads = pull * variance[:, :, None] + (means - new_mean[:, :, None]) ** 2
        precision = np.maximum(1 / (weights * spreads).sum(axis=2) - 1 / variance, 1.0)
        shift = new_mean * (precision + 1 / variance) - mean / variance
        # Half steps: correlated exponents would otherwise all give way to each other at once.
        before = 1 / fit.laws.prior_variance[:, self._at]
        centre = (shift + before * fit.laws.prior_mean[:, self._at]) / (precision + before)
        fit.laws.prior_mean[:, self._at] = centre
        fit.laws.prior_variance[:, self._at] = 2 / (precision + before)

    def correction(self, fit: Fit) -> Floats:
        """The log evidence under the mixture, less that under its stand-in."""
        mean, variance = self._cavity(fit)
        total = variance + fit.laws.prior_variance[:, self._at]
        stand_in = -((mean - fit.laws.prior_mean[:, self._at]) ** 2 / total + np.log(total)) / 2
        return np.asarray((np.log(self._masses(mean, variance).sum(axis=2)) - stand_in).sum(axis=1))

    def _cavity(self, fit: Fit) -> tuple[Floats, Floats]:
        """What the data and the other priors say of each exponent."""
        _, parameters, prior_mean, prior_variance = fit.laws
        posterior = np.maximum(np.einsum("lii->li", fit.covariance), 1e-12)
        variance = 1 / np.maximum(1 / posterior - 1 / prior_variance, 0.01)
        mean = parameters + variance * (parameters - prior_mean) / prior_variance
        return np.clip(mean[:, self._at], -20, 20), variance[:, self._at]

    def _masses(self, mean: Floats, variance: Floats) -> Floats:
        total = self._variance + variance[:, :, None]
        squares = np.minimum((mean[:, :, None] - self._mean) ** 2 / total, 1000)
        return np.asarray(self._chance * np.exp(-squares / 2) / np.sqrt(total))
