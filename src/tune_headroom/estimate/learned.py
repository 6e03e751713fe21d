"""Keeps a sweep's observations of one quantity, and decides when to fit them again."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from threadpoolctl import ThreadpoolController

from tune_headroom.estimate.distribution import Estimate
from tune_headroom.estimate.features import Settings
from tune_headroom.estimate.model import Model, Sample, fit
from tune_headroom.estimate.space import Facts, Space, facts_of

_EXACT_WINDOW = 200
_BOUND_WINDOW = 100
_GUESS_SPREAD = 0.25
_RERUN_SPREAD = 0.03
_NEWSWORTHY_RISE = 1.1
_NEWS_IN_A_NEW_SETTING = 8
_MAX_NEWS_PER_FIT = 128


@dataclass(slots=True)
class _Trial:
    serial: int
    settings: Settings
    guess: float | None
    value: float | None = None
    exact: bool = False
    announced: float = 0.0
    """The last lower bound that counted as news."""
    cached: Estimate | None = None
    cached_version: int = -1

    def facts(self) -> Facts:
        return facts_of(self.settings, self.guess)


class LearnedEstimator:
    """Predicts one positive quantity, in any unit, from a trial's settings.

    `version` changes when predictions may have changed. A trial's prediction also follows its own
    observation at once, without a new version.
    """

    def __init__(self) -> None:
        self.version = 0
        self.evidence = 0
        self._space = Space()
        self._trials: dict[str, _Trial] = {}
        self._serials = 0
        self._exact: dict[int, _Trial] = {}
        self._bounds: dict[int, _Trial] = {}
        self._model: Model | None = None
        self._fit_is_due = False
        self._news = 0

    def add(self, key: str, settings: Settings, *, guess: float | None = None) -> None:
        """Declare a trial; `settings` is kept, not copied.

        If its settings have changed, what it measured so far stays as evidence on the old ones.
        """
        if guess is not None:
            _check("guess", guess)
        known = self._trials.get(key)
        if known and (known.settings, known.guess) == (settings, guess):
            return
        self._serials += 1
        trial = self._trials[key] = _Trial(self._serials, settings, guess)
        if self._space.include(trial.facts()) and self._exact:
            self._note_news(_NEWS_IN_A_NEW_SETTING)
        if known:
            self.version += 1

    def observe(self, key: str, value: float, *, exact: bool) -> None:
        """Replace the trial's observation. One that is not `exact` is a lower bound."""
        _check("value", value)
        trial = self._trial(key)
        if (trial.value, trial.exact) == (value, exact):
            return
        was_exact = trial.exact
        trial.value, trial.exact = value, exact
        self.evidence += exact - was_exact
        self._exact.pop(trial.serial, None)
        self._bounds.pop(trial.serial, None)
        window = self._exact if exact else self._bounds
        window[trial.serial] = trial
        if len(window) > (_EXACT_WINDOW if exact else _BOUND_WINDOW):
            del window[next(iter(window))]
        if exact or was_exact or self._bound_is_news(trial, value):
            self._note_news()

    def retire(self, key: str) -> None:
        """Forget the key. What it measured stays as evidence."""
        self._trials.pop(key, None)

    def predict(self, key: str) -> Estimate | None:
        """None until there is an exact observation of any trial, or a guess for this one."""
        return self.predict_many([key])[0]

    def predict_many(self, keys: Iterable[str]) -> list[Estimate | None]:
        trials = [self._trial(key) for key in keys]
        model = self._current_model()
        stale = [trial for trial in trials if trial.cached_version != self.version]
        if stale:
            estimates = (
                model.predict([trial.facts() for trial in stale])
                if model
                else [self._without_model(trial) for trial in stale]
            )
            for trial, estimate in zip(stale, estimates, strict=True):
                trial.cached, trial.cached_version = estimate, self.version
        return [_with_own_observation(trial) for trial in trials]

    def drivers(self) -> list[tuple[str, float]]:
        """The settings that explain the value, each with its share of the variance, most first."""
        model = self._current_model()
        return model.drivers() if model else []

    def _trial(self, key: str) -> _Trial:
        if key not in self._trials:
            raise KeyError(f"Trial {key!r} was never added, or has been retired.")
        return self._trials[key]

    def _bound_is_news(self, trial: _Trial, value: float) -> bool:
        if not self._exact or value <= trial.announced * _NEWSWORTHY_RISE:
            return False
        if trial.cached is None and self._model:
            trial.cached = self._model.predict([trial.facts()])[0]
        if trial.cached and value <= trial.cached.upper(0.3):
            return False
        trial.announced = value
        return True

    def _note_news(self, amount: int = 1) -> None:
        self._news += amount
        due = 1 if self.evidence < 32 else min(self.evidence // 10, _MAX_NEWS_PER_FIT)
        if self._news >= due or self._model is None:
            self._fit_is_due = True
            self.version += 1

    def _current_model(self) -> Model | None:
        if self._fit_is_due:
            self._fit_is_due, self._news = False, 0
            self._model = self._fit()
        return self._model

    def _fit(self) -> Model | None:
        least = min((trial.value for trial in self._exact.values() if trial.value), default=None)
        if least is None:
            return None
        # Zero has no logarithm, so it stands in as a value below all the others.
        exact = [Sample(trial.facts(), trial.value or least / 2) for trial in self._exact.values()]
        bounds = [Sample(t.facts(), t.value) for t in self._bounds.values() if t.value]
        columns = self._space.columns([sample.facts for sample in exact + bounds])
        with _thread_pools().limit(limits=1, user_api="blas"):
            return fit(columns, exact, bounds)

    def _without_model(self, trial: _Trial) -> Estimate | None:
        if self._exact:  # All of them zero.
            return Estimate(0.0, 0.0)
        return None if trial.guess is None else Estimate(trial.guess, _GUESS_SPREAD)


def _with_own_observation(trial: _Trial) -> Estimate | None:
    if trial.value is None or trial.cached is None:
        return trial.cached
    if trial.exact:
        return Estimate(trial.value, min(trial.cached.spread, _RERUN_SPREAD), floor=trial.value)
    return trial.cached.at_least(trial.value)


def _check(name: str, number: float) -> None:
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {number}.")


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """On matrices this small, BLAS threads only fight the trials for cores."""
    return ThreadpoolController()
