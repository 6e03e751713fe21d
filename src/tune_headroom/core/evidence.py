"""What the ledger and an error show about a failed attempt. `recovery` draws the verdict."""

import math
from dataclasses import dataclass
from typing import Literal

from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import DIP, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Node
from tune_headroom.units import format_bytes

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
    inherited: int = 0
    """What an earlier trial had left in its actor, if that is to blame. No bound includes it."""


def weigh(
    attempt: Attempt, error: OutOfMemory | None, fate: Fate, policy: Policy, now: float
) -> Shortage | None:
    """None if nothing shows that the failure was for want of memory."""
    kind: Kind = attempt.short_of if attempt.sent_back or error is None else error.kind
    pool = attempt.node.host if kind == "host" else _card_that_ran_out(attempt, error)
    certain = attempt.sent_back or (error is not None and error.certain)
    lost = fate in ("node lost", "unseen")
    if not certain and not _under_pressure(attempt, pool, error, fate, policy, now):
        return None
    # Nobody is left to confirm a kill that took the whole container.
    if not certain and attempt.alone and not (_kernel_killed(attempt, now) or lost):
        return None

    bound, asked = attempt.course.peak(kind), (error.requested or 0) if error else 0
    if pool is not None and kind == "gpu" and attempt.cards[1:]:
        bound = attempt.course.card_peaks.get(pool, 0)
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
        _cause(attempt, kind, pool, fate, by_loss=lost and not certain),
        bound,
        own_bound=asked if attempt.reused else bound,
        shared=shared,
        squeezed=squeezed,
        near_room=near,
        conclusive=not lost and not (pool and _in_a_dip(attempt, pool, bound)),
        refused=refused,
        pressed=not refused or near or contended or (pool is not None and pool.recently_tight),
    )


def _card_that_ran_out(attempt: Attempt, error: OutOfMemory | None) -> Pool | None:
    """The one that the error names, or else the fullest."""
    course, cards = attempt.course, attempt.cards
    device = error.device if error else None
    # One that has changed its CUDA_VISIBLE_DEVICES numbers them otherwise.
    named = course.numbered[device : device + 1] if device is not None and not course.picked else ()
    if not cards and error is not None and error.certain and not course.placed:
        # It failed before any reading had shown where it was.
        cards = tuple(attempt.node.cards.values())
    used = [card for card in cards if course.card_peaks.get(card) or card in course.picked]
    suspects = [card for card in cards if card.id in named] or (used if course.picked else cards)
    return min(suspects or cards, key=lambda card: card.recent_headroom, default=None)


def _largest_other(attempt: Attempt, card: Pool) -> tuple[int, str]:
    node = attempt.node
    names = {worker: f"what {trial} left behind" for worker, (trial, _) in node.ended.items()}
    names |= {other.worker: other.ticket.trial for other in node.attempts.values()}
    others = [(node.used_by(w, card), name) for w, name in names.items() if w != attempt.worker]
    others += [(holder.used, str(holder)) for holder in card.reading.outsiders]
    return max(others, default=(0, ""))


def _cause(attempt: Attempt, kind: Kind, pool: Pool | None, fate: Fate, *, by_loss: bool) -> str:
    if not by_loss:
        where = ""
        if pool is not None and kind == "gpu":
            held, holder = _largest_other(attempt, pool)
            where = f"on {pool.reading.label}"
            where += f", where {holder} held {format_bytes(held)}, " if held else " "
        return attempt.reason or f"{where}it ran out of {_NAMES[kind]}"
    seen = attempt.course.began and fate != "unseen"
    return f"its node was lost {'near its memory limit' if seen else 'between two readings'}"


def _in_a_dip(attempt: Attempt, pool: Pool, bound: int) -> bool:
    """The guard goes by the kernel's own figure, so where it evicted shows how much there was."""
    return pool.has_dipped or (attempt.sent_back and bound < DIP * pool.room - pool.reserve // 2)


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
    if pool.kind == "host":
        return _kernel_killed(attempt, now) or pool.recently_tight
    # A card refuses a large request while some of it is still free.
    nearly_full = pool.recent_headroom < (1 - policy.near_share) * pool.capacity
    by_others = attempt.course.peak("gpu") < policy.near_share * pool.room
    return pool.recently_tight or (nearly_full and by_others and error is not None)


def _was_near(node: Node, policy: Policy) -> bool:
    """By what its trials held or were still expected to take. Nothing kills at `host.limit`."""
    reading = node.host.reading
    unspent = sum(
        max(attempt.forecasts["host"].upper - used, 0)
        for attempt in node.admitted
        if (used := node.used_by(attempt.worker, node.host))
    )
    return reading.ours + unspent > policy.near_share * (reading.free + reading.ours)
