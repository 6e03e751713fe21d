"""One fit to a fixed set of observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.coverage import Coverage
from tune_headroom.estimate.distribution import Estimate, Floats, error_shape, tail_width
from tune_headroom.estimate.laws import Data, Fit
from tune_headroom.estimate.power_law import PowerLaw
from tune_headroom.estimate.residual import Residual
from tune_headroom.estimate.search import Terms
from tune_headroom.estimate.space import Column, Facts
from tune_headroom.estimate.two_products import split

_ROWS_TO_REFINE = 8
_NOISE_WORTH_REFINING = 0.028**2
_MAX_BOUNDS = 48
_FIRST_VARIANCE = 0.3**2
_FIRST_VARIANCE_WITH_GUESS = 0.15**2
_OVERREACH = 0.2**2
_MAX_SPREAD = 2.0
_LEAST_GIVE = 0.05


class Sample(NamedTuple):
    facts: Facts
    value: float
    extra_variance: float = 0.0
    """For a lower bound: the variance of the log value that stands in for it, beyond the noise."""
    lift: float = 0.0
    """For a lower bound: how far above it that log value lies."""


def fit(columns: list[Column], exact: Sequence[Sample], bounds: Sequence[Sample]) -> "Model":
    """Fit the exact values, then again with the lower bounds that tell something new."""
    model = Model(columns, exact)
    stand_ins = model.stand_ins(bounds) if bounds else []
    return Model(columns, [*exact, *stand_ins]) if stand_ins else model


class Model:
    """A power law, its refinements, and the uncertainty of whatever the samples do not cover."""

    def __init__(self, columns: list[Column], samples: Sequence[Sample]) -> None:
        trials = [sample.facts for sample in samples]
        values, extra_variance, lift = np.array([sample[1:] for sample in samples]).T
        exact = int(np.count_nonzero(extra_variance == 0))
        self._coverage = coverage = Coverage(columns, trials)
        self._unit = float(values.min())
        data = Data(coverage.measured, np.log(values / self._unit) + lift, extra_variance)

        terms = Terms.of(coverage.varied)
        self._law = law = PowerLaw(data, terms)
        self._noise = float(law.fit.weights @ law.fit.noise)
        self._effects = law.slopes * data.x.std(axis=0)
        self._refinements: list[tuple[float, Fit | Residual]] = []
        coverage.weigh(law.matters)
        if exact >= _ROWS_TO_REFINE and coverage.varied and self._noise > _NOISE_WORTH_REFINING:
            errors = self._refine(data, terms)
        else:
            errors = law.fit.errors(data)

        hinted = any(column.kind == "guess" for column in columns)
        self._early_variance = (
            _FIRST_VARIANCE_WITH_GUESS if hinted else _FIRST_VARIANCE
        ) / exact**3
        freedom = 3 + float(law.fit.weights @ law.fit.freedom)
        typical = math.sqrt(self._noise + self._early_variance)
        # Residuals flatter a model that was chosen to fit them; plain values do not.
        explained = 1 - self._noise / max(float(np.var(data.logs)), self._noise)
        patience = 10 + 30 * min(1.0, 2 * explained)
        self._shift, self._shape = error_shape(errors, freedom, typical, patience)
        self._largest = float(values.max())
        self._give = _LEAST_GIVE + 2 * tail_width(data.logs - lift) + 1 / exact

    def _refine(self, data: Data, terms: Terms) -> Floats:
        """Blends in richer models as far as evidence favours them. Returns the best's errors."""
        law = self._law
        errors = law.fit.errors(data)
        two, evidence = split(law, data, terms)
        if self._blend_in(two, evidence - law.evidence):
            errors, self._noise = two.errors(data), float(two.weights @ two.noise)

        # Distances weigh the columns that the law uses, and then all that are plausible.
        used = np.sqrt(self._effects / max(self._effects.max(), 1e-9))
        plausible = np.sqrt([column.chance for column in self._coverage.varied])
        residual = Residual(law.fit, data, (0.4 * used + 0.6 * plausible) / np.ptp(data.x, axis=0))
        if self._blend_in(residual, residual.log_odds - max(evidence - law.evidence, 0)):
            errors = residual.errors
        return errors

    def _blend_in(self, refinement: Fit | Residual, log_odds: float) -> bool:
        """Gives it a share of each prediction. True if that is the greater share."""
        # Tempered, since no law is exactly true and the evidence is approximate.
        weight = (1 + math.tanh(log_odds / 4)) / 2
        if weight > 0.03:
            self._refinements.append((weight, refinement))
        return weight > 0.5

    def predict(self, trials: Sequence[Facts]) -> list[Estimate]:
        mean, spread, novelty = self._moments(trials)
        medians = self._unit * np.exp(np.minimum(mean + self._shift * spread, 100))
        rows = np.array([medians, spread, self._give + novelty]).T.tolist()
        return [
            Estimate(median, deviation, 0.0, self._shape, self._largest, give)
            for median, deviation, give in rows
        ]

    def _moments(self, trials: Sequence[Facts]) -> tuple[Floats, Floats, Floats]:
        """The log value's mean and deviation, and the deviation due to extrapolation alone."""
        x, drift, novelty = self._coverage.locate(trials)
        mean, variance = self._law.fit.predict(x)
        for weight, refinement in self._refinements:
            other_mean, other_variance = refinement.predict(x)
            gap = other_mean - mean
            mean = mean + weight * gap
            variance += weight * (other_variance - variance + (1 - weight) * gap**2)
        # A term that was too small to notice so far may dominate in larger trials.
        novelty += _OVERREACH * np.maximum(mean - math.log(self._largest / self._unit), 0) ** 2
        spread = np.minimum(np.sqrt(variance + novelty + self._early_variance), _MAX_SPREAD)
        return mean + drift, spread, np.sqrt(novelty)

    def stand_ins(self, bounds: Sequence[Sample]) -> list[Sample]:
        """For each bound above what this fit expects, a vague value with the same effect on it.

        This is one step of expectation propagation for a censored normal.
        """
        from scipy.special import erfcx

        mean, spread, _ = self._moments([bound.facts for bound in bounds])
        cut = np.clip(
            (np.log([bound.value / self._unit for bound in bounds]) - mean) / spread, 0, 30
        )
        hazard = np.sqrt(2 / np.pi) / erfcx(cut / np.sqrt(2))
        extra_variance = spread**2 * (1 / (hazard * (hazard - cut)) - 1)
        lift = spread * (1 / (hazard - cut) - cut)
        return [
            bounds[row]._replace(extra_variance=extra_variance[row], lift=lift[row])
            for row in np.argsort(-cut)[:_MAX_BOUNDS]
            if cut[row] > 0.25
        ]

    def drivers(self) -> list[tuple[str, float]]:
        effects: dict[str, float] = {}
        for column, matters, effect in zip(
            self._coverage.varied, self._law.matters, self._effects.tolist(), strict=True
        ):
            if matters > 0.5:
                effects[column.name[0]] = effects.get(column.name[0], 0.0) + effect**2
        total = sum(effects.values()) + self._noise
        shares = [(setting, effect / total) for setting, effect in effects.items()]
        return sorted(shares, key=lambda share: -share[1])
