"""All that the sweep has learned about its trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tune_headroom.core.ledger import Lease, Ticket
from tune_headroom.core.policy import Policy, PoolPolicy
from tune_headroom.core.readings import KINDS, Kind
from tune_headroom.core.sizing import Sizer
from tune_headroom.core.timing import Timer
from tune_headroom.estimate import Settings
from tune_headroom.estimate.growth import Curve


@dataclass(frozen=True, slots=True)
class Lesson:
    """What one attempt taught, in a form that a later sweep can learn from too."""

    sizes: dict[Kind, tuple[int, bool]] = field(default_factory=dict)
    """The trial's peak, and whether that is exact or a lower bound."""
    curves: dict[Kind, Curve | None] = field(default_factory=dict)
    duration: float | None = None
    length: int | None = None


class Knowledge:
    def __init__(self, policy: Policy) -> None:
        self.sizers = {kind: Sizer(kind, policy) for kind in KINDS}
        self.timer = Timer()
        self.stowaways = False
        """Trials use a card without asking Ray for one."""
        self._tolerated_waste = policy.tolerated_waste
        self._worked_s = self._evicted_s = 0.0

    @property
    def version(self) -> tuple[int, ...]:
        sizes = (sizer.estimator.version for sizer in self.sizers.values())
        return (*sizes, self.timer.version)

    def card_count(self, ticket: Ticket) -> int:
        return ticket.demand.card_count or int(self.stowaways)

    def add(self, trial: str, settings: Settings, hints: Mapping[Kind, int]) -> None:
        for kind, sizer in self.sizers.items():
            sizer.add(trial, settings, hints.get(kind))
        self.timer.add(trial, settings)

    def retire(self, trial: str) -> None:
        for sizer in self.sizers.values():
            sizer.retire(trial)
        self.timer.retire(trial)

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        self.sizers["host"].prepare(tickets)
        self.sizers["host"].survey(tickets)
        self.sizers["gpu"].prepare([ticket for ticket in tickets if self.card_count(ticket)])
        self.timer.prepare(tickets)

    def review(self, lease: Lease) -> None:
        for kind, pool in {pool.kind: pool for pool in lease.pools}.items():
            self.sizers[kind].review(lease, pool.usable())
        self.sizers["host"].review_levels(lease)
        self.timer.review(lease)

    def conclude(self, lease: Lease, *, complete: bool, failed: bool) -> Lesson:
        sizes: dict[Kind, tuple[int, bool]] = {}
        curves: dict[Kind, Curve | None] = {}
        whole_run = complete and not lease.ticket.iteration
        for kind in dict.fromkeys(pool.kind for pool in lease.pools):
            sizer = self.sizers[kind]
            if size := sizer.conclude(lease, complete=complete, failed=failed):
                sizes[kind] = size
            if whole_run or (complete and not sizer.growth.completed):
                trace = lease.traces.get(kind)
                curves[kind] = trace.curve(lease.worked) if trace else None
                sizer.growth.learn(curves[kind])
        duration = None if failed else self.timer.conclude(lease, complete=complete)
        self._worked_s += lease.worked
        self._evicted_s += lease.worked if lease.evicted and not lease.paused else 0.0
        self._weigh_risks()
        length = lease.ticket.iteration + lease.reports if complete else None
        return Lesson(sizes, curves, duration, length)

    def recall(self, trial: str, settings: Settings, lesson: Lesson) -> None:
        """Learns from a trial of an earlier run."""
        self.add(trial, settings, {})
        for kind, (value, exact) in lesson.sizes.items():
            self.sizers[kind].recall(trial, value, exact)
        for kind, curve in lesson.curves.items():
            self.sizers[kind].growth.learn(curve)
        self.timer.recall(trial, lesson.duration, lesson.length)
        self.retire(trial)
        self._weigh_risks()

    def follow(self, kind: Kind, pool_policy: PoolPolicy) -> None:
        self.sizers[kind].follow(pool_policy)
        self._weigh_risks()

    def _weigh_risks(self) -> None:
        wasteful = self._evicted_s > self._tolerated_waste * self._worked_s
        for sizer in self.sizers.values():
            sizer.weigh_risk(self.timer.typical, wasteful=wasteful)
