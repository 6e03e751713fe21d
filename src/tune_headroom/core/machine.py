"""The one writer of the ledger: events go in, and instructions come out."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tune_headroom.core import backfill, events, forecast, recovery, tracking
from tune_headroom.core.backfill import Admit, Launch, Plan, Round, retirement
from tune_headroom.core.decisions import Decision
from tune_headroom.core.declines import Declines
from tune_headroom.core.events import Conclusion, Event, Fault, Outcome
from tune_headroom.core.evidence import Shortage
from tune_headroom.core.knowledge import Lesson
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, IdleActor, Node, State, Ticket
from tune_headroom.units import MiB, format_bytes

Instruction = Decision | Conclusion | Fault

_FRESH_S = 1.5
"""Nothing is admitted on a reading older than this."""
_PASSING_HOLD_S = 0.5
"""Most holds are over sooner, and cost less than a new actor would."""
_LOST_NODE_AWAITED_S = 300.0
_CARD_AVOIDED_S = 2.0
_RISING_FLOOR = 16 * MiB
_QUIET_SHARE = 1 / 32
"""Of the time for which nothing has started or ended on a node, until its next round."""
_SHORT_QUEUE = 16
"""Nodes take up a trial that joins a longer queue with their next reading."""


class Machine:
    def __init__(
        self, policy: Policy | None = None, *, reuse: bool = False, enforce: bool = True
    ) -> None:
        self.ledger = Ledger(policy or Policy(), reuse=reuse, enforce=enforce)
        self._declines = Declines(self.ledger.policy)
        self._positions = itertools.count()
        self._due: dict[str, None] = {}
        """The nodes on which something has changed since their last round."""
        self._hurt: set[str] = set()
        """The trials that our remedies seem to have harmed."""
        self._cards_guarded: bool | None = None
        """Whether trials ask before they grow on a card. One that does not settles it."""
        self._declined_on: object = None
        self._told: dict[str, object] = {}
        self._out: list[Instruction] = []

    def handle(self, event: Event, now: float) -> list[Instruction]:
        _HANDLERS[type(event)](self, event, now)
        instructions, self._out = self._out, []
        return instructions

    @contextmanager
    def _forecasting(self) -> Iterator[None]:
        """A fault in an estimate must not end a sweep, which goes on without any."""
        try:
            yield
        except Exception as error:
            if not self.ledger.cautious:
                self.ledger.cautious = True
                self._out.append(Fault(error))

    def _stir(self, node: Node, now: float) -> None:
        self._due[node.id], node.stirred_at, node.quiet_until = None, now, now

    # Trials

    def _queued(self, event: events.Queued, now: float) -> None:
        ledger, trial = self.ledger, event.trial
        known = ledger.tickets.get(trial)
        ticket = known or Ticket(trial, event.demand, next(self._positions), now)
        ticket.queued_at, ticket.iteration = now, event.iteration
        ticket.record = event.record or ticket.record
        config = ascii((event.settings, event.identity)).encode()
        ticket.identity = hashlib.blake2s(config).hexdigest()[:24]
        if known is None or ticket.settings != event.settings:
            ticket.record = ticket.record.without_sizes() if known else ticket.record
            ticket.settings, ticket.hints = event.settings, dict(event.hints)
            with self._forecasting():
                ledger.knowledge.add(trial, event.settings, event.hints)
        if ticket.record.protected:
            self._note_harm(trial, harmed=True)
        ledger.tickets[trial] = ticket
        ledger.queue.add(ticket)
        self._demand_changed(events.DemandChanged(trial, event.demand), now)

    def _demand_changed(self, event: events.DemandChanged, now: float) -> None:
        ledger, ticket = self.ledger, self.ledger.tickets[event.trial]
        ticket.demand = event.demand
        if ticket.demand.elsewhere:
            ledger.spanning[event.trial] = ticket
        else:
            ledger.spanning.pop(event.trial, None)
        if len(ledger.queue) <= _SHORT_QUEUE:
            for node in ledger.nodes.values():
                self._stir(node, now)

    def _reported(self, event: events.Reported, now: float) -> None:
        if (attempt := self.ledger.attempt(event.trial)) is None:
            return
        tracking.note_running(attempt, event.worked, now)
        tracking.measure(attempt, event.peaks)
        if event.is_report:
            course, self.ledger.inputs = attempt.course, 0
            course.reports, course.worked_at_report = course.reports + 1, event.worked
            for trace in course.traces.values():
                trace.report(course.reports)

    def _took_up(self, event: events.TookUp, now: float) -> None:
        self.ledger.tickets[event.trial].iteration = event.iteration

    def _failed(self, event: events.Failed, now: float) -> None:
        ledger = self.ledger
        if (attempt := ledger.attempt(event.trial)) is None or not ledger.enforce:
            return
        ticket, verdict = attempt.ticket, recovery.judge(ledger, attempt, event, now)
        ticket.record, decision = verdict.record, verdict.decision
        # An error that outlasts an undisturbed run was not our doing after all.
        self._note_harm(ticket.trial, harmed=ticket.record.protected)
        if decision is None:
            return
        if event.fate != "raised" and attempt.course.began:
            ledger.remedied_at = now
        if recovery.slipped_past_guard(attempt, event, decision, ledger.policy):
            self._cards_guarded = False
            self._choose_pool_policies()
        self._end(attempt, verdict.outcome, now)
        self._out.append(decision)
        if verdict.shortage is not None:
            self._note_shortage(attempt, verdict.shortage, now)
        for pool in attempt.pools:
            if decision.action == "too_large" and decision.pool == pool.id:
                with self._forecasting():
                    ceiling = ledger.ceilings()[pool.kind]
                    self._declines.too_large(ticket, pool.kind, decision.bytes, ceiling)

    def _note_shortage(self, attempt: Attempt, shortage: Shortage, now: float) -> None:
        ledger, ticket, pool = self.ledger, attempt.ticket, shortage.pool
        if pool in attempt.given:
            ticket.card_floors[attempt.given.index(pool)] = shortage.bound
        elif pool is not None and pool in attempt.course.picked and not attempt.course.has_picked:
            ledger.habits.note_pick(attempt, [pool])
            ledger.knowledge.uses_cards_unasked |= not ticket.demand.gpus
        if pool is not None and shortage.inherited:
            ledger.kept.note_failure(ticket.trial, pool.kind, shortage.bound, shortage.inherited)
            reason = (
                f"it ran out of memory on top of {format_bytes(shortage.inherited)} of "
                f"{pool.reading.label} that earlier trials had left there, so no actor is reused"
            )
            self._out.append(Decision("leak", ticket.trial, reason, shortage.inherited, pool.id))
            for node in ledger.nodes.values():
                self._retire_all(node, "may keep what its trial held", now)

    def _note_harm(self, trial: str, *, harmed: bool) -> None:
        """A trainable that cannot be held is admitted as on a card without a guard."""
        (self._hurt.add if harmed else self._hurt.discard)(trial)
        self._choose_pool_policies()

    def _choose_pool_policies(self) -> None:
        policy, sizes = self.ledger.policy, self.ledger.knowledge.sizes
        sizes["host"].pool_policy = policy.card if self._hurt else policy.host
        guarded = self._cards_guarded and not self._hurt
        sizes["gpu"].pool_policy = policy.guarded_card if guarded else policy.card

    def _ended(self, event: events.Ended, now: float) -> None:
        if (ticket := self.ledger.tickets.get(event.trial)) is not None:
            self._dequeue(ticket)
            if ticket.attempt is not None:
                self._end(ticket.attempt, event.outcome, now)

    def _end(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        ledger, node, ticket = self.ledger, attempt.node, attempt.ticket
        lesson, disturbed = Lesson(), attempt.state in (State.HELD, State.PAUSED, State.EVICTED)
        if attempt.admitted and not ledger.cautious:
            with self._forecasting():
                lesson = self._learn_from(attempt, outcome)
        attempt.move(State.ENDED, now)
        attempt.reason = attempt.reason or ("it was held" if disturbed else "")
        del node.attempts[attempt.lease]
        node.ended[attempt.worker] = (ticket.trial, now)
        ticket.attempt = None
        if not attempt.course.began:
            ticket.waited += now - ticket.queued_at
        ledger.active_at = ledger.ended_at = now
        self._stir(node, now)
        self._out.append(Conclusion(attempt, outcome, lesson))

    def _learn_from(self, attempt: Attempt, outcome: Outcome) -> Lesson:
        knowledge, course = self.ledger.knowledge, attempt.course
        complete, failed = outcome == "complete", outcome in ("memory", "disturbed", "error")
        lesson = forecast.lesson_of(attempt, knowledge, complete=complete, failed=failed)
        knowledge.learn(attempt.ticket.trial, lesson)
        if not failed and (complete or course.reports):
            self.ledger.habits.learn(attempt)
            self.ledger.kept.learn(attempt)
            knowledge.uses_cards_unasked |= course.has_picked and not attempt.ticket.demand.gpus
        if attempt.ticket.demand.elsewhere and course.reports:
            knowledge.elsewhere = max(knowledge.elsewhere or 0, course.elsewhere)
        sizes = {kind: size for kind, (size, exact) in lesson.sizes.items() if exact}
        if (complete or sizes) and not (failed or attempt.sent_back):
            self._declines.finished(attempt.ticket, sizes)
        return lesson

    def _dequeue(self, ticket: Ticket) -> None:
        self.ledger.queue.remove(ticket)
        for node in self.ledger.nodes.values():
            if node.head and node.head.ticket is ticket:
                node.head = None

    def _forgotten(self, event: events.Forgotten, now: float) -> None:
        if (ticket := self.ledger.tickets.pop(event.trial, None)) is not None:
            self._dequeue(ticket)
            self.ledger.spanning.pop(event.trial, None)
            with self._forecasting():
                self.ledger.knowledge.retire(event.trial)
                self._declines.forget(event.trial)

    def _recalled(self, event: events.Recalled, now: float) -> None:
        knowledge = self.ledger.knowledge
        with self._forecasting():
            knowledge.add(event.trial, event.settings, {})
            knowledge.learn(event.trial, event.lesson)
            knowledge.retire(event.trial)

    # Actors

    def _unplaced(self, event: events.Unplaced, now: float) -> None:
        if (attempt := self.ledger.attempt(event.trial)) is None:
            return
        if event.what == "node":
            demand, others = attempt.ticket.demand, self.ledger.nodes.values()
            has_choice = any(n is not attempt.node and n.could_run(demand) for n in others)
            if demand.elsewhere or not (has_choice and self.ledger.enforce):
                return
            attempt.node.busy_until = now + self.ledger.policy.patience_s
        for card in attempt.cards if event.what == "cards" else ():
            card.unavailable_until = now + _CARD_AVOIDED_S
        reason = f"Ray has given its {event.what} to another job"
        self._out.append(Decision("withdraw", event.trial, reason, 0))

    def _actor_freed(self, event: events.ActorFreed, now: float) -> None:
        attempt = event.attempt
        node, ticket = attempt.node, attempt.ticket
        floors = node.floors.get(attempt.worker, [])
        rises = [after - before for before, after in itertools.pairwise(floors)]
        if len(floors) == tracking.KEPT_FLOORS and min(rises) > _RISING_FLOOR:
            reason = f"its actor keeps more after each trial, now {format_bytes(floors[-1])}"
            self._out.append(Decision("leak", ticket.trial, reason, floors[-1]))
        elif not (attempt.reason or self.ledger.kept.is_harmful) and node.id in self.ledger.nodes:
            actor = IdleActor(attempt.worker, ticket.trial, ticket.demand, attempt.given, now)
            node.idle[attempt.worker] = actor

    def _actors_unwanted(self, event: events.ActorsUnwanted, now: float) -> None:
        for node in self.ledger.nodes.values():
            self._retire_all(node, "has no trial left to run", now)

    def _retire_all(self, node: Node, why: str, now: float) -> None:
        for actor in list(node.idle.values()):
            self._decide(node, retirement(node, actor, why), now)

    # Nodes

    def _node_read(self, event: events.NodeRead, now: float) -> None:
        ledger, reading = self.ledger, event.reading
        if event.node not in ledger.nodes:
            host = Pool(reading.pools[0], now)
            ledger.nodes[event.node] = Node(event.node, event.resources, host, stirred_at=now)
        node = ledger.nodes[event.node]
        node.read_at = event.taken_at
        remedies = tracking.absorb(ledger, node, reading, now)
        self._out += remedies
        if remedies or any(
            a.state is State.HELD or a.waits_on_card for a in node.attempts.values()
        ):
            ledger.remedied_at = now
        if node.cards and self._cards_guarded is not False:
            workers = reading.workers.values()
            if any(worker.card or worker.unguarded for worker in workers):
                self._cards_guarded = not any(worker.unguarded for worker in workers)
                self._choose_pool_policies()
        for turn in (remedy for remedy in remedies if remedy.action == "turn"):
            self._note_harm(f"blocked/{turn.trial}", harmed=True)
        if not ledger.cautious:
            with self._forecasting():
                tracking.review(ledger, node)
        self._due[node.id] = None

    def _node_lost(self, event: events.NodeLost, now: float) -> None:
        if node := self.ledger.nodes.pop(event.node, None):
            self.ledger.lost.append((now, node))

    def _node_resting(self, event: events.NodeResting, now: float) -> None:
        self.ledger.nodes[event.node].wait = None

    def _host_may_come(self, event: events.HostMayCome, now: float) -> None:
        self.ledger.host_to_come = event.capacity

    def _inputs_weighed(self, event: events.InputsWeighed, now: float) -> None:
        self.ledger.inputs = event.size

    # Planning

    def _tick(self, event: events.Tick, now: float) -> None:
        ledger = self.ledger
        if ledger.active_at is None or any(attempt.admitted for attempt in ledger.attempts()):
            ledger.active_at = now
        while ledger.lost and now - ledger.lost[0][0] > _LOST_NODE_AWAITED_S:
            ledger.lost.popleft()
        due, self._due = [ledger.nodes[n] for n in self._due if n in ledger.nodes], {}
        if not due:
            return
        self._decline()
        largest = ledger.largest()
        for node in due:
            # The guard counts on idle actors' memory, and holds a trial until it is back.
            for held in (
                a for a in node.attempts.values() if a.state is State.HELD or a.waits_on_card
            ):
                if now - held.since > _PASSING_HOLD_S:
                    self._retire_all(node, f"is in the way of {held.ticket.trial}", now)
            if now - node.read_at <= _FRESH_S and now >= node.quiet_until:
                self._commit(node, self._plan(node, largest, now), now)

    def _decline(self) -> None:
        ledger = self.ledger
        basis = (ledger.last_lease, ledger.queue.arrivals, ledger.ended_at, len(ledger.queue))
        if self._declines.witnesses and basis != self._declined_on and not ledger.cautious:
            self._declined_on = basis
            with self._forecasting():
                front = ledger.queue.front(ledger.policy.read_ahead)
                for decision in self._declines.among(front, ledger.ceilings()):
                    self._dequeue(ledger.tickets[decision.trial])
                    self._out.append(decision)

    def _plan(self, node: Node, largest: dict[Kind, int], now: float) -> Plan:
        """It changes nothing, so a round that fails leaves no trace."""
        ledger = self.ledger
        could_run = functools.cache(node.could_run)
        suited = (t for t in ledger.queue if could_run(t.demand)) if node.busy_until <= now else ()
        queue = list(itertools.islice(suited, ledger.policy.read_ahead))
        if ledger.enforce and not (ledger.cautious or node.blind):
            demands = {ticket.demand for ticket in queue}
            if not (node.waiting or any(node.idle or node.has_slot(demand) for demand in demands)):
                return Plan(head=node.head)
            with self._forecasting():
                ledger.knowledge.prepare(queue)
                return Round(ledger, node, largest, now).run(queue)
        return backfill.without_forecasts(ledger, node, queue)

    def _commit(self, node: Node, plan: Plan, now: float) -> None:
        ledger = self.ledger
        for step in plan.steps:
            if isinstance(step, Launch):
                ledger.last_lease = lease = ledger.last_lease + 1
                worker = lease if step.idle_actor is None else node.idle.pop(step.idle_actor).worker
                attempt = Attempt(lease, step.ticket, node, worker, step.cards, now, since=now)
                node.attempts[lease] = step.ticket.attempt = attempt
                self._dequeue(step.ticket)
            elif isinstance(step, Admit):
                admitted = step.ticket.attempt
                assert admitted is not None
                admitted.move(State.ADMITTED, now)
                admitted.cards, admitted.forecasts = step.cards, step.forecasts
                admitted.alone, admitted.room = step.alone, node.host.room
                admitted.parts, admitted.at_least = step.parts, step.at_least
                admitted.foreseen = step.foreseen
                admitted.keep_least()
            else:
                self._decide(node, step, now)
        node.head, node.wait, node.has_gap = plan.head, plan.wait, plan.has_gap
        if plan.steps or node.waiting:
            node.stirred_at = now
        else:
            node.quiet_until = now + min(
                (now - node.stirred_at) * _QUIET_SHARE, ledger.policy.patience_s
            )
        if plan.wait is not None:
            self._note_wait(node, plan.wait)

    def _decide(self, node: Node, decision: Decision, now: float) -> None:
        if decision.action == "retire" and decision.worker is not None:
            node.ended[decision.worker] = (node.idle.pop(decision.worker).trial, now)
        self._out.append(decision)

    def _note_wait(self, node: Node, wait: Decision) -> None:
        """A wait is told again if what ended trials left behind comes to be part of it."""
        gist = (wait.trial, wait.pool, any(node.leftovers(pool) for pool in node.pools))
        if self._told.get(node.id) != gist:
            self._told[node.id] = gist
            self._out.append(wait)


_HANDLERS: dict[type, Callable[[Machine, Any, float], None]] = {
    events.Queued: Machine._queued,
    events.DemandChanged: Machine._demand_changed,
    events.Reported: Machine._reported,
    events.TookUp: Machine._took_up,
    events.Failed: Machine._failed,
    events.Ended: Machine._ended,
    events.Forgotten: Machine._forgotten,
    events.Recalled: Machine._recalled,
    events.Unplaced: Machine._unplaced,
    events.ActorFreed: Machine._actor_freed,
    events.ActorsUnwanted: Machine._actors_unwanted,
    events.NodeRead: Machine._node_read,
    events.NodeLost: Machine._node_lost,
    events.NodeResting: Machine._node_resting,
    events.HostMayCome: Machine._host_may_come,
    events.InputsWeighed: Machine._inputs_weighed,
    events.Tick: Machine._tick,
}
