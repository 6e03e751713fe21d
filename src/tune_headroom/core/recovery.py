"""The Recover rule: from the evidence on a failure to a verdict. The first row that fits counts.

| Evidence                                    | Verdict                                     |
| Its bound is above what any pool could give | Too large                                   |
| A memory error far from any limit           | One more run, and then it is the user's     |
| The pool was crowded                        | Again with more, and later with it all      |
| It had the pool to itself, and came near    | Too large, or crowded out by what stays put |
| Another error, after one of our remedies    | One undisturbed run                         |
| Anything else                               | The user's                                  |
"""

import copy
from dataclasses import dataclass, replace

from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Failed, Outcome
from tune_headroom.core.evidence import Shortage, weigh
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import LARGER, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Record, State
from tune_headroom.units import format_bytes


@dataclass(frozen=True, slots=True)
class Verdict:
    decision: Decision | None
    """None if the failure is the user's own."""
    outcome: Outcome
    record: Record
    """The trial's, with this failure in it."""
    shortage: Shortage | None = None


def judge(ledger: Ledger, attempt: Attempt, failure: Failed, now: float) -> Verdict:
    trial, course, record = failure.trial, attempt.course, copy.deepcopy(attempt.ticket.record)
    lost = failure.fate in ("node lost", "unseen")
    if attempt.state is State.PAUSED:
        record.disturbed |= course.began
        reason = f"paused: {attempt.reason}"
        return Verdict(Decision("requeue", trial, reason, course.peak("host")), "paused", record)
    unstarted = not attempt.admitted and (course.at_gate or lost)
    # An idle actor may have been on its way out as it was handed this trial.
    inherited = attempt.reused and not course.at_gate and failure.error is None
    if failure.fate != "raised" and (unstarted or inherited):
        reason = "its actor was lost before it had begun"
        return Verdict(Decision("requeue", trial, reason, 0), "paused", record)

    decision: Decision | None = None
    outcome: Outcome = "error"
    after_remedy = record.disturbed or ledger.remedied_at >= attempt.created_at
    if shortage := weigh(attempt, failure.error, failure.fate, ledger.policy, now):
        if kept := ledger.kept.to_blame(attempt, shortage.pool, shortage.bound):
            shortage = replace(shortage, bound=shortage.bound - kept, inherited=kept, pressed=True)
        decision, outcome = _for_memory(ledger, attempt, record, shortage), "memory"
    elif after_remedy and not (record.protected or lost):
        record.protected = True
        reason = (
            f"it failed after it, or a trial beside it, had been held or sent back ({failure.text})"
        )
        decision, outcome = Decision("rerun", trial, reason, course.peak("host")), "disturbed"
        _ask_for_more(attempt, record, "host", course.peak("host"), ledger.policy)
    record.disturbed = decision is not None
    record.protected &= decision is not None
    return Verdict(decision, outcome, record, shortage)


def slipped_past_guard(
    attempt: Attempt, failure: Failed, verdict: Decision, policy: Policy
) -> bool:
    """A guarded trial ran out of a card that it would have fitted: some library does not ask."""
    return not attempt.sent_back and any(
        card.id == verdict.pool and verdict.bytes < policy.near_share * card.usable()
        for card in attempt.cards
        if attempt.course.card and failure.error and not card.crowded
    )


def _for_memory(
    ledger: Ledger, attempt: Attempt, record: Record, shortage: Shortage
) -> Decision | None:
    kind, pool, policy = shortage.kind, shortage.pool, ledger.policy
    record.refusals += shortage.refused
    if pool is not None and shortage.own_bound > ledger.ceilings()[kind]:
        _note_failure(record, kind, shortage.bound)
        return _too_large(attempt, pool, shortage.bound, ledger.largest()[kind])
    if not shortage.pressed and record.refusals > 1:
        return None
    _note_failure(record, kind, shortage.bound)
    by_itself = shortage.pressed and not shortage.shared
    if by_itself and (decision := _by_itself(ledger, attempt, record, shortage)):
        return decision
    _ask_for_more(attempt, record, kind, record.floors[kind], policy)
    if pool is None:
        # Without a reading of the card, all that can be offered is the node to itself.
        record.alone = ["host"]
    elif record.failures >= policy.failures_before_alone and kind not in record.alone:
        record.alone.append(kind)
    where = pool.id if pool else None
    return Decision("requeue", attempt.ticket.trial, shortage.cause, record.floors[kind], where)


def _by_itself(
    ledger: Ledger, attempt: Attempt, record: Record, shortage: Shortage
) -> Decision | None:
    """None if a trial that had the pool to itself is to run again."""
    kind, pool, policy = shortage.kind, shortage.pool, ledger.policy
    trial, bound = attempt.ticket.trial, record.floors[kind]
    if pool is None:
        reason = f"{shortage.cause} with no other trial running"
        return Decision("too_large", trial, reason, bound) if "host" in attempt.alone else None
    record.lone_failures += 1
    record.strikes += not shortage.squeezed
    proven = (shortage.near_room and shortage.conclusive) or record.strikes >= policy.most_strikes
    if proven and not shortage.squeezed and ledger.largest()[kind] <= LARGER * pool.capacity:
        if ledger.ceilings()[kind] <= LARGER * pool.capacity:
            return _too_large(attempt, pool, bound, pool.capacity)
        return _crowded_out(attempt, pool, bound)
    if record.lone_failures >= policy.most_lone_failures:
        return _crowded_out(attempt, pool, bound)
    if proven:
        # So that it waits for a larger pool, or for the outsider to leave.
        record.floors[kind] = max(bound, pool.recent_room)
    return None


def _note_failure(record: Record, kind: Kind, bound: int) -> None:
    record.failures += 1
    record.floors[kind] = max(record.floors.get(kind, 0), bound)


def _ask_for_more(attempt: Attempt, record: Record, kind: Kind, bound: int, policy: Policy) -> None:
    trace = attempt.course.traces.get(kind)
    # One that had stopped growing was sent back for the sake of others.
    settled = trace is not None and trace.is_steady and bound <= trace.peak
    more = bound if settled and attempt.sent_back else int(bound * policy.overrun)
    record.retry_claims[kind] = max(more, record.retry_claims.get(kind, 0))


def _too_large(attempt: Attempt, pool: Pool, bound: int, capacity: int) -> Decision:
    reason = _shortfall(pool, bound, capacity)
    return Decision("too_large", attempt.ticket.trial, reason, bound, pool.id)


def _crowded_out(attempt: Attempt, pool: Pool, bound: int) -> Decision:
    holders = "; ".join(f"{holder}: {format_bytes(holder.used)}" for holder in pool.others[:3])
    beside = holders or "what no visible process holds"
    reason = f"{_shortfall(pool, bound, min(pool.room, pool.capacity))}, beside {beside}"
    return Decision("crowded_out", attempt.ticket.trial, reason, bound, pool.id)


def _shortfall(pool: Pool, bound: int, room: int) -> str:
    reading, limit = pool.reading, format_bytes(room)
    source = f"{pool.kind}.limit" if room == reading.cap else reading.source
    beyond = bound > room and format_bytes(bound) != limit
    size = f"at least {format_bytes(bound)}" if beyond else f"more than {limit}"
    reached = f" (it had reached {format_bytes(bound)})" if bound and not beyond else ""
    if pool.driver is not None:
        source += f", as {pool.driver} holds {format_bytes(pool.driver.used)}"
    return (
        f"it needs {size} of {reading.label}{reached}, "
        f"and a trial that runs alone can have {limit} under {source}"
    )
