"""Idle actors: which are worth keeping, which can run a trial, and how they give way."""

import itertools

from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Lease, Node, Spare, Ticket
from tune_headroom.core.outlook import Fit, Outlook
from tune_headroom.core.pool import Pool
from tune_headroom.units import MiB, format_bytes

_RISING_FLOOR = 16 * MiB
_PASSING_S = 0.5
"""Most holds are over sooner, and cost less than a new actor would."""


def leak(lease: Lease) -> Decision | None:
    """Says so if the lease's actor has begun each of its last trials with more memory."""
    floors = lease.node.floors.get(lease.worker, [])
    rises = [after - before for before, after in itertools.pairwise(floors)]
    if len(rises) < 3 or min(rises[-3:]) <= _RISING_FLOOR:
        return None
    reason = f"its actor keeps more after each trial, now {format_bytes(floors[-1])}"
    return Decision("leak", lease.ticket.trial, reason, floors[-1])


def drop(node: Node, worker: int, now: float) -> None:
    if spare := node.spares.pop(worker, None):
        node.ended[worker] = (spare.trial, now)


def retire(node: Node, spare: Spare, for_trial: str, now: float) -> Decision:
    drop(node, spare.worker, now)
    reason = f"its idle actor is in the way of {for_trial}"
    held = node.used_by(spare.worker, node.host)
    return Decision("retire", spare.trial, reason, held, node.host.id, spare.worker)


def make_way_for_held(node: Node, now: float) -> list[Decision]:
    """The guard counts on idle actors' memory, and holds a trial until it is back."""
    leases = node.leases.values()
    held = next((lease for lease in leases if now - (lease.held_since or now) > _PASSING_S), None)
    if held is None:
        return []
    return [retire(node, spare, held.ticket.trial, now) for spare in list(node.spares.values())]


class Spares:
    """A node's idle actors during one round of admission."""

    def __init__(self, node: Node, outlook: Outlook) -> None:
        self.spoken_for: set[int] = set()
        """Kept for trials that are going back to the queue."""
        self._node = node
        self._outlook = outlook

    def held_by(self, spare: Spare) -> dict[Pool, int]:
        return {pool: self._node.used_by(spare.worker, pool) for pool in self._node.pools}

    def suited(self, ticket: Ticket) -> list[Spare]:
        """Largest first. None after a failure: what one has kept must not fail the retry."""
        spares = () if ticket.record.is_retry else self._node.spares.values()
        alike = (s for s in spares if s.demand == ticket.demand and s.worker not in self.spoken_for)
        return sorted(alike, key=self._size, reverse=True)

    def ready(self, ticket: Ticket) -> tuple[Spare, Fit] | None:
        """One in which the trial could run now."""
        for spare in self.suited(ticket):
            if (fit := self._fit(ticket, spare)) and self._outlook.may_go(ticket, fit, spare):
                return spare, fit
        return None

    def ready_soon(self, ticket: Ticket) -> bool:
        """Whether waiting with every idle actor kept is quicker than replacing one of them."""
        suited = self.suited(ticket)
        if not suited or not any(lease.go for lease in self._node.leases.values()):
            return False
        fit = self._fit(ticket, suited[0])
        return fit is not None and 0 < fit.start <= self._outlook.startup

    def retire_one(self, ticket: Ticket, now: float) -> Decision:
        spares = self._node.spares.values()
        spare = min(spares, key=lambda s: (s.demand == ticket.demand, -self._size(s)))
        return retire(self._node, spare, ticket.trial, now)

    def _fit(self, ticket: Ticket, spare: Spare) -> Fit | None:
        return self._outlook.find(ticket, cards=spare.cards, credit=self.held_by(spare))

    def _size(self, spare: Spare) -> int:
        return self._node.used_by(spare.worker, self._node.host)
