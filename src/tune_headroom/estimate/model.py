"""One fit to a fixed set of observations."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.distribution import Estimate, Floats, error_shape, tail_width
from tune_headroom.estimate.laws import Data, Fit
from tune_headroom.estimate.power_law import PowerLaw
from tune_headroom.estimate.residual import Residual
from tune_headroom.estimate.search import Terms
from tune_headroom.estimate.space import GUESS, Column, Facts, Name, encode
from tune_headroom.estimate.two_products import split

_ROWS_FOR_SPLIT = 7
_NOISE_WORTH_A_SPLIT = 0.028**2
_ROWS_FOR_RESIDUAL = 10
_MAX_BOUNDS = 64
_EARLY_DOUBT = 0.3**2
_BEND = 0.08**2
_NEW_LEVEL = 0.6**2
_MAX_SPREAD = 2.0
_LEAST_GIVE = 0.05
_CLEARLY = 0.95
_UNLIKELY = 0.1
_MAX_NOISE_TO_COMPARE = 0.15**2


class Sample(NamedTuple):
    facts: Facts
    value: float
    doubt: float = 0.0
    """Variance of the log value on top of the noise, for a stand-in for a lower bound."""


def fit(columns: list[Column], exact: Sequence[Sample], bounds: Sequence[Sample]) -> "Model":
    """Fit the exact values, then again with the lower bounds that tell something new."""
    model = Model(columns, exact)
    stand_ins = model.stand_ins(bounds) if bounds else []
    return Model(columns, [*exact, *stand_ins]) if stand_ins else model


class Model:
    """A power law, its residual, and the doubt about whatever the samples do not cover."""

    def __init__(self, columns: list[Column], samples: Sequence[Sample]) -> None:
        x = encode(columns, [sample.facts for sample in samples])
        values, doubt = np.array([(sample.value, sample.doubt) for sample in samples]).T
        exact = doubt == 0
        self._columns, self._count = columns, int(exact.sum())
        self._unit = values.min()
        self._low, self._high, self._centre = x.min(axis=0), x.max(axis=0), x.mean(axis=0)
        self._varied = self._high - self._low > 1e-9
        self._levels = {
            name: Counter(s.facts.get(name) for s in samples)
            for name in dict.fromkeys(c.name for c in columns if c.kind == "level")
        }
        varied = [column for column, used in zip(columns, self._varied, strict=True) if used]
        x = (x - self._centre)[:, self._varied]
        logs = np.log(values / self._unit)
        data, terms = Data(x, logs, doubt), Terms.of(varied)
        self._law = law = PowerLaw(data, terms)
        self._effects = law.slopes * x.std(axis=0)
        self._matters = np.array([column.chance for column in columns])
        self._matters[self._varied] = law.matters
        self._rises = np.zeros(len(columns))
        self._rises[self._varied] = law.rises
        self._prepare_for_the_unseen()

        self._refinements: list[tuple[float, Fit | Residual]] = []
        best = law.fit
        self._plain_noise = float(best.weights @ best.noise)
        if self._count >= _ROWS_FOR_SPLIT and varied and best.noise[0] > _NOISE_WORTH_A_SPLIT:
            two, evidence = split(law, data, terms)
            if self._blend_in(two, evidence - law.evidence):
                best = two
        self._noise = float(best.weights @ best.noise)
        mean, variance = best.predict(x)
        errors = (logs - mean) * np.sqrt(variance) / self._noise
        if self._count >= _ROWS_FOR_RESIDUAL and varied:
            residual = Residual(best, data, self._metric(varied))
            if self._blend_in(residual, residual.log_odds):
                errors, self._noise = residual.errors, residual.noise
        freedom = float(best.weights @ best.freedom)
        typical = np.sqrt(self._noise + _EARLY_DOUBT / self._count**3)
        self._shift, self._shape = error_shape(errors[exact], 3 + freedom, typical)
        self._largest = float(values[exact].max())
        self._give = _LEAST_GIVE + 2 * tail_width(logs[exact]) + 1 / self._count

    def _blend_in(self, refinement: Fit | Residual, log_odds: float) -> bool:
        """Gives it a share of each prediction. True if that is the greater share."""
        # Tempered, since no law is exactly true and the evidence is approximate.
        weight = (1 + math.tanh(log_odds / 4)) / 2
        if weight > 0.03:
            self._refinements.append((weight, refinement))
        return weight > 0.5

    def _metric(self, varied: list[Column]) -> Floats:
        """Weighs the columns that the law uses most, and then all that are plausible."""
        span = (self._high - self._low)[self._varied]
        used = np.sqrt(self._effects / max(self._effects.max(), 1e-9))
        return np.asarray((0.4 * used + 0.6 * np.sqrt([c.chance for c in varied])) / span)

    def _prepare_for_the_unseen(self) -> None:
        """The slope, and its variance, that apply to each column beyond its measured range."""
        terms, size = Terms.of(self._columns), len(self._columns)
        mean = np.bincount(terms.column, terms.chance * terms.mean, size)
        square = np.bincount(terms.column, terms.chance * (terms.mean**2 + terms.variance), size)
        damping = np.array([1.0 if column.kind == "guess" else 0.7 for column in self._columns])
        self._outer_slope = np.where(self._varied, 0, damping * mean)
        unknown = damping**2 * (square - mean**2)
        self._outer_variance = np.where(self._varied, _BEND * self._matters, unknown)
        self._new_level: dict[Name, float] = {}
        for column, matters in zip(self._columns, self._matters, strict=True):
            if column.kind == "level":
                chance = max(matters, column.chance / len(self._levels[column.name]))
                before = self._new_level.get(column.name, 0.0)
                self._new_level[column.name] = max(before, chance * _NEW_LEVEL)

    def predict(self, trials: Sequence[Facts]) -> list[Estimate]:
        mean, spread, novelty = self._moments(trials)
        medians = self._unit * np.exp(np.minimum(mean + self._shift * spread, 100))
        rows = np.array([medians, spread, self._give + novelty]).T.tolist()
        return [
            Estimate(median, deviation, 0.0, self._shape, self._largest, give)
            for median, deviation, give in rows
        ]

    def _moments(self, trials: Sequence[Facts]) -> tuple[Floats, Floats, Floats]:
        """The log value's mean and deviation, and the deviation due to unseen settings alone."""
        full = encode(self._columns, trials)
        x = (full - self._centre)[:, self._varied]
        mean, variance = self._law.fit.predict(x)
        for weight, refinement in self._refinements:
            other_mean, other_variance = refinement.predict(x)
            gap = other_mean - mean
            mean = mean + weight * gap
            variance += weight * (other_variance - variance + (1 - weight) * gap**2)
        beyond = full - np.minimum(np.maximum(full, self._low), self._high)
        novelty = beyond**2 @ self._outer_variance
        for name, penalty in self._new_level.items():
            novelty += [penalty * (facts.get(name) not in self._levels[name]) for facts in trials]
        spread = np.minimum(np.sqrt(variance + novelty + _EARLY_DOUBT / self._count**3), _MAX_SPREAD)
        return mean + beyond @ self._outer_slope, spread, np.sqrt(novelty)

    def stand_ins(self, bounds: Sequence[Sample]) -> list[Sample]:
        """For each bound that this fit does not clear, a vague value with the same effect on it.

        This is one step of expectation propagation for a censored normal.
        """
        from scipy.special import erfcx

        mean, spread, _ = self._moments([bound.facts for bound in bounds])
        logs = np.log([bound.value / self._unit for bound in bounds])
        cut = np.clip((logs - mean) / spread, -5, 30)
        hazard = np.sqrt(2 / np.pi) / erfcx(cut / np.sqrt(2))
        narrowing = hazard * (hazard - cut)
        values = self._unit * np.exp(np.maximum(mean + spread * hazard / narrowing, logs))
        doubt = spread**2 * (1 / narrowing - 1)
        return [
            Sample(bounds[row].facts, values[row], doubt[row])
            for row in np.argsort(-cut)[:_MAX_BOUNDS]
            if cut[row] > -0.5
        ]

    def drivers(self) -> list[tuple[str, float]]:
        effects: dict[str, float] = {}
        for index, effect in zip(np.flatnonzero(self._varied), self._effects, strict=True):
            setting = self._columns[index].name[0]
            if self._matters[index] > 0.5:
                effects[setting] = effects.get(setting, 0.0) + float(effect) ** 2
        total = sum(effects.values()) + self._plain_noise
        shares = [(setting, effect / total) for setting, effect in effects.items()]
        return sorted(shares, key=lambda share: -share[1])

    def at_least_as_large(self, facts: Facts, other: Facts) -> bool:
        """Whether the two differ only by a rise in what clearly matters, or in what does not."""
        rises: dict[Name, float] = {}
        matters: dict[Name, float] = {}
        for index, column in enumerate(self._columns):
            chance = self._matters[index] if self._varied[index] else 1.0
            matters[column.name] = matters.get(column.name, 0.0) + chance
            if column.kind not in ("level", "word", "present"):
                rises[column.name] = rises.get(column.name, 0.0) + self._rises[index]
        if self._plain_noise > _MAX_NOISE_TO_COMPARE or max(rises.values(), default=0) < _CLEARLY:
            return False
        for name in facts.keys() | other.keys():
            ours, theirs = facts.get(name), other.get(name)
            if ours == theirs:
                continue
            if isinstance(ours, float) and isinstance(theirs, float):
                if ours > theirs and rises.get(name, 0.0) >= _CLEARLY:
                    continue
            elif min(self._levels.get(name, Counter())[level] for level in (ours, theirs)) < 2:
                return False
            if matters.get(name, 1.0) > _UNLIKELY and name[0] != GUESS:
                return False
        mean = self._moments([facts, other])[0]
        return bool(mean[0] >= mean[1] - np.sqrt(self._noise))
