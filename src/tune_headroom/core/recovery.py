"""Whether a failure was for want of memory, and whether the trial could ever fit."""

import math
from collections.abc import Mapping
from typing import Literal

from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Lease, Node
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import DIP, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.units import format_bytes

_KILL_NOTICED_WITHIN_S = 10.0
_ALONE_FOR_S = 1.0
_NAMES: Mapping[Kind, str] = {"host": "host memory", "gpu": "GPU memory"}
_NEAR_THE_LIMIT = 0.25
"""For a node that fell silent. Its last reading is older than the growth that ended it."""

Fate = Literal["raised", "vanished", "node lost", "unseen"]
"""A node counts as lost if a process vanished there and its agent does not answer.

The loss is unseen if the driver has stalled since the last reading, which then rules nothing out.
"""


def judge(
    lease: Lease,
    error: OutOfMemory | None,
    *,
    fate: Fate,
    largest: Mapping[Kind, int],
    policy: Policy,
    now: float,
) -> Decision | None:
    """Updates the trial's record. None means that the failure is the user's own."""
    ticket, record = lease.ticket, lease.ticket.record
    if lease.paused:
        return Decision("requeue", ticket.trial, f"paused: {lease.evicted}", lease.peak("host"))
    lost = fate in ("node lost", "unseen")
    unstarted = lease.phase == "gated" or (lease.phase == "starting" and lost)
    if unstarted and fate != "raised" and not lease.go:
        lease.paused = True
        return Decision("requeue", ticket.trial, "its actor was lost before it had begun", 0)
    kind: Kind = "host" if lease.evicted or error is None else error.kind
    pool = min((p for p in lease.pools if p.kind == kind), key=_capacity, default=None)
    certain = bool(lease.evicted) or (error is not None and error.certain)
    if not certain and not _under_pressure(lease, pool, error, fate, now):
        return None
    # By the readings: time in which there were none shows nothing.
    shared_at = lease.shared_at.get(kind if pool else "host", -math.inf)
    alone = lease.seen_at - shared_at >= _ALONE_FOR_S
    # Nobody is left to confirm a kill that took the whole container.
    if not certain and lease.alone and not (_kernel_killed(lease, now) or lost):
        return None

    size = lease.peak(kind)
    if error is not None and error.requested:
        holding = lease.node.used_by(lease.worker, pool) if pool else 0
        size = max(size, max(error.held or 0, holding) + error.requested)
    record.failures += 1
    record.floors[kind] = floor = max(record.floors.get(kind, 0), size)
    cause = lease.evicted or f"it ran out of {_NAMES[kind]}"
    if not certain and lost:
        seen = lease.phase == "running" and fate != "unseen"
        when = "near its memory limit" if seen else "between two readings"
        cause = f"its node was lost {when}"

    if pool is None:
        # Without a reading of the card, all that can be offered is the node to itself.
        if alone and "host" in lease.alone:
            reason = f"it ran out of {_NAMES[kind]} with no other trial running"
            return Decision("too_large", ticket.trial, reason, floor)
        record.alone = ["host"]
        return Decision("requeue", ticket.trial, cause, floor)

    had_it_all = pool.is_whole(max(pool.recent_room, lease.peak(kind))) and not pool.crowded
    if alone and lease.phase != "starting":
        # A failure far below the limit may be someone else's doing that no reading caught.
        proven = (floor >= 0.75 * pool.room and not lost) or kind in record.alone
        if record.failures <= 2 * policy.failures_before_alone and _in_a_dip(lease, pool, floor):
            proven = False
        if had_it_all and proven and not lease.reused and largest[kind] <= 1.05 * pool.capacity:
            return Decision("too_large", ticket.trial, _too_large(pool, floor), floor, pool.id)
        if proven and not lease.reused:
            record.floors[kind] = floor = max(floor, pool.recent_room)

    trace = lease.traces.get(kind)
    rising = trace is not None and not trace.steady_reports
    overran = floor >= lease.granted.get(kind, 0)
    factor = policy.overrun_factor if rising or overran else 1.1
    if lease.evicted and trace is not None and trace.is_steady:
        # It had stopped growing, and was sent back for the sake of others.
        factor = 1.0
    record.retry_claims[kind] = max(int(floor * factor), record.retry_claims.get(kind, 0))
    if record.failures >= policy.failures_before_alone and kind not in record.alone:
        record.alone.append(kind)
    return Decision("requeue", ticket.trial, cause, floor, pool.id)


def _in_a_dip(lease: Lease, pool: Pool, floor: int) -> bool:
    """The guard goes by the kernel's own figure, so where it evicted shows how much there was."""
    return pool.has_dipped or (bool(lease.evicted) and floor < DIP * pool.room - pool.reserve // 2)


def _capacity(pool: Pool) -> int:
    return pool.capacity


def _kernel_killed(lease: Lease, now: float) -> bool:
    return lease.node.oom_killed_at > max(now - _KILL_NOTICED_WITHIN_S, lease.created_at)


def _under_pressure(
    lease: Lease, pool: Pool | None, error: OutOfMemory | None, fate: Fate, now: float
) -> bool:
    """Whether a failure that may have other causes came with signs of memory pressure."""
    if pool is None or (error is None and fate == "raised"):
        return False
    if fate == "unseen":
        return True
    if fate == "node lost" and (lease.phase != "running" or _was_near_its_limit(lease.node)):
        return True
    on_host = pool.kind == "host" and (_kernel_killed(lease, now) or lease.held)
    return on_host or pool.recently_tight


def _was_near_its_limit(node: Node) -> bool:
    """By what its trials held or were still expected to take. Nothing kills at `host.limit`."""
    reading = node.host.reading
    unspent = sum(
        max(lease.claims.get("host", 0) + lease.doubts.get("host", 0) - used, 0)
        for lease in node.leases.values()
        if lease.go and (used := node.used_by(lease.worker, node.host))
    )
    return reading.free - unspent < _NEAR_THE_LIMIT * (reading.free + reading.ours)


def _too_large(pool: Pool, floor: int) -> str:
    reading = pool.reading
    limit = format_bytes(pool.capacity)
    source = f"{pool.kind}.limit" if pool.capacity == reading.cap else reading.source
    size = f"at least {format_bytes(floor)}" if floor > pool.capacity else f"more than {limit}"
    reached = f" (it had reached {format_bytes(floor)})" if 0 < floor <= pool.capacity else ""
    return (
        f"it needs {size} of {reading.label}{reached}, "
        f"and a trial that runs alone can have {limit} under {source}"
    )
