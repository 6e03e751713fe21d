"""Idle actors: which are worth keeping, and how they give way."""

import itertools

from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Lease, Node, Spare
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
