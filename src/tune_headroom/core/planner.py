"""The driver's side of the core: events go in, and decisions with reasons come out."""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from tune_headroom.core import blind, recovery, spares, tracking
from tune_headroom.core.admission import Round
from tune_headroom.core.decisions import Decision
from tune_headroom.core.declines import Declines
from tune_headroom.core.evidence import Fate
from tune_headroom.core.knowledge import Knowledge, Lesson
from tune_headroom.core.ledger import Demand, Lease, Node, Record, Spare, Ticket
from tune_headroom.core.line import Line
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.outlook import Outlook
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import KINDS, Kind, NodeReading, Orders
from tune_headroom.core.spanning import Spanning
from tune_headroom.estimate import Settings

FRESH_S = 1.5
"""Nothing is admitted on a reading older than this."""
_PATIENCE_S = 30.0
_LOST_NODE_AWAITED_S = 300.0
_SHORT_QUEUE = 16
"""Nodes take up a trial that joins a longer queue with their next reading."""


class Planner:
    def __init__(
        self,
        policy: Policy | None = None,
        *,
        reorder: bool = True,
        reuse: bool = False,
        enforce: bool = True,
    ) -> None:
        """With `reorder`, large trials go first once memory is scarce."""
        self.policy = policy or Policy()
        self.knowledge = Knowledge(self.policy)
        self.nodes: dict[str, Node] = {}
        self.tickets: dict[str, Ticket] = {}
        self.blocked: dict[str, Decision] = {}
        """By node, the first trial that waits for memory there."""
        self.may_yet_come: dict[Kind, int] = {}
        """The capacity of the largest pool that an autoscaler could still add."""
        self.cautious = False
        """Run one trial to a node, and consult no estimate."""
        self.remedied_at = -math.inf
        """When a trial was last held or sent back."""
        self._reorder = reorder
        self._reuse = reuse
        self._enforce = enforce
        self._queue = Line(self.knowledge, self.policy)
        self._spanning = Spanning(self.nodes)
        self._lost: deque[tuple[float, Node]] = deque()
        self._dirty: dict[str, None] = {}
        self._positions = itertools.count()
        self._issued = 0
        self._declines = Declines(self.policy)
        self._hurt: set[str] = set()
        """The trials that our remedies seem to have harmed."""
        self._host_policy = self.policy.pools["host"]
        self._active_at: float | None = None
        self._ended_at: float | None = None
        self._pending: list[Decision] = []
        self._told: dict[str, tuple[str, str | None, bool]] = {}

    # Events

    def enqueue(
        self,
        trial: str,
        settings: Settings,
        demand: Demand,
        now: float,
        *,
        hints: Mapping[Kind, int] | None = None,
        record: Record | None = None,
        iteration: int = 0,
        identity: str = "",
    ) -> Ticket:
        """A trial wants to run: for the first time, or again with its config as it now is."""
        ticket = self.tickets.get(trial) or Ticket(trial, demand, next(self._positions), now)
        ticket.demand, ticket.queued_at, ticket.iteration = demand, now, iteration
        ticket.record = record or ticket.record
        ticket.identity = hashlib.blake2s(ascii((settings, identity)).encode()).hexdigest()[:24]
        if ticket.record.protected:
            self._note_harm(trial, harmed=True)
        if ticket.settings != settings or trial not in self.tickets:
            if trial in self.tickets:
                ticket.record.forget_sizes()
            if not self.cautious:
                self.knowledge.add(trial, settings, hints or {})
            ticket.settings, ticket.hints = settings, dict(hints or {})
        self.tickets[trial] = ticket
        self._queue.add(ticket)
        self._spanning.queued(ticket)
        if len(self._queue) <= _SHORT_QUEUE:
            self._dirty |= {node.id: None for node in self.nodes.values() if not node.next_in_line}
        return ticket

    def read(
        self, node_id: str, resources: Mapping[str, float], reading: NodeReading, now: float
    ) -> None:
        if node_id not in self.nodes:
            host = Pool(reading.pools[0], self._host_policy, now)
            self.nodes[node_id] = Node(node_id, resources, host)
        node = self.nodes[node_id]
        remedies = tracking.absorb(node, reading, self.knowledge, self.policy, now)
        self._pending += remedies
        if remedies or any(lease.held for lease in node.leases.values()):
            self.remedied_at = now
        for turn in (remedy for remedy in remedies if remedy.action == "turn"):
            self._note_harm(f"blocked/{turn.trial}", harmed=True)
        self._spanning.read(node, now)
        if not self.cautious:
            for lease in node.leases.values():
                if lease.phase == "running":
                    self.knowledge.review(lease)
        self._dirty[node_id] = None

    def lose_node(self, node_id: str, now: float) -> None:
        """Its leases stay until their trials are seen to fail."""
        if node := self.nodes.pop(node_id, None):
            self._lost.append((now, node))
        self.blocked.pop(node_id, None)
        self._dirty.pop(node_id, None)

    def progressed(
        self, lease: Lease, worked: float, peaks: Mapping[Kind, int], now: float, *, is_report: bool
    ) -> None:
        """The trial itself has told of its peaks: in a report, or as its function returned."""
        tracking.note_running(lease, worked, now)
        tracking.measure(lease, peaks)
        if is_report:
            lease.reports += 1
            lease.worked_at_report = worked
            for trace in lease.traces.values():
                trace.report(lease.reports)

    def judge(
        self, lease: Lease, error: OutOfMemory | None, *, fate: Fate, now: float
    ) -> Decision | None:
        """What to do about a failure, or None if it is the user's own. `end` must follow."""
        ticket = lease.ticket
        cluster = recovery.Cluster(self.largest(), self._ceilings(), self.remedied_at)
        verdict = recovery.judge(lease, error, fate, cluster, self.policy, now)
        # An error that outlasts an undisturbed run was not our doing after all.
        self._note_harm(ticket.trial, harmed=ticket.record.protected)
        if verdict is not None and verdict.action == "too_large" and verdict.pool is not None:
            kind = next(pool.kind for pool in lease.pools if pool.id == verdict.pool)
            self._declines.too_large(ticket, kind, verdict.bytes, cluster.ceiling[kind])
            self._queue.invalidate()
        if verdict is not None and fate != "raised" and lease.phase == "running":
            self.remedied_at = now
        return verdict

    def _note_harm(self, trial: str, *, harmed: bool) -> None:
        """A trainable that cannot be held is admitted as on a card, where nothing can be."""
        (self._hurt.add if harmed else self._hurt.discard)(trial)
        policy = self.policy.pools["gpu" if self._hurt else "host"]
        if policy is not self._host_policy:
            self._host_policy = policy
            self.knowledge.follow("host", policy)
            for node in self.nodes.values():
                node.host.policy = policy

    def end(self, lease: Lease, now: float) -> None:
        """An attempt is over. Its memory stays charged until readings show it back."""
        node, ticket = lease.node, lease.ticket
        del node.leases[lease.id]
        node.ended[lease.worker] = (ticket.trial, now)
        ticket.lease = None
        self._spanning.ended(lease)
        if lease.phase != "running":
            ticket.waited += now - ticket.queued_at
        self._active_at = self._ended_at = now
        self._touch(node)

    def conclude(self, lease: Lease, *, complete: bool, failed: bool) -> Lesson:
        """Learns from an attempt that is over."""
        if self.cautious or not lease.go:
            return Lesson()
        lesson = self.knowledge.conclude(lease, complete=complete, failed=failed)
        if not failed and not lease.evicted:
            sizes = {kind: size for kind, (size, exact) in lesson.sizes.items() if exact}
            if complete or sizes:
                self._declines.finished(lease.ticket, sizes)
        return lesson

    def keep_actor(self, lease: Lease) -> bool:
        """Offers the actor of a lease that has ended for reuse. Tells if it was taken."""
        node = lease.node
        if leak := spares.leak(lease):
            self._pending.append(leak)
            return False
        if lease.held or lease.evicted or node.id not in self.nodes:
            return False
        ticket = lease.ticket
        node.spares[lease.worker] = Spare(lease.worker, ticket.trial, ticket.demand, lease.cards)
        return True

    def drop_actor(self, worker: int, now: float) -> None:
        for node in self.nodes.values():
            spares.drop(node, worker, now)

    def dequeue(self, trial: str) -> None:
        """A trial no longer waits, for now."""
        ticket = self.tickets.get(trial)
        if ticket is not None:
            self._queue.remove(ticket)
            self._spanning.dequeued(ticket)
            for node in self.nodes.values():
                if node.next_in_line is ticket:
                    node.next_in_line = None

    def forget(self, trial: str) -> None:
        """A trial has ended for good."""
        self.dequeue(trial)
        known = self.tickets.pop(trial, None) is not None
        if known and not self.cautious:
            self.knowledge.retire(trial)
            self._declines.forget(trial)

    # Decisions

    def plan(self, now: float) -> list[Decision]:
        if self._active_at is None or any(lease.go for lease in self.leases()):
            self._active_at = now
        while self._lost and now - self._lost[0][0] > _LOST_NODE_AWAITED_S:
            self._lost.popleft()
        dirty, self._dirty = self._dirty, {}
        largest = self.largest() if dirty else {}
        if dirty:
            self._decline()
        for node in (self.nodes[node_id] for node_id in dirty):
            self._pending += spares.make_way_for_held(node, now)
            if now - node.read_at <= FRESH_S:
                with self._whole_or_not_at_all(node):
                    self._plan_node(node, largest, now)
        decisions, self._pending = self._pending, []
        return decisions

    @contextmanager
    def _whole_or_not_at_all(self, node: Node) -> Iterator[None]:
        """A lease whose decision is lost with its round would never start."""
        gone_ahead = {lease: lease.go for lease in node.leases.values()}
        idle, decided = dict(node.spares), len(self._pending)
        try:
            yield
        except Exception:
            for lease in list(node.leases.values()):
                if lease not in gone_ahead:
                    del node.leases[lease.id]
                    lease.ticket.lease = None
                    self._spanning.ended(lease)
                    self._queue.add(lease.ticket)
                    self._spanning.queued(lease.ticket)
                elif not gone_ahead[lease]:
                    lease.go, lease.alone = False, frozenset()
            node.spares = idle
            del self._pending[decided:]
            raise

    def _plan_node(self, node: Node, largest: Mapping[Kind, int], now: float) -> None:
        at_gate = any(not lease.go for lease in node.leases.values())
        unseeing = self.cautious or node.blind or not self._enforce
        queue: list[Ticket] = []
        if node.busy_until <= now:
            queue = list(self._queue) if unseeing else self._queue.front()
        if not (unseeing or self._queue or node.leases) and node.busy_until <= now:
            self._call_over(node, largest, now)
        demands = {t.demand for t in queue} if unseeing or not queue else self._queue.demands
        if not at_gate and not any(node.spares or node.has_slot(demand) for demand in demands):
            self.blocked.pop(node.id, None)
            node.wanted = {}
            return
        new_lease = partial(self._new_lease, now=now)
        if unseeing:
            self._pending += blind.admit(node, queue, new_lease, enforce=self._enforce)
            return
        impatient = now - (self._active_at or now) > _PATIENCE_S
        outlook = self._outlook(node, largest, now, impatient=impatient)
        round_ = Round(
            node,
            outlook,
            self.knowledge,
            self.policy,
            self._spanning,
            new_lease,
            now,
            reuse=self._reuse,
            reorder=self._queue.by_size,
        )
        elsewhere = {other.next_in_line for other in self.nodes.values() if other is not node}
        if not all(map(node.could_run, demands)):
            queue = [ticket for ticket in queue if node.could_run(ticket.demand)]
        round_.run(queue, elsewhere.__contains__)
        self._pending += round_.decisions
        lingering = any(timeline.lingering for timeline in outlook.timelines.values())
        self._note_blockage(node, round_.blocked, lingering)

    def _outlook(
        self, node: Node, largest: Mapping[Kind, int], now: float, *, impatient: bool
    ) -> Outlook:
        awaited = self._spanning.awaited(node)
        return Outlook(
            node, self.knowledge, self.policy, largest, now, impatient=impatient, awaited=awaited
        )

    def _call_over(self, idle: Node, largest: Mapping[Kind, int], now: float) -> None:
        """A trial that waits at another node's gate goes back to the queue, for this node."""
        for lease in self.leases():
            ticket = lease.ticket
            movable = not lease.go and max(lease.node.busy_until, lease.created_at) < now
            if movable and idle.could_run(ticket.demand):
                outlook = self._outlook(idle, largest, now, impatient=False)
                if (fit := outlook.find(ticket)) is not None and fit.start == 0:
                    # So that the same node does not take it straight back.
                    lease.node.busy_until = now + FRESH_S
                    reason, size = "another node has room now", fit.claims[idle.host]
                    self._pending.append(Decision("withdraw", ticket.trial, reason, size))
                return

    def _note_blockage(self, node: Node, blocked: Decision | None, lingering: bool) -> None:
        """A wait is told again if what ended trials left behind comes to be part of it."""
        if blocked is None:
            self.blocked.pop(node.id, None)
            return
        self.blocked[node.id] = blocked
        if self._reorder and self.knowledge.sizers["host"].estimator.evidence:
            self._queue.by_size = True
        if self._told.get(node.id) != (gist := (blocked.trial, blocked.pool, lingering)):
            self._told[node.id] = gist
            self._pending.append(blocked)

    def _new_lease(
        self, ticket: Ticket, node: Node, cards: tuple[Pool, ...], spare: Spare | None, now: float
    ) -> Lease:
        self._issued = serial = self._issued + 1
        lease = Lease(serial, ticket, node, spare.worker if spare else serial, cards, now)
        if spare is not None:
            del node.spares[spare.worker]
        node.leases[serial] = ticket.lease = lease
        self.dequeue(ticket.trial)
        return lease

    def _decline(self) -> None:
        if self._declines.witnesses and self._queue.is_stale and not self.cautious:
            for decision in self._declines.among(self._queue.front(), self._ceilings()):
                self._pending.append(decision)
                self.dequeue(decision.trial)

    def largest(self) -> dict[Kind, int]:
        """By kind, the capacity of the largest pool that there is or can be."""
        return self._most(lambda pool: pool.capacity)

    def _ceilings(self) -> dict[Kind, int]:
        return self._most(lambda pool: pool.ceiling)

    def _most(self, size: Callable[[Pool], int]) -> dict[Kind, int]:
        """A node that was lost lately counts too: a pod is usually replaced."""
        most = {kind: self.may_yet_come.get(kind, 0) for kind in KINDS}
        for node in (*self.nodes.values(), *(node for _, node in self._lost)):
            for pool in node.pools:
                most[pool.kind] = max(most[pool.kind], size(pool))
        return most

    def _touch(self, node: Node) -> None:
        if node.id in self.nodes:
            self._dirty[node.id] = None

    # Questions

    def orders(self, node_id: str) -> Orders:
        node = self.nodes.get(node_id)
        return Orders() if node is None else tracking.orders(node, self._issued)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def leases(self) -> Iterator[Lease]:
        return (lease for node in self.nodes.values() for lease in node.leases.values())

    def waiting(self) -> list[str]:
        at_gate = (lease.ticket for lease in self.leases() if not lease.go)
        return [ticket.trial for ticket in (*at_gate, *self._queue)]

    def in_flux(self, now: float) -> bool:
        """Whether a trial waits for memory that is just coming back."""
        return bool(self.blocked) and self._ended_at is not None and now - self._ended_at < 1.0

    def wants_suggestion(self) -> bool:
        """Whether to ask a searcher that learns from results for another trial now."""
        at_gate = sum(not lease.go for lease in self.leases())
        ahead = len(self._queue) + at_gate
        if not self._queue:
            # Trials at one node's gate must not keep another node, such as a new one, idle.
            gated = {lease.node.id for lease in self.leases() if not lease.go}
            return ahead < self.policy.suggestions_ahead or len(gated) < len(self.nodes)
        return ahead <= self.policy.suggestions_ahead and self._room_is_idle()

    def _room_is_idle(self) -> bool:
        """A trial of the usual size could pass the one that waits."""
        for node_id, blocked in self.blocked.items():
            node = self.nodes[node_id]
            for pool in (pool for pool in node.pools if pool.id == blocked.pool):
                leases = [lease for lease in node.leases.values() if pool in lease.pools]
                reserved = sum(lease.claims.get(pool.kind, 0) for lease in leases)
                if pool.policy.guarded:
                    # Brief peaks take turns in the room of the largest.
                    reserved -= sum(sorted(lease.brief for lease in leases)[:-1])
                typical = self.knowledge.sizers[pool.kind].typical or math.inf
                if pool.usable() - reserved >= typical:
                    return True
        return False
