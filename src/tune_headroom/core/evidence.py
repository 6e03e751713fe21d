"""What the ledger and an error show about a failed attempt. `recovery` draws the verdict."""

import math
from dataclasses import dataclass
from typing import Literal

from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import DIP, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Node

_KILL_NOTICED_WITHIN_S = 10.0
_ALONE_FOR_S = 1.0
_NAMES: dict[Kind, str] = {"host": "host memory", "gpu": "GPU memory"}

Fate = Literal["raised", "vanished", "node lost", "unseen"]
"""A node counts as lost if a process vanished there and its agent does not answer.

The loss is unseen if the driver has stalled since the last reading, which then rules nothing out.
"""


@dataclass(frozen=True, slots=True)
class Shortage:
    """An attempt that ended for want of memory."""

    kind: Kind
    pool: Pool | None
    """None for a card that cannot be read."""
    cause: str
    bound: int
    """What it held plus what it asked for."""
    own_bound: int
    """The same, less whatever an earlier trial may have left in its actor."""
    shared: bool
    """Others of the sweep's trials held memory in the pool."""
    squeezed: bool
    """Something outside the sweep had taken room that the pool usually has."""
    near_room: bool
    """It came near what there was."""
    conclusive: bool
    """No passing dip in the room, nor a lost node, could explain how near it came."""
    refused: bool
    """An allocation failed, and the trial raised the error itself."""
    pressed: bool
    """A limit was at hand that accounts for the failure."""


def weigh(
    attempt: Attempt, error: OutOfMemory | None, fate: Fate, policy: Policy, now: float
) -> Shortage | None:
    """None if nothing shows that the failure was for want of memory."""
    kind: Kind = attempt.short_of if attempt.sent_back or error is None else error.kind
    pool = min((p for p in attempt.pools if p.kind == kind), key=_capacity, default=None)
    certain = attempt.sent_back or (error is not None and error.certain)
    lost = fate in ("node lost", "unseen")
    if not certain and not _under_pressure(attempt, pool, error, fate, policy, now):
        return None
    # Nobody is left to confirm a kill that took the whole container.
    if not certain and attempt.alone and not (_kernel_killed(attempt, now) or lost):
        return None

    bound, asked = attempt.course.peak(kind), (error.requested or 0) if error else 0
    if error is not None and asked:
        holding = attempt.node.used_by(attempt.worker, pool) if pool else 0
        bound = max(bound, (error.held or holding) + asked)
    # By the readings: time in which there were none shows nothing.
    shared_at = attempt.course.shared_at.get(kind if pool else "host", -math.inf)
    company = attempt.course.seen_at - shared_at < _ALONE_FOR_S or not attempt.course.at_gate
    shared = attempt.reused or (company and (kind if pool else "host") not in attempt.alone)
    near = pool is None or bound >= policy.near_share * pool.room
    squeezed = pool is not None and (
        pool.crowded or not pool.is_whole(max(pool.recent_room, attempt.course.peak(kind)))
    )
    killed = attempt.sent_back or (error is not None and error.killed)
    refused = fate == "raised" and certain and not killed
    # A card refuses at its limit, even between two readings. A host kills at its own.
    contended = (shared or squeezed) and bool(asked or kind == "gpu")
    return Shortage(
        kind,
        pool,
        _cause(attempt, kind, fate, by_loss=lost and not certain),
        bound,
        own_bound=asked if attempt.reused else bound,
        shared=shared,
        squeezed=squeezed,
        near_room=near,
        conclusive=not lost and not (pool and _in_a_dip(attempt, pool, bound)),
        refused=refused,
        pressed=not refused or near or contended or (pool is not None and pool.recently_tight),
    )


def _cause(attempt: Attempt, kind: Kind, fate: Fate, *, by_loss: bool) -> str:
    if not by_loss:
        return attempt.reason or f"it ran out of {_NAMES[kind]}"
    seen = attempt.course.began and fate != "unseen"
    return f"its node was lost {'near its memory limit' if seen else 'between two readings'}"


def _in_a_dip(attempt: Attempt, pool: Pool, bound: int) -> bool:
    """The guard goes by the kernel's own figure, so where it evicted shows how much there was."""
    return pool.has_dipped or (attempt.sent_back and bound < DIP * pool.room - pool.reserve // 2)


def _capacity(pool: Pool) -> int:
    return pool.capacity


def _kernel_killed(attempt: Attempt, now: float) -> bool:
    return attempt.node.oom_killed_at > max(now - _KILL_NOTICED_WITHIN_S, attempt.created_at)


def _under_pressure(
    attempt: Attempt,
    pool: Pool | None,
    error: OutOfMemory | None,
    fate: Fate,
    policy: Policy,
    now: float,
) -> bool:
    """Whether a failure that may have other causes came with signs of memory pressure."""
    if pool is None or (error is None and fate == "raised"):
        return False
    if fate == "unseen":
        return True
    if fate == "node lost" and (not attempt.course.began or _was_near(attempt.node, policy)):
        return True
    return (pool.kind == "host" and _kernel_killed(attempt, now)) or pool.recently_tight


def _was_near(node: Node, policy: Policy) -> bool:
    """By what its trials held or were still expected to take. Nothing kills at `host.limit`."""
    reading = node.host.reading
    unspent = sum(
        max(attempt.forecasts["host"].upper - used, 0)
        for attempt in node.admitted
        if (used := node.used_by(attempt.worker, node.host))
    )
    return reading.ours + unspent > policy.near_share * (reading.free + reading.ours)
