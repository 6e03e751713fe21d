"""Which trials start on a node, and when.

An actor is started a little before there is room for its trial, and waits at its gate. The next
trial in line keeps a reservation in the node's outlook; others pass it only if they leave that be.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tune_headroom.core.decisions import Decision
from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Lease, Node, Spare, Ticket
from tune_headroom.core.outlook import Fit, Outlook
from tune_headroom.core.pacing import Pacing
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.reasons import why_waiting
from tune_headroom.core.spanning import Spanning
from tune_headroom.core.spares import Spares
from tune_headroom.core.timeline import flat
from tune_headroom.units import format_bytes

_CLOSE_LOOKS = 6
"""How many trials that turn out not to fit are examined in one round."""

NewLease = Callable[[Ticket, Node, tuple[Pool, ...], Spare | None], Lease]


class Round:
    """One look at one node."""

    def __init__(
        self,
        node: Node,
        outlook: Outlook,
        knowledge: Knowledge,
        policy: Policy,
        spanning: Spanning,
        new_lease: NewLease,
        now: float,
        *,
        reuse: bool,
        reorder: bool,
    ) -> None:
        self._node = node
        self._outlook = outlook
        self._knowledge = knowledge
        self._policy = policy
        self._spanning = spanning
        self._new_lease = new_lease
        self._now = now
        self._reuse = reuse
        self._reorder = reorder
        self._booked: set[Lease] = set()
        self._spares = Spares(node, outlook)
        self._pacing = Pacing(node, outlook, knowledge, policy, spanning, reuse=reuse)
        self.decisions: list[Decision] = []
        self.blocked: Decision | None = None
        """The first trial that has to wait for memory, and why."""

    def run(self, queue: Sequence[Ticket], claimed: Callable[[Ticket], bool]) -> None:
        """`claimed` tells the trials that are next in line on some other node."""
        node = self._node
        node.wanted = {}
        # The first keeps its place. The others take any room there is now before they book theirs.
        waiting = [lease for lease in node.leases.values() if not lease.go]
        unplaced = [a for a in waiting if not self._place_started(a, book=a is waiting[0])]
        for lease in unplaced:
            self._place_started(lease, book=True)
        closed = any(lease.held or "host" in lease.alone for lease in node.leases.values())
        if closed or self._spares.spoken_for:
            return
        if self._serve_the_line(t for t in queue if t.lease is None and not claimed(t)):
            self._backfill(queue)
        elif node.next_in_line is None:
            # A trial that is next in line elsewhere need not wait there if it fits here.
            self._backfill([ticket for ticket in queue if claimed(ticket)])
        self._clear_the_way()

    def _place_started(self, lease: Lease, *, book: bool) -> bool:
        """Lets an actor's trial go if it fits now, or books its turn. Tells if it did either."""
        credit = {pool: self._outlook.holding(lease, pool) for pool in lease.pools}
        fit = self._outlook.find(lease.ticket, cards=lease.cards, credit=credit)
        if fit is not None and self._outlook.may_go(lease.ticket, fit):
            self._let_go(lease, fit)
        elif self._swap_for_a_spare(lease):
            return True
        elif book:
            self._note_wait(lease.ticket, lease.cards)
            fit = fit or self._fit_without_juniors(lease)
            if fit is not None and lease is next(a for a in self._node.leases.values() if not a.go):
                fit = self._as_promised(lease.ticket, fit)
        else:
            return False
        if fit is not None:
            self._booked.add(lease)
            self._outlook.book(fit, credit, self._outlook.until_gate(lease))
        return True

    def _swap_for_a_spare(self, lease: Lease) -> bool:
        """A new actor gives way where a far larger idle one holds the room that it waits for."""
        if not (reuse := self._spares.ready(lease.ticket)):
            return False
        spare, fit = reuse
        held = self._spares.held_by(spare)
        if sum(held.values()) < 2 * self._outlook.holding(lease, self._node.host):
            return False
        self._outlook.book(fit, held)
        self._spares.spoken_for.add(spare.worker)
        self._withdraw(lease, "an idle actor can run it sooner")
        return True

    def _as_promised(self, ticket: Ticket, fit: Fit) -> Fit:
        """Those that pass a trial may end late, and must not thereby open a gap for yet more."""
        leases = self._node.leases
        running = frozenset(lease.id for lease in leases.values() if lease.go)
        due, ahead = ticket.promise or (math.inf, running)
        if due < math.inf and running - ahead:
            return replace(fit, start=min(fit.start, self._outlook.column_at(due)))
        ahead = running if ticket.lease else frozenset(leases)
        ticket.promise = (self._outlook.time_of(fit.start), ahead)
        return fit

    def _fit_without_juniors(self, lease: Lease) -> Fit | None:
        """Later actors at their gates can be withdrawn, so they cannot cost a trial its turn."""
        waiting = [a for a in self._node.leases.values() if not a.go and a.id >= lease.id]
        credit = {p: sum(self._outlook.holding(a, p) for a in waiting) for p in lease.pools}
        return self._outlook.find(lease.ticket, cards=lease.cards, credit=credit)

    def _serve_the_line(self, line: Iterable[Ticket]) -> bool:
        """Starts trials in order until one must wait. Tells if others may pass that one."""
        node = self._node
        for ticket in self._from_the_front(line):
            if not node.spares and not self._pacing.has_slot(ticket):
                return True
            if self._start(ticket, in_line=True):
                continue
            spares = {p: sum(node.used_by(w, p) for w in node.spares) for p in node.pools}
            fit = self._outlook.find(ticket, credit=spares)
            in_the_way = node.spares and (fit is None or fit.start == 0)
            if in_the_way and not self._spares.ready_soon(ticket):
                self.decisions.append(self._spares.retire_one(ticket, self._now))
            if node.spares or node.has_slot(ticket.demand):
                self._note_wait(ticket, None)
            if fit is None:
                continue
            if node.next_in_line is not ticket:
                node.next_in_line, node.in_line_since, node.overtaken = ticket, self._now, 0
            if not self._may_be_delayed(ticket, fit):
                self._outlook.book(
                    self._as_promised(ticket, fit), {pool: spares[pool] for pool in fit.claims}
                )
            return fit.start > 0 and node.overtaken < self._policy.overtakes
        return False

    def _may_be_delayed(self, ticket: Ticket, fit: Fit) -> bool:
        """A small trial soon finds another gap, so no room need stand empty for it yet."""
        share = max(claim / max(pool.usable(), 1) for pool, claim in fit.claims.items())
        return (
            self._reorder
            and not ticket.record.failures
            and share < self._policy.large_share
            and self._node.overtaken < self._policy.small_overtakes
        )

    def _from_the_front(self, line: Iterable[Ticket]) -> Iterator[Ticket]:
        first = self._node.next_in_line
        if first is not None:
            yield first
        refused = 0
        for ticket in line:
            if ticket is not first:
                yield ticket
                refused += ticket.lease is None
                if refused > self._policy.read_ahead:
                    return

    def _backfill(self, tickets: Iterable[Ticket]) -> None:
        node, looks = self._node, _CLOSE_LOOKS
        demand, has_slot = None, False
        for ticket in tickets:
            if ticket.lease or ticket is node.next_in_line:
                continue
            spare = next(iter(self._spares.suited(ticket)), None) if node.spares else None
            if ticket.demand is not demand and ticket.demand != demand:
                demand, has_slot = ticket.demand, self._pacing.has_slot(ticket)
            if spare is None and not has_slot:
                continue
            credit = node.used_by(spare.worker, node.host) if spare else 0
            if not self._outlook.could_start_soon(ticket, credit):
                continue
            if self._start(ticket, in_line=False):
                node.overtaken += 1
                demand = None
            elif not (looks := looks - 1):
                return

    def _start(self, ticket: Ticket, *, in_line: bool) -> bool:
        node, outlook = self._node, self._outlook
        if wait := self._spanning.why_not(ticket, node):
            self.blocked = self.blocked or wait
            return False
        if reuse := self._spares.ready(ticket):
            spare, its_fit = reuse
            self._let_go(self._lease(ticket, its_fit, spare), its_fit)
            outlook.book(its_fit, self._spares.held_by(spare))
            return True
        if not self._pacing.has_slot(ticket) or (self._spares.suited(ticket) and not node.cards):
            return False

        # An actor that will be reused is soon free, and cheaper to wait for than a new one.
        ahead = not self._reuse or self._knowledge.timer.typical is None
        fit = outlook.find(ticket)
        now = fit is not None and self._outlook.may_go(ticket, fit)
        ahead = ahead and any(lease.go for lease in node.leases.values())
        if fit is None:
            return False
        if not (now or (ahead and self._pacing.may_wait_at_gate(fit, in_line=in_line))):
            return False
        lease = self._lease(ticket, fit, None)
        if now:
            self._let_go(lease, fit)
        outlook.timelines[node.host].take(flat(self._knowledge.timer.base))
        outlook.book(fit, {node.host: self._knowledge.timer.base}, outlook.startup)
        return True

    def _lease(self, ticket: Ticket, fit: Fit, spare: Spare | None) -> Lease:
        if self._node.next_in_line is ticket:
            self._node.next_in_line = None
        lease = self._new_lease(ticket, self._node, fit.cards, spare)
        reason = "its turn is near" if spare is None else "an idle actor can be reused"
        held = self._outlook.holding(lease, self._node.host)
        self.decisions.append(Decision("start", ticket.trial, reason, held, self._node.host.id))
        return lease

    def _let_go(self, lease: Lease, fit: Fit) -> None:
        lease.go, lease.cards = True, fit.cards
        lease.ticket.promise, lease.host_room = None, self._node.host.room
        lease.duration = self._knowledge.timer.duration(lease.ticket)
        lease.upfront = int(fit.profiles[self._node.host][0])
        for pool, claim in fit.claims.items():
            lease.granted[pool.kind] = lease.claims[pool.kind] = claim
            worst = self._knowledge.sizers[pool.kind].worst(lease.ticket, pool.usable())
            lease.doubts[pool.kind] = max(worst - claim, 0)
            if self._outlook.is_whole(lease.ticket, pool, claim):
                lease.alone |= {pool.kind}
            free = self._outlook.timelines[pool].free[0] + self._node.used_by(lease.worker, pool)
            reason = f"{format_bytes(claim)} reserved, of {format_bytes(max(free, 0))} unreserved"
            if pool.kind in lease.alone:
                reason = "it runs alone, after failing for memory"
            self.decisions.append(Decision("admit", lease.ticket.trial, reason, claim, pool.id))

    def _note_wait(self, ticket: Ticket, cards: tuple[Pool, ...] | None) -> None:
        if self.blocked is None:
            self.blocked = why_waiting(ticket, self._node, cards, self._outlook, self._knowledge)
            if self.blocked.pool is not None:
                self._node.wanted = {self.blocked.pool: self.blocked.bytes}

    def _clear_the_way(self) -> None:
        """With nothing running, actors at their gates must not keep each other out."""
        node = self._node
        if not node.leases or any(lease.go for lease in node.leases.values()):
            return
        first, *others = sorted(node.leases.values(), key=lambda lease: lease.id)
        stuck = any(self._outlook.claim(first.ticket, pool) is None for pool in first.pools)
        if node.spares and not (self._outlook.releasing and first in self._booked):
            self.decisions.append(self._spares.retire_one(first.ticket, self._now))
        elif stuck or not self._outlook.releasing:
            for lease in [first] if stuck else others:
                self._withdraw(lease, "it cannot run yet, and its actor holds memory")

    def _withdraw(self, lease: Lease, reason: str) -> None:
        host = self._node.host
        held = self._node.used_by(lease.worker, host)
        self.decisions.append(Decision("withdraw", lease.ticket.trial, reason, held, host.id))
