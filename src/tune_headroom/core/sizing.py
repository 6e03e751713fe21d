"""How much to reserve for a trial, in one kind of pool."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tune_headroom.core.ledger import Lease, Ticket
from tune_headroom.core.policy import Policy, PoolPolicy
from tune_headroom.core.pressure import BRIEF_HOLD_S
from tune_headroom.core.readings import Kind
from tune_headroom.estimate import LearnedEstimator, Settings
from tune_headroom.estimate.growth import GrowthModel, Trace
from tune_headroom.units import MiB

_CONSISTENT = 1.2
"""Growth still to come counts as known when its high and low factors are this close."""
_FEW_TRIALS = 6
_KEPT_SWINGS = 32
_REVISED_AT = 1.15
_SHORTEST_PLATEAU_S = 0.5


@dataclass(frozen=True, slots=True)
class Size:
    expected: int
    upper: int
    worst: int


class Sizer:
    def __init__(self, kind: Kind, policy: Policy) -> None:
        self.kind = kind
        self.estimator = LearnedEstimator()
        self.growth = GrowthModel()
        self.wary = False
        """Trials are long and reach their peak late, or evictions have cost too much."""
        self.mean_waiting = 0
        """The mean size of the trials that wait."""
        self._policy = policy
        self._pool_policy = policy.pools[kind]
        self._sizes: dict[str, Size | None] = {}
        self._version = -1
        self._risk = 0.0
        self._observed: dict[str, tuple[int, bool]] = {}
        self._early_claims: dict[str, int] = {}
        """For running trials that gave a first sign of their size, while no more is known."""
        self._unreported: set[str] = set()
        """Running trials that began with nothing known, and have yet to report."""
        self._brief_shares: dict[str, float] = {}
        self._brief_share = 0.0
        self._seen_rising = False
        """A trial has gone on growing after a report."""
        self._recent_peaks: deque[int] = deque(maxlen=16)
        self.weigh_risk(None)

    def follow(self, pool_policy: PoolPolicy) -> None:
        self._pool_policy = pool_policy
        self._sizes.clear()

    def add(self, trial: str, settings: Settings, hint: int | None = None) -> None:
        self.estimator.add(trial, settings, guess=hint)
        self._sizes.pop(trial, None)
        self._observed.pop(trial, None)

    def retire(self, trial: str) -> None:
        self.estimator.retire(trial)
        self._sizes.pop(trial, None)
        self._observed.pop(trial, None)

    @property
    def typical(self) -> int | None:
        peaks = sorted(self._recent_peaks)
        return peaks[len(peaks) // 2] if peaks else None

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        """Predicts in one batch, which costs far less than one by one."""
        if self._version != self.estimator.version:
            self._sizes.clear()
        missing = [ticket for ticket in tickets if ticket.trial not in self._sizes]
        estimates = self.estimator.predict_many([t.trial for t in missing]) if missing else []
        self._version = self.estimator.version
        risk = self._risk
        for ticket, estimate in zip(missing, estimates, strict=True):
            hint = ticket.hints.get(self.kind)
            if hint is not None and not self.estimator.evidence:
                self._sizes[ticket.trial] = Size(hint, hint, hint)
            elif estimate is None:
                self._sizes[ticket.trial] = None
            else:
                upper = min(estimate.upper(risk), 2.0**62)
                worst = min(estimate.upper(self._pool_policy.worst_risk), 2.0**62)
                expected = min(estimate.median, upper)
                self._sizes[ticket.trial] = Size(int(expected), int(upper), int(worst))

    def weigh_risk(self, seconds: float | None, *, wasteful: bool = False) -> None:
        """The later in a trial an underestimate shows, the more it costs."""
        policy, late = self._pool_policy, self.growth.is_late
        self.wary = wasteful or ((seconds or 0) > BRIEF_HOLD_S and late)
        costly = self.wary if policy.guarded else late or not self.growth.completed
        risk = policy.wary_risk if costly else policy.risk
        if risk != self._risk:
            self._risk = risk
            self._sizes.clear()

    def survey(self, tickets: Sequence[Ticket]) -> None:
        sizes = [size.expected for ticket in tickets if (size := self.size(ticket))]
        self.mean_waiting = sum(sizes) // max(len(sizes), 1)

    def size(self, ticket: Ticket) -> Size | None:
        if self._version != self.estimator.version or ticket.trial not in self._sizes:
            self.prepare([ticket])
        return self._sizes[ticket.trial]

    def claim(self, ticket: Ticket, usable: int) -> int:
        """The reservation for a trial that has yet to run, in a pool with `usable` bytes."""
        if self.kind in ticket.record.alone:
            return max(usable, ticket.record.floors.get(self.kind, 0))
        share = int(usable * self._pool_policy.cold_share)
        size = self.size(ticket)
        if size is None:
            claim = max([*self._early_claims.values(), 0]) or share
        else:
            claim = self._with_margin(size.upper)
            if self._has_seen_only_the_quickest():
                claim = max(claim, min(size.worst, share))
            if self.estimator.evidence < _FEW_TRIALS:
                claim = min(claim, self._while_few(size, usable))
        return max(claim, ticket.record.retry_claims.get(self.kind, 0))

    def _has_seen_only_the_quickest(self) -> bool:
        """The first trials to show their size are the small ones."""
        return 0 < self.estimator.evidence <= min(len(self._unreported), _FEW_TRIALS - 1)

    def _while_few(self, size: Size, usable: int) -> int:
        """The margin that a few trials give can exceed any pool, and would have each run alone."""
        return max(int(usable * self._pool_policy.early_share), 2 * size.expected)

    def worst(self, ticket: Ticket, usable: int) -> int:
        """What a trial may come to need. Beyond its claim, it shares that room with others."""
        if not self._pool_policy.guarded:
            return 0
        size = self.size(ticket)
        if size is None:
            return int(usable * self._pool_policy.early_share)
        return min(size.worst, self._while_few(size, usable), usable)

    def brief(self, growth: int) -> int:
        """How much of its growth a trial is expected to need only now and then."""
        return int(growth * self._brief_share)

    def review_levels(self, lease: Lease) -> None:
        trace, trial = lease.traces.get(self.kind), lease.ticket.trial
        unproven = trace is not None and trace.is_steady and not self.growth.completed
        lease.plateau = lease.claims[self.kind] if unproven else 0
        if trace is None or not trace.is_steady:
            claim = lease.claims.get(self.kind, 0)
            above = claim - self._with_margin(trace.kept if trace else 0)
            lease.brief = max(min(self.brief(claim - lease.base), above), 0)
            return
        lease.brief = trace.brief
        if trace.has_shape:
            self._note_brief_share(trial, trace.brief / trace.growth)

    def _note_brief_share(self, trial: str, share: float) -> None:
        shares = self._brief_shares
        if shares.get(trial) != share:
            shares[trial] = share
            if len(shares) > _KEPT_SWINGS:
                del shares[next(iter(shares))]
            self._brief_share = sorted(shares.values())[len(shares) // 4]

    def review(self, lease: Lease, usable: int) -> None:
        """Learns from a running trial, and brings its reservation up to date."""
        trace = lease.traces.get(self.kind)
        granted = lease.granted.get(self.kind, 0)
        if trace is None:
            lease.claims[self.kind] = granted
            return
        if lease.reports:
            self._unreported.discard(lease.ticket.trial)
        elif not self.estimator.evidence:
            self._unreported.add(lease.ticket.trial)
        final = self._final_peak(lease, trace)
        self._observe(lease.ticket.trial, final or trace.peak, exact=final is not None)
        guarded = self._pool_policy.guarded
        if final is not None:
            worst = trace.projected(self.growth.to_come(lease.reports)[2])
            claim = self._with_margin(final if guarded else worst)
        else:
            claim = self._claim_while_unsure(lease, trace, granted, usable)
            worst = self.worst(lease.ticket, usable)
            if lease.reports and self.growth.completed:
                worst = min(worst, trace.projected(self.growth.to_come(lease.reports)[2] * 1.2))
            if trace.peak > granted and not trace.steady_reports:
                worst = max(worst, trace.scaled(self._policy.overrun_factor))
        # One that peaks now and then has shown its growth already.
        if not self.growth.completed and not trace.brief:
            worst = max(worst, trace.scaled(self._policy.unseen_growth))
        lease.claims[self.kind] = max(claim, lease.ticket.record.floors.get(self.kind, 0))
        lease.doubts[self.kind] = max(min(worst, usable) - lease.claims[self.kind], 0)

    def _final_peak(self, lease: Lease, trace: Trace) -> int | None:
        """The peak that this attempt will reach, if its course so far tells."""
        if not lease.reports:
            return None
        low, typical, high = self.growth.to_come(lease.reports)
        if not self.growth.completed:
            self._seen_rising |= not trace.steady_reports
            # A small trial's growth may be lost in the noise, where a larger one's shows.
            credible = trace.has_shape or not self._seen_rising
            return trace.peak if trace.is_steady and credible else None
        surprising = not trace.steady_reports and trace.peak > 1.05 * trace.reported(high)
        return None if surprising or high > low * _CONSISTENT else trace.projected(typical)

    def _claim_while_unsure(self, lease: Lease, trace: Trace, granted: int, usable: int) -> int:
        policy, size = self._policy, self.size(lease.ticket)
        share = int(usable * self._pool_policy.cold_share)
        if size is not None:
            claim = self.claim(lease.ticket, usable)
            if lease.reports and self.growth.completed:
                at_most = self._with_margin(trace.projected(self.growth.to_come(lease.reports)[2]))
                claim = min(claim, at_most)
            if self._pool_policy.guarded:
                return max(claim, self._with_margin(trace.peak))
            rising = (trace.peak > granted or trace.peak > size.upper) and not trace.steady_reports
            factor = policy.overrun_factor if rising else 1.0
            if lease.reports and not self.growth.completed:
                factor = policy.unseen_growth
            return max(claim, self._with_margin(trace.scaled(factor)))
        doubled = trace.scaled(policy.unseen_growth)
        levelled = trace.has_levelled(_SHORTEST_PLATEAU_S)
        # On a card a plateau may be a bare context, with nothing to stop what follows.
        if not (lease.reports or (levelled and self._pool_policy.guarded)):
            return max(granted, trace.peak if self._pool_policy.guarded else doubled)
        if self._pool_policy.guarded:
            early = max(min(share, int(trace.peak * policy.plateau_factor)), trace.peak)
        else:
            ahead = doubled if levelled else trace.scaled(policy.plateau_factor)
            early = min(max(int(usable * self._pool_policy.first_share), ahead), usable)
        self._early_claims[lease.ticket.trial] = early
        return early

    def conclude(self, lease: Lease, *, complete: bool, failed: bool) -> tuple[int, bool] | None:
        """Learns from an attempt that has ended. Gives the value learned, and if it is exact."""
        self._early_claims.pop(lease.ticket.trial, None)
        self._unreported.discard(lease.ticket.trial)
        trace = lease.traces.get(self.kind)
        if trace is None and complete:
            trace = Trace(peak=max(lease.most_charged.get(self.kind, 0), MiB))
        # One absurd request must not bend the fit for every other config.
        most = max((pool.capacity for pool in lease.pools if pool.kind == self.kind), default=0)
        floor = min(lease.ticket.record.floors.get(self.kind, 0), most)
        if trace is None:
            if floor:
                self.recall(lease.ticket.trial, floor, exact=False)
            return (floor, False) if floor else None
        final = trace.peak if complete else None if failed else self._final_peak(lease, trace)
        if final is None and not failed and lease.reports and not self.growth.completed:
            # Under early stopping these may be all that there is to go by for a long time.
            final = trace.peak if trace.grew_at < lease.worked / 2 else None
        value = max(final or trace.peak, floor)
        self.recall(lease.ticket.trial, value, exact=final is not None)
        return value, final is not None

    def recall(self, trial: str, value: int, exact: bool) -> None:
        self._observe(trial, value, exact=exact, force=True)
        self._recent_peaks.append(value)

    def _observe(self, trial: str, value: int, *, exact: bool, force: bool = False) -> None:
        last_value, last_exact = self._observed.get(trial, (0, False))
        if not exact and not force:
            # An earlier attempt went further, or the bound says nothing that was not expected.
            size = self._sizes.get(trial)
            if value <= last_value or (size is not None and value <= size.expected):
                return
        # Each change costs a fit, so a projection is revised only when it was clearly off.
        if last_exact and not force:
            changed = value > _REVISED_AT * last_value or (
                exact and value < last_value / _REVISED_AT
            )
        else:
            changed = exact or force or value > 1.03 * last_value
        confirmed = exact and last_exact and abs(value - last_value) <= 0.01 * last_value
        if value > 0 and changed and not confirmed:
            self._observed[trial] = (value, exact)
            self.estimator.observe(trial, value, exact=exact)

    def _with_margin(self, count: int) -> int:
        return int(count * (1 + self._pool_policy.margin))
