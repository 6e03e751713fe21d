"""The Recover rule: from the evidence on a failure to a verdict. The first row that fits counts.

| Evidence                                    | Verdict                                     |
| Its bound is above what any pool could give | Too large                                   |
| A memory error far from any limit           | One more run, and then it is the user's     |
| The pool was crowded                        | Again with more, and later with it all      |
| It had the pool to itself, and came near    | Too large, or crowded out by what stays put |
| Another error, after one of our remedies    | One undisturbed run                         |
| Anything else                               | The user's                                  |
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tune_headroom.core.decisions import Decision
from tune_headroom.core.evidence import Fate, Shortage, weigh
from tune_headroom.core.ledger import Lease, Record
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import LARGER, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.units import format_bytes


@dataclass(frozen=True, slots=True)
class Cluster:
    """What a verdict needs to know beyond the trial's own node."""

    capacity: Mapping[Kind, int]
    """Of the largest pool that there is or can be."""
    ceiling: Mapping[Kind, int]
    """The same if all that stands in the pools went too."""
    remedied_at: float
    """When a trial was last held or sent back. Any other may have been waiting on it."""


def judge(
    lease: Lease,
    error: OutOfMemory | None,
    fate: Fate,
    cluster: Cluster,
    policy: Policy,
    now: float,
) -> Decision | None:
    """Updates the trial's record. None means that the failure is the user's own."""
    trial, record = lease.ticket.trial, lease.ticket.record
    lost = fate in ("node lost", "unseen")
    unstarted = lease.phase == "gated" or (lease.phase == "starting" and lost)
    if lease.paused:
        record.disturbed |= not unstarted
        return Decision("requeue", trial, f"paused: {lease.evicted}", lease.peak("host"))
    # An idle actor may have been on its way out as it was handed this trial.
    inherited = lease.reused and lease.phase == "starting" and error is None
    if fate != "raised" and ((unstarted and not lease.go) or inherited):
        lease.paused = True
        return Decision("requeue", trial, "its actor was lost before it had begun", 0)

    verdict = None
    if shortage := weigh(lease, error, fate, policy, now):
        verdict = _for_memory(lease, shortage, cluster, policy)
    elif not (record.protected or lost) and (
        record.disturbed or cluster.remedied_at >= lease.created_at
    ):
        record.protected = True
        reason = "it failed after it, or a trial beside it, had been held or sent back"
        verdict = Decision("rerun", trial, reason, lease.peak("host"))
        _ask_for_more(lease, "host", lease.peak("host"), policy)
    record.disturbed = verdict is not None
    record.protected &= verdict is not None
    return verdict


def _for_memory(
    lease: Lease, shortage: Shortage, cluster: Cluster, policy: Policy
) -> Decision | None:
    record, kind, pool = lease.ticket.record, shortage.kind, shortage.pool
    record.refusals += shortage.refused
    if pool is not None and shortage.own_bound > cluster.ceiling[kind]:
        _note_failure(record, kind, shortage.bound)
        return _too_large(lease, pool, shortage.bound, cluster.capacity[kind])
    if not shortage.pressed and record.refusals > 1:
        return None
    bound = _note_failure(record, kind, shortage.bound)
    if shortage.pressed and not shortage.shared:
        if verdict := _by_itself(lease, shortage, cluster, policy):
            return verdict
        bound = record.floors[kind]
    _ask_for_more(lease, kind, bound, policy)
    if pool is None:
        # Without a reading of the card, all that can be offered is the node to itself.
        record.alone = ["host"]
    elif record.failures >= policy.failures_before_alone and kind not in record.alone:
        record.alone.append(kind)
    where = pool.id if pool else None
    return Decision("requeue", lease.ticket.trial, shortage.cause, bound, where)


def _by_itself(
    lease: Lease, shortage: Shortage, cluster: Cluster, policy: Policy
) -> Decision | None:
    """None if a trial that had the pool to itself is to run again."""
    record, kind, pool = lease.ticket.record, shortage.kind, shortage.pool
    trial, bound = lease.ticket.trial, record.floors[kind]
    if pool is None:
        reason = f"{shortage.cause} with no other trial running"
        return Decision("too_large", trial, reason, bound) if "host" in lease.alone else None
    record.lone_failures += 1
    record.strikes += not shortage.squeezed
    proven = (shortage.near_room and shortage.conclusive) or record.strikes >= policy.most_strikes
    if proven and not shortage.squeezed and cluster.capacity[kind] <= LARGER * pool.capacity:
        if cluster.ceiling[kind] <= LARGER * pool.capacity:
            return _too_large(lease, pool, bound, pool.capacity)
        return _crowded_out(lease, pool, bound)
    if record.lone_failures >= policy.most_lone_failures:
        return _crowded_out(lease, pool, bound)
    if proven:
        # So that it waits for a larger pool, or for the outsider to leave.
        record.floors[kind] = max(bound, pool.recent_room)
    return None


def _note_failure(record: Record, kind: Kind, bound: int) -> int:
    record.failures += 1
    record.floors[kind] = max(record.floors.get(kind, 0), bound)
    return record.floors[kind]


def _ask_for_more(lease: Lease, kind: Kind, bound: int, policy: Policy) -> None:
    trace, claims = lease.traces.get(kind), lease.ticket.record.retry_claims
    rising = trace is not None and not trace.steady_reports
    factor = policy.overrun_factor if rising or bound >= lease.granted.get(kind, 0) else 1.1
    if lease.evicted and trace is not None and trace.is_steady:
        # It had stopped growing, and was sent back for the sake of others.
        factor = 1.0
    claims[kind] = max(int(bound * factor), claims.get(kind, 0))


def _too_large(lease: Lease, pool: Pool, bound: int, capacity: int) -> Decision:
    reason = _shortfall(pool, bound, capacity)
    return Decision("too_large", lease.ticket.trial, reason, bound, pool.id)


def _crowded_out(lease: Lease, pool: Pool, bound: int) -> Decision:
    holders = "; ".join(f"{holder}: {format_bytes(holder.used)}" for holder in pool.others[:3])
    beside = holders or "what no visible process holds"
    reason = f"{_shortfall(pool, bound, min(pool.room, pool.capacity))}, beside {beside}"
    return Decision("crowded_out", lease.ticket.trial, reason, bound, pool.id)


def _shortfall(pool: Pool, bound: int, room: int) -> str:
    reading, limit = pool.reading, format_bytes(room)
    source = f"{pool.kind}.limit" if room == reading.cap else reading.source
    beyond = bound > room and format_bytes(bound) != limit
    size = f"at least {format_bytes(bound)}" if beyond else f"more than {limit}"
    reached = f" (it had reached {format_bytes(bound)})" if bound and not beyond else ""
    return (
        f"it needs {size} of {reading.label}{reached}, "
        f"and a trial that runs alone can have {limit} under {source}"
    )
