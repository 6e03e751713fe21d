"""Whom the guard evicts: those that lose least work for each byte."""

from collections.abc import Sequence

from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Occupant, Pressure, Remedy

_DEARER_PER_FAILURE = 4
_DEARER_IF_PROTECTED = 100


def _cost(occupant: Occupant) -> float:
    order = occupant.order
    worth = _DEARER_PER_FAILURE**order.failures * (_DEARER_IF_PROTECTED if order.protected else 1)
    return float(occupant.worker.unsaved * worth)


def choose(occupants: Sequence[Occupant], first: Occupant | None, short: int) -> list[Occupant]:
    """The trial that is `first` in order stays, unless others would lose far more than it."""
    others = [occupant for occupant in occupants if occupant is not first]
    if first is not None and not others:
        return [first] if short > 0 else []
    chosen = []
    for victim in sorted(others, key=lambda o: (_cost(o) / max(o.used, 1), -o.used)):
        if short <= 0:
            break
        chosen.append(victim)
        short -= victim.used
    if first is not None and sum(map(_cost, chosen)) > 2 * _cost(first):
        return [first]
    return chosen


def patience(held: Sequence[Occupant], policy: Policy) -> float:
    """How long they wait on a trial that shows no progress, but may be spinning on a lock."""
    return max(2 * policy.patience_s, 10 * min(occupant.worker.unsaved for occupant in held))


def blame_stalled(free: Sequence[Occupant]) -> list[Remedy]:
    reason = "it has stood still while another was held, and may be waiting for that one"
    return [Remedy("turn", o.lease, reason) for o in free if o.worker.stalled][:1]


def send_back(victim: Occupant, pressure: Pressure) -> Remedy:
    reason = f"the limit was at hand ({pressure.describe()})"
    return Remedy("pause" if victim.is_saved else "evict", victim.lease, reason)
