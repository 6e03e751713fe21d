"""The Admit rule: EASY backfilling on one node.

The head of the queue holds a reservation. Another trial starts if it fits now and does not delay
the head. An actor is started a little before its trial's turn, and waits at its gate. Such actors
and idle ones are ordinary entries, which give way where they are in the way.

A round changes nothing. It works on a draft of the node, and gives the machine a plan to commit.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tune_headroom.core import spanning
from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.reasons import why_admitted, why_no_new_actor, why_waiting
from tune_headroom.core.schedule import Credit, Fit, Schedule
from tune_headroom.core.state import Attempt, Forecast, Head, IdleActor, Node, State, Ticket
from tune_headroom.units import format_bytes

_CLOSE_LOOKS = 6
"""How many trials that turn out not to fit are examined in one round."""


@dataclass(frozen=True, slots=True)
class Launch:
    ticket: Ticket
    cards: tuple[Pool, ...]
    idle_actor: int | None = None


@dataclass(frozen=True, slots=True)
class Admit:
    ticket: Ticket
    cards: tuple[Pool, ...]
    forecasts: dict[Kind, Forecast]
    alone: frozenset[Kind]
    parts: dict[Pool, float] = field(default_factory=dict)
    at_least: dict[Kind, int] = field(default_factory=dict)
    foreseen: dict[Kind, int] = field(default_factory=dict)


@dataclass(slots=True)
class Plan:
    steps: list[Launch | Admit | Decision] = field(default_factory=list)
    head: Head | None = None
    wait: Decision | None = None
    has_gap: bool = False


class Round:
    def __init__(self, ledger: Ledger, node: Node, largest: Mapping[Kind, int], now: float) -> None:
        self._ledger = ledger
        self._policy = ledger.policy
        self._node = replace(node, attempts=dict(node.attempts), idle=dict(node.idle))
        self._schedule = Schedule(ledger, self._node, largest, now)
        self._now = now
        self._last_lease = ledger.last_lease
        self._launched: set[Ticket] = set()
        self._plan = Plan()

    def run(self, queue: Sequence[Ticket]) -> Plan:
        node = self._node
        self._place_waiting_actors()
        if not any(a.state is State.HELD or "host" in a.alone for a in node.attempts.values()):
            others = (other for other in self._ledger.nodes.values() if other.id != node.id)
            heads = {other.head.ticket for other in others if other.head}
            first = [node.head.ticket] if node.head and not node.head.ticket.attempt else []
            line = (t for t in queue if t not in heads and t not in first)
            if self._serve_in_order(first, line):
                self._backfill(queue)
            else:
                # A trial that is first on another node need not wait there if it fits here.
                self._backfill(ticket for ticket in queue if ticket in heads)
            self._clear_the_way()
            self._plan.has_gap = self._has_gap()
        else:
            self._plan.head = self._plan.head or node.head
        return self._plan

    def _has_gap(self) -> bool:
        running = sorted(self._node.admitted, key=lambda a: (a.expected("gpu"), a.expected("host")))
        if not running or not 0 < len(self._ledger.queue) < self._policy.passed_suggestions:
            return False
        like = running[len(running) // 2].ticket
        fit = self._schedule.find(like) if self._has_slot(like) else None
        return fit is not None and not fit.start

    def _place_waiting_actors(self) -> None:
        """The first keeps its place. The others take any room there is before they book theirs."""
        waiting, schedule = self._node.waiting, self._schedule
        later = []
        for attempt in waiting:
            fit = self._fit_of(attempt, [attempt])
            if fit is not None and self._may_begin(attempt.ticket, fit):
                self._admit(attempt, fit)
            elif self._plan.head is None:
                # Later actors can be withdrawn, so they cannot cost it its turn.
                fit = fit or self._fit_of(attempt, [a for a in waiting if a.lease >= attempt.lease])
                self._keep_room_for(attempt.ticket, fit, attempt.cards)
            else:
                later.append(attempt)
        for attempt in later:
            if fit := self._fit_of(attempt, [attempt]):
                schedule.book(fit, schedule.until_gate(attempt))

    def _fit_of(self, attempt: Attempt, giving_way: Sequence[Attempt]) -> Fit | None:
        holding = self._schedule.holding
        credit = {pool: sum(holding(other, pool) for other in giving_way) for pool in attempt.pools}
        for pool in credit if attempt.reused else ():
            credit[pool] -= self._ledger.kept.beneath(pool.kind, holding(attempt, pool))
        ready_in = self._schedule.until_gate(attempt)
        return self._schedule.find(attempt.ticket, attempt.cards, credit, ready_in)

    def _keep_room_for(self, ticket: Ticket, fit: Fit | None, cards: tuple[Pool, ...] = ()) -> None:
        node, schedule, plan = self._node, self._schedule, self._plan
        if plan.wait is None:
            cards = schedule.cards_in_question(ticket) or cards
            plan.wait = why_waiting(ticket, node, cards, schedule, self._ledger.knowledge)
        if fit is None:
            return
        if plan.head is None:
            head = node.head if node.head and node.head.ticket is ticket else None
            plan.head = head or Head(ticket, self._last_lease)
        schedule.book(fit)

    def _serve_in_order(self, *lines: Iterable[Ticket]) -> bool:
        """Starts trials until one must wait. Tells if there is one that others may pass."""
        node = self._node
        for ticket in (ticket for line in lines for ticket in line):
            if self._start(ticket, in_order=True):
                continue
            if not node.idle and not self._has_slot(ticket):
                return True
            fit = self._schedule.find(ticket, credit=self._held_by(*node.idle.values()))
            if node.idle and (fit is None or fit.start == 0) and not self._soon_reusable(ticket):
                self._retire_one(ticket)
            self._keep_room_for(ticket, fit)
            if fit is not None:
                return fit.start > 0
        return False

    def _backfill(self, tickets: Iterable[Ticket]) -> None:
        node, looks = self._node, _CLOSE_LOOKS
        head = self._plan.head.ticket if self._plan.head else None
        credit = max((node.used_by(w, pool) for w in node.idle for pool in node.pools), default=0)
        for ticket in tickets:
            if ticket is head or ticket in self._launched:
                continue
            if self._schedule.may_fit_soon(ticket, credit):
                looks -= not self._start(ticket, in_order=False)
                if not looks:
                    return

    def _start(self, ticket: Ticket, *, in_order: bool) -> bool:
        node, schedule = self._node, self._schedule
        if wait := spanning.why_not(self._ledger, ticket, node, self._launched):
            self._plan.wait = self._plan.wait or wait
            return False
        reusable = self._reusable_for(ticket)
        for actor in reusable:
            fit = schedule.find(ticket, actor.cards, self._credit_in(actor))
            if fit is not None and self._may_begin(ticket, fit, actor):
                self._admit(self._launch(ticket, fit, actor), fit)
                return True
        if not self._has_slot(ticket) or (reusable and not node.cards):
            return False
        if (fit := schedule.find(ticket, ready_in=schedule.startup)) is None:
            return False
        if self._ledger.reuse and (wait := why_no_new_actor(ticket, fit, schedule)):
            self._plan.wait = self._plan.wait or wait
            return False
        begins = self._may_begin(ticket, fit)
        if not (begins or self._may_wait_at_gate(fit, in_order=in_order)):
            return False
        attempt, base = self._launch(ticket, fit, None), self._ledger.knowledge.durations.base
        schedule.timelines[node.host].hold(base)
        fit = replace(fit, credit={node.host: base})
        if begins:
            self._admit(attempt, fit)
        else:
            schedule.book(fit, schedule.startup)
        return True

    def _has_slot(self, ticket: Ticket) -> bool:
        node = self._node
        starting = sum(attempt.starting for attempt in node.attempts.values())
        if node.cores and starting >= self._policy.starts_per_core * node.cores:
            return False
        return node.has_slot(ticket.demand) and spanning.has_slot(self._ledger, ticket.demand)

    def _may_wait_at_gate(self, fit: Fit, *, in_order: bool) -> bool:
        node, schedule, durations = self._node, self._schedule, self._ledger.knowledge.durations
        # An actor that will be reused is soon free, and cheaper to wait for than a new one.
        if not node.admitted or self._ledger.reuse:
            return False
        # It has no work to lose, so it may wait in the margin.
        free = schedule.timelines[node.host].free[: max(fit.start, 1)].min()
        if free + node.host.reserve * self._policy.hold_level < durations.base:
            return False
        if durations.typical is not None:
            return 0 < fit.start <= schedule.horizon
        # No end can be foreseen yet. It is likely to be near while trials are young.
        young = max(attempt.course.worked for attempt in node.admitted) < self._policy.patience_s
        return in_order and young and len(node.waiting) < self._policy.early_actors

    def _may_begin(self, ticket: Ticket, fit: Fit, actor: IdleActor | None = None) -> bool:
        """Whether it fits now, and neither it nor another is to have a pool to itself."""
        if fit.start:
            return False
        node = self._node
        for pool in fit.forecasts:
            others = [
                a for a in node.attempts.values() if a.ticket is not ticket and pool in a.pools
            ]
            if any(other.state is State.HELD or pool.kind in other.alone for other in others):
                return False
            if node.is_saturated(pool):
                return False
            if pool.kind in fit.alone and (
                any(other.admitted or pool is node.host for other in others)
                or any(node.used_by(a.worker, pool) for a in node.idle.values() if a is not actor)
            ):
                return False
            # Only one trial may run in the gap that an outsider has left for now.
            in_the_gap = self._schedule.timelines[pool].usable > pool.usable()
            if in_the_gap and any(other.admitted for other in others):
                return False
        return True

    def _launch(self, ticket: Ticket, fit: Fit, actor: IdleActor | None) -> Attempt:
        node = self._node
        self._last_lease = lease = self._last_lease + 1
        worker = node.idle.pop(actor.worker).worker if actor else lease
        node.attempts[lease] = attempt = Attempt(lease, ticket, node, worker, fit.cards, self._now)
        self._launched.add(ticket)
        reason = "an idle actor can be reused" if actor else "its turn is near"
        held = self._schedule.holding(attempt, node.host)
        self._plan.steps += [
            Launch(ticket, fit.cards, actor.worker if actor else None),
            Decision("start", ticket.trial, reason, held, node.host.id),
        ]
        return attempt

    def _admit(self, attempt: Attempt, fit: Fit) -> None:
        forecasts, ticket = fit.by_kind, attempt.ticket
        at_least: dict[Kind, int] = {}
        for pool, need in fit.forecasts.items():
            held = self._node.used_by(attempt.worker, pool) * attempt.reused
            if beneath := self._ledger.kept.beneath(pool.kind, held):
                at_least[pool.kind] = max(at_least.get(pool.kind, 0), need.expected + beneath)
        if self._schedule.for_inputs(ticket):
            at_least.setdefault("host", forecasts["host"].expected)
        sizes = self._ledger.knowledge.sizes
        fits = {kind: sizes[kind].fitted(ticket) for kind in forecasts if attempt.reused}
        foreseen = {kind: fitted.median for kind, fitted in fits.items() if fitted}
        self._plan.steps.append(
            Admit(ticket, fit.cards, forecasts, fit.alone, fit.parts, at_least, foreseen)
        )
        self._plan.steps += why_admitted(attempt.ticket, fit, self._schedule)
        self._node.attempts[attempt.lease] = replace(
            attempt, state=State.ADMITTED, cards=fit.cards, forecasts=forecasts, alone=fit.alone
        )
        self._schedule.book(fit, self._schedule.until_gate(attempt))

    def _held_by(self, *actors: IdleActor) -> Credit:
        node = self._node
        return {pool: sum(node.used_by(a.worker, pool) for a in actors) for pool in node.pools}

    def _credit_in(self, actor: IdleActor) -> Credit:
        beneath = self._ledger.kept.beneath
        return {
            pool: held - beneath(pool.kind, held) for pool, held in self._held_by(actor).items()
        }

    def _reusable_for(self, ticket: Ticket) -> list[IdleActor]:
        """Largest first. None after a failure: what one has kept must not fail the retry."""
        idle = () if ticket.record.is_retry else self._node.idle.values()
        return sorted((a for a in idle if a.demand == ticket.demand), key=self._size, reverse=True)

    def _size(self, actor: IdleActor) -> int:
        return self._node.used_by(actor.worker, self._node.host)

    def _soon_reusable(self, ticket: Ticket) -> bool:
        """Whether waiting with every idle actor kept is quicker than replacing one of them."""
        reusable, node = self._reusable_for(ticket), self._node
        for actor in reusable:
            settled = node.read_at - actor.since >= self._policy.settling_s
            if not settled and self._credit_in(actor) != self._held_by(actor):
                return True
        for actor in reusable[:1] if node.admitted else ():
            fit = self._schedule.find(ticket, actor.cards, self._credit_in(actor))
            return fit is not None and 0 < fit.start <= self._schedule.startup
        return False

    def _retire_one(self, ticket: Ticket) -> None:
        idle = self._node.idle
        actor = min(idle.values(), key=lambda a: (a.demand == ticket.demand, -self._size(a)))
        credit = self._credit_in(actor)
        for pool, held in self._held_by(actor).items():
            settled = self._node.read_at - actor.since >= self._policy.settling_s
            if settled and held - credit[pool] > pool.reserve:
                kept = f"{format_bytes(held)} of {pool.reading.label}"
                reason = f"it still held {kept}, which left no room for the next trial"
                self._plan.steps.append(Decision("leak", actor.trial, reason, held, pool.id))
        self._plan.steps.append(retirement(self._node, actor, f"is in the way of {ticket.trial}"))
        del idle[actor.worker]

    def _clear_the_way(self) -> None:
        node, schedule = self._node, self._schedule
        # Back in the queue its trial can go to any node, or have an autoscaler add one.
        since = self._now - self._policy.patience_s
        leaving = [a for a in node.waiting if a.course.base and a.course.arrived_at < since]
        # With nothing running, actors must not keep each other out.
        if node.waiting and not (leaving or node.admitted or schedule.releasing):
            first, *others = node.waiting
            if node.idle:
                return self._retire_one(first.ticket)
            stuck = any(schedule.need_within(first.ticket, pool) is None for pool in first.pools)
            leaving = [first] if stuck else others
        reason = "it cannot run yet, and its actor holds memory"
        for attempt in leaving:
            held = schedule.holding(attempt, node.host)
            self._plan.steps.append(
                Decision("withdraw", attempt.ticket.trial, reason, held, node.host.id)
            )


def retirement(node: Node, actor: IdleActor, why: str) -> Decision:
    held = node.used_by(actor.worker, node.host)
    return Decision(
        "retire", actor.trial, f"its idle actor {why}", held, node.host.id, actor.worker
    )


def without_forecasts(ledger: Ledger, node: Node, queue: Sequence[Ticket]) -> Plan:
    """One trial to the node, or when only observing, all that Ray allows."""
    plan = Plan()
    nothing: dict[Kind, Forecast] = {"host": Forecast(0, 0)}
    alone = frozenset(ledger.knowledge.sizes if ledger.enforce else ())
    draft = replace(node, attempts=dict(node.attempts), idle=dict(node.idle))
    for attempt in node.waiting[: not node.admitted]:
        plan.steps.append(Admit(attempt.ticket, attempt.cards, dict(nothing), alone))
    left_waiting = False
    for lease, ticket in enumerate(queue, ledger.last_lease + 1):
        if ledger.enforce and (draft.attempts or node.host.crowded):
            return plan
        actor = next((a for a in draft.idle.values() if a.demand == ticket.demand), None)
        if actor is None and not draft.has_slot(ticket.demand):
            left_waiting = True
            continue
        worker, cards = (draft.idle.pop(actor.worker).worker, actor.cards) if actor else (None, ())
        draft.attempts[lease] = Attempt(lease, ticket, draft, worker or lease, cards, 0.0)
        plan.steps += [
            Launch(ticket, cards, worker),
            Admit(ticket, cards, dict(nothing), alone),
            Decision("start", ticket.trial, "sizes are not consulted", 0),
        ]
    if left_waiting:
        plan.steps += [retirement(node, a, "suits no waiting trial") for a in draft.idle.values()]
    return plan
