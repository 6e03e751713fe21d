"""What a sweep has learned of its trials' peaks, in one kind of pool."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tune_headroom.core.policy import Policy, PoolPolicy
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Ticket
from tune_headroom.estimate import LearnedEstimator, Settings
from tune_headroom.estimate.growth import GrowthModel

_REVISED_AT = 1.15
"""Each change costs a fit, so a projection is revised only when it was clearly off."""
_HUGE = 2.0**62


class Fitted(NamedTuple):
    """A trial's peak by its config."""

    median: int
    expected: int
    upper: int


class Sizes:
    def __init__(self, kind: Kind, policy: Policy, pool_policy: PoolPolicy) -> None:
        self.kind = kind
        self.pool_policy = pool_policy
        self.estimator = LearnedEstimator()
        self.growth = GrowthModel()
        self.seen_rising = False
        """A trial has gone on growing after a report."""
        self.largest = 0
        self.usual_share = 1.0
        """Of its peak, the most that a running trial needs between peaks."""
        self.parked_share = 1.0
        """Of its usual need, for the trial that was last measured."""
        self._policy = policy
        self._fitted: dict[str, Fitted | None] = {}
        self._fitted_for: object = None
        self._observed: dict[str, tuple[int, bool]] = {}
        self._recent: deque[int] = deque(maxlen=16)

    def add(self, trial: str, settings: Settings, hint: int | None = None) -> None:
        self.estimator.add(trial, settings, guess=hint)
        self._drop(trial)

    def retire(self, trial: str) -> None:
        self.estimator.retire(trial)
        self._drop(trial)

    def _drop(self, trial: str) -> None:
        self._fitted.pop(trial, None)
        self._observed.pop(trial, None)

    @property
    def typical(self) -> int | None:
        peaks = sorted(self._recent)
        return peaks[len(peaks) // 2] if peaks else None

    def fitted(self, ticket: Ticket) -> Fitted | None:
        """None while there is no result and no hint."""
        if self._fitted_for != self._basis or ticket.trial not in self._fitted:
            self.prepare([ticket])
        return self._fitted[ticket.trial]

    @property
    def _basis(self) -> tuple[int, float]:
        """The fit, and the risk that is taken with it."""
        policy, late = self.pool_policy, not self.growth.completed or self.growth.is_late
        return self.estimator.version, policy.late_risk if late else policy.risk

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        """Predicts in one batch, which costs far less than one by one."""
        if self._fitted_for != self._basis:
            self._fitted, self._fitted_for = {}, self._basis
        missing = [ticket for ticket in tickets if ticket.trial not in self._fitted]
        estimates = self.estimator.predict_many([t.trial for t in missing]) if missing else []
        _, risk = self._basis
        for ticket, estimate in zip(missing, estimates, strict=True):
            hint, fitted = ticket.hints.get(self.kind), None
            if hint is not None and not self.estimator.evidence:
                fitted = Fitted(hint, hint, hint)
            elif estimate is not None:
                risks = (0.5, risk, min(self._policy.upper_risk, risk))
                fitted = Fitted(*(int(min(estimate.upper(each), _HUGE)) for each in risks))
            self._fitted[ticket.trial] = fitted

    def glimpse(self, trial: str, value: int, *, exact: bool) -> None:
        """From a running trial. A value that is not `exact` is a lower bound."""
        last, was_exact = self._observed.get(trial, (0, False))
        if exact:
            news = not was_exact or not last / _REVISED_AT <= value <= last * _REVISED_AT
        else:
            fitted = self._fitted.get(trial)
            beyond = last * (_REVISED_AT if was_exact else 1 + self._policy.noise)
            news = value > max(beyond, fitted.median if fitted else 0)
        if news:
            self._observe(trial, value, exact)

    def learn(self, trial: str, value: int, *, exact: bool) -> None:
        """From an attempt that has ended."""
        last, was_exact = self._observed.get(trial, (0, False))
        if not (exact and was_exact and abs(value - last) <= self._policy.noise / 2 * last):
            self._observe(trial, value, exact)
        self._recent.append(value)
        self._fitted.pop(trial, None)

    def _observe(self, trial: str, value: int, exact: bool) -> None:
        if value > 0:
            self._observed[trial], self.largest = (value, exact), max(self.largest, value)
            self.estimator.observe(trial, value, exact=exact)
