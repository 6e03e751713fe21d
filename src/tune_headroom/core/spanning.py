"""Trials whose other bundles run on other nodes, where Ray places them and no guard holds them.

Each is expected to take, on any other node, the most that one has so far.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.state import Attempt, Demand, Node, Ticket, covers
from tune_headroom.units import format_bytes

_MARGIN = 1.1


def attempts(ledger: Ledger) -> Iterator[Attempt]:
    return (ticket.attempt for ticket in ledger.spanning.values() if ticket.attempt)


def _need(ledger: Ledger) -> int:
    return int((ledger.knowledge.elsewhere or 0) * _MARGIN)


def awaited(ledger: Ledger, node: Node) -> int:
    """Host bytes that other nodes' trials may yet take on this one."""
    return sum(
        max(_need(ledger) - node.used_by(attempt.worker, node.host), 0)
        for attempt in attempts(ledger)
        # Until a trial has reported, its other bundles could turn up anywhere.
        if attempt.node.id != node.id
        and (attempt.worker in node.workers or not attempt.course.reports)
    )


def has_slot(ledger: Ledger, demand: Demand) -> bool:
    """Ray's resources, over the whole cluster."""
    if not ledger.spanning:
        return True
    left: Counter[str] = Counter()
    held = [taken for node in ledger.nodes.values() for taken, _ in node.holders()]
    for node in ledger.nodes.values():
        left.update(node.resources)
    for taken in held:
        left.subtract(taken.in_all)
    # With nothing held it is for Ray to say, since more nodes may come.
    return not held or covers(left, demand.in_all)


def why_not(
    ledger: Ledger, ticket: Ticket, home: Node, launched: Collection[Ticket]
) -> Decision | None:
    """Why a trial may not start on `home`, beside those `launched` in this round."""
    if not ledger.spanning:
        return None
    reason, need = _obstacle(ledger, ticket, home, launched), _need(ledger)
    return Decision("wait", ticket.trial, reason, need, home.host.id) if reason else None


def _obstacle(
    ledger: Ledger, ticket: Ticket, home: Node, launched: Collection[Ticket]
) -> str | None:
    due = (
        t for t in ledger.spanning.values() if t.record.alone and (t.attempt or t in ledger.queue)
    )
    solo = min(due, key=lambda other: (not other.attempt, other.position), default=None)
    if solo is not None and solo is not ticket:
        return f"{solo.trial} is to run alone, after failing for memory"
    if not ticket.demand.elsewhere or not (launched or any(ledger.attempts())):
        return None
    if solo is ticket:
        return "it is to run alone, after failing for memory"
    if any(other.demand.elsewhere for other in launched):
        return "the other bundles of the trial before it have yet to be placed"
    if ledger.knowledge.elsewhere is None and any(attempts(ledger)):
        return "no trial has yet shown what its bundles take on other nodes"
    for node in ledger.nodes.values():
        if node.id != home.id and (free := _unreserved(ledger, node)) < _need(ledger):
            return (
                f"its other bundles need {format_bytes(_need(ledger))} of host memory, and "
                f"{format_bytes(max(free, 0))} is unreserved on a node that Ray may give them"
            )
    return None


def _unreserved(ledger: Ledger, node: Node) -> int:
    unspent = sum(
        max(attempt.expected("host") - node.used_by(attempt.worker, node.host), 0)
        for attempt in node.attempts.values()
    )
    return node.host.usable() - node.host.reading.ours - unspent - awaited(ledger, node)
