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
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.reasons import why_waiting
from tune_headroom.core.spanning import Spanning
from tune_headroom.core.spares import retire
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
        self._swapped: set[int] = set()
        """Idle actors that are kept for a trial which is going back to the queue."""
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
        if self._swapped or any(a.held or "host" in a.alone for a in node.leases.values()):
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
        if fit is not None and fit.start == 0 and self._may_go(lease.ticket, fit):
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
        if not (reuse := self._reusable_now(lease.ticket)):
            return False
        spare, fit = reuse
        held = self._held_by(spare)
        if sum(held.values()) < 2 * self._outlook.holding(lease, self._node.host):
            return False
        self._outlook.book(fit, held)
        self._swapped.add(spare.worker)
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
            if not node.spares and not self._has_slot(ticket):
                return True
            if self._start(ticket, in_line=True):
                continue
            spares = {p: sum(node.used_by(w, p) for w in node.spares) for p in node.pools}
            fit = self._outlook.find(ticket, credit=spares)
            if node.spares and (fit is None or fit.start == 0) and not self._fits_soon(ticket):
                self._retire_one(ticket)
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

    def _fits_soon(self, ticket: Ticket) -> bool:
        """Whether waiting with every idle actor kept is quicker than replacing one of them."""
        node, spare = self._node, self._spare_for(ticket)
        if spare is None or not any(lease.go for lease in node.leases.values()):
            return False
        fit = self._outlook.find(ticket, cards=spare.cards, credit=self._held_by(spare))
        return fit is not None and 0 < fit.start <= self._outlook.startup

    def _may_be_delayed(self, ticket: Ticket, fit: Fit) -> bool:
        """A small trial soon finds another gap, so no room need stand empty for it yet."""
        share = max(claim / max(pool.usable(), 1) for pool, claim in fit.claims.items())
        return (
            self._reorder
            and not ticket.record.failures
            and share < self._policy.large_share
            and self._node.overtaken < self._policy.small_overtakes
        )

    def _has_slot(self, ticket: Ticket) -> bool:
        free = self._node.has_slot(ticket.demand) and self._spanning.has_slot(ticket.demand)
        return free and not self._cores_are_busy() and not self._has_enough_actors()

    def _has_enough_actors(self) -> bool:
        """Reused actors that outnumber the room for trials of the mean size would be retired."""
        node, timer = self._node, self._knowledge.timer
        if not self._reuse or timer.typical is None or timer.typical > 2 * timer.startup:
            return False
        mean = self._knowledge.sizers["host"].mean_waiting
        return (
            len(node.leases) + len(node.spares)
        ) * mean > self._policy.reused_share * node.host.usable()

    def _cores_are_busy(self) -> bool:
        """Actors that start together are all late, and hold memory while they do."""
        node = self._node
        actors = node.resources.get("CPU", 0) * self._knowledge.timer.base
        waits_for_card = any(lease.cards and not lease.go for lease in node.leases.values())
        if actors < self._policy.plenty_share * node.host.usable() and not waits_for_card:
            return False
        starting = sum(a.phase == "starting" and not a.reused for a in node.leases.values())
        return node.cores is not None and starting >= self._policy.starts_per_core * node.cores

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
            spare = self._spare_for(ticket) if node.spares else None
            if ticket.demand is not demand and ticket.demand != demand:
                demand, has_slot = ticket.demand, self._has_slot(ticket)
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

    def _spare_for(self, ticket: Ticket) -> Spare | None:
        return next(iter(self._spares_for(ticket)), None)

    def _spares_for(self, ticket: Ticket) -> list[Spare]:
        """Largest first. None after a memory failure: what one has kept must not fail the retry."""
        node = self._node
        spares = () if ticket.record.failures else node.spares.values()
        suited = (s for s in spares if s.demand == ticket.demand and s.worker not in self._swapped)
        return sorted(suited, key=lambda spare: -node.used_by(spare.worker, node.host))

    def _reusable_now(self, ticket: Ticket) -> tuple[Spare, Fit] | None:
        """The largest idle actor in which the trial could run now."""
        for spare in self._spares_for(ticket):
            fit = self._outlook.find(ticket, cards=spare.cards, credit=self._held_by(spare))
            if fit is not None and fit.start == 0 and self._may_go(ticket, fit, spare):
                return spare, fit
        return None

    def _held_by(self, spare: Spare) -> dict[Pool, int]:
        return {pool: self._node.used_by(spare.worker, pool) for pool in self._node.pools}

    def _start(self, ticket: Ticket, *, in_line: bool) -> bool:
        node, outlook = self._node, self._outlook
        if wait := self._spanning.why_not(ticket, node):
            self.blocked = self.blocked or wait
            return False
        if reuse := self._reusable_now(ticket):
            spare, its_fit = reuse
            self._let_go(self._lease(ticket, its_fit, spare), its_fit)
            outlook.book(its_fit, self._held_by(spare))
            return True
        if not self._has_slot(ticket) or (self._spares_for(ticket) and not node.cards):
            return False

        # An actor that will be reused is soon free, and cheaper to wait for than a new one.
        ahead = not self._reuse or self._knowledge.timer.typical is None
        fit = outlook.find(ticket)
        now = fit is not None and fit.start == 0 and self._may_go(ticket, fit)
        ahead = ahead and any(lease.go for lease in node.leases.values())
        if fit is None or not (now or (ahead and self._may_wait_at_gate(fit, in_line=in_line))):
            return False
        lease = self._lease(ticket, fit, None)
        if now:
            self._let_go(lease, fit)
        outlook.timelines[node.host].take(flat(self._knowledge.timer.base))
        outlook.book(fit, {node.host: self._knowledge.timer.base}, outlook.startup)
        return True

    def _may_wait_at_gate(self, fit: Fit, *, in_line: bool) -> bool:
        node, base = self._node, self._knowledge.timer.base
        timeline = self._outlook.timelines[node.host]
        # An actor at its gate has no work to lose, so it may wait in the room kept for doubts.
        spare = timeline.kept + node.host.reserve // 4
        if not self._outlook.foresees:
            spare += sum(
                max(lease.claims.get("host", 0) - node.used_by(lease.worker, node.host), 0) // 2
                for lease in node.leases.values()
                if lease.phase == "running"
            )
        if timeline.free[: max(fit.start, 1)].min() + spare < base:
            return False
        if 0 < fit.start <= self._outlook.horizon:
            return True
        waiting = sum(not lease.go for lease in node.leases.values())
        share = self._policy.warm_share if self._outlook.foresees else self._policy.cold_warm_share
        # Each takes one of Ray's slots, which a smaller trial might have used meanwhile.
        if self._outlook.foresees and waiting >= self._policy.most_waiting:
            return False
        if self._outlook.open_ended or not self._knowledge.timer.startup_matters:
            return False
        return in_line and (waiting + 1) * base <= share * timeline.usable

    def _may_go(self, ticket: Ticket, fit: Fit, spare: Spare | None = None) -> bool:
        others = [lease for lease in self._node.leases.values() if lease.ticket is not ticket]
        for pool, claim in fit.claims.items():
            sharing = [lease for lease in others if pool in lease.pools]
            if self._outlook.is_whole(ticket, pool, claim):
                idle = [s for s in self._node.spares.values() if s is not spare]
                if any(lease.go or pool.kind == "host" for lease in sharing) or any(
                    self._node.used_by(s.worker, pool) for s in idle
                ):
                    return False
            if any(lease.held or pool.kind in lease.alone for lease in sharing):
                return False
            if pool.rebound and any(lease.go for lease in sharing) and claim > pool.usable():
                return False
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

    def _retire_one(self, ticket: Ticket) -> None:
        node = self._node
        spare = min(
            node.spares.values(),
            key=lambda s: (s.demand == ticket.demand, -node.used_by(s.worker, node.host)),
        )
        self.decisions.append(retire(node, spare, ticket.trial, self._now))

    def _clear_the_way(self) -> None:
        """With nothing running, actors at their gates must not keep each other out."""
        node = self._node
        if not node.leases or any(lease.go for lease in node.leases.values()):
            return
        first, *others = sorted(node.leases.values(), key=lambda lease: lease.id)
        stuck = any(self._outlook.claim(first.ticket, pool) is None for pool in first.pools)
        if node.spares and not (self._outlook.releasing and first in self._booked):
            self._retire_one(first.ticket)
        elif stuck or not self._outlook.releasing:
            for lease in [first] if stuck else others:
                self._withdraw(lease, "it cannot run yet, and its actor holds memory")

    def _withdraw(self, lease: Lease, reason: str) -> None:
        host = self._node.host
        held = self._node.used_by(lease.worker, host)
        self.decisions.append(Decision("withdraw", lease.ticket.trial, reason, held, host.id))
