"""Averages over laws of the form: value = offset + a product of powers of a few columns."""

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.laws import Data, Fit, Laws, normal_equations
from tune_headroom.estimate.search import Candidate, Terms, search

_MAX_LAWS = 40
_STEPS = 3


class PowerLaw:
    """The posterior over such laws, and what it says of each column."""

    def __init__(self, data: Data, terms: Terms) -> None:
        candidates = search(data, terms)[:_MAX_LAWS]
        self.fit = fit = _first_guess(candidates, terms, data)
        for _ in range(_STEPS):
            fit.step(data)
        log_prior = np.array([terms.log_odds[list(c.terms)].sum() for c in candidates])
        self.evidence = fit.settle(data, log_prior)

        every_column = np.arange(data.x.shape[1])
        uses = fit.laws.columns[:, 0, :, None] == every_column
        exponents = fit.laws.parameters[:, 2:, None] * uses
        odds = np.exp(np.minimum([candidates[row].extensions for row in fit.kept], 0))
        overlooked = odds @ (terms.column[:, None] == every_column)
        product_share = fit.laws.evaluate(data.x)[1][:, :, 1].mean(axis=1)

        self.matters: Floats = fit.weights @ (uses.any(axis=1) + overlooked / (1 + overlooked))
        """The probability that the value depends on each column."""
        self.slopes: Floats = (fit.weights * product_share) @ np.abs(exponents).sum(axis=1)
        """How steeply its logarithm changes with each."""


def _first_guess(candidates: list[Candidate], terms: Terms, data: Data) -> Fit:
    """Each candidate's linear fit at the offset that the search found for it."""
    size = max(len(candidate.terms) for candidate in candidates)
    chosen = np.array([(*c.terms, *[-1] * (size - len(c.terms))) for c in candidates], dtype=int)
    laws = Laws.over(np.append(terms.column, -1)[chosen][:, None, :])
    laws.prior_mean[:, 2:] = np.append(terms.mean, 0)[chosen]
    laws.prior_variance[:, 2:] = np.append(terms.variance, 1)[chosen]

    design = laws.evaluate(data.x)[1][:, :, 1:]
    offset, noise = np.array([(c.offset, c.noise**2) for c in candidates]).T
    values = np.exp(data.logs)
    excess = values - offset[:, None]
    weight = (excess / values) ** 2 / (noise[:, None] + data.extra_variance)
    weighted, precision = normal_equations(design, weight, laws.prior_variance[:, 1:])
    target = weighted @ np.log(excess)[:, :, None]
    target += (laws.prior_mean / laws.prior_variance)[:, 1:, None]
    laws.parameters[:, 0] = offset
    laws.parameters[:, 1:] = np.linalg.solve(precision, target)[:, :, 0]
    return Fit(laws, noise)
