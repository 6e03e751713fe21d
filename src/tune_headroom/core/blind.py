"""Admission without estimates: one trial to a node, or when only observing, all that Ray allows."""

from collections.abc import Iterator

from tune_headroom.core.admission import NewLease
from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Node, Ticket
from tune_headroom.core.readings import KINDS


def admit(
    node: Node, queue: list[Ticket], new_lease: NewLease, *, enforce: bool
) -> Iterator[Decision]:
    for lease in node.leases.values():
        lease.go = lease.go or not any(other.go for other in node.leases.values())
    for ticket in queue:
        if enforce and (node.leases or node.host.crowded):
            return
        spares = (spare for spare in node.spares.values() if spare.demand == ticket.demand)
        spare = next(spares, None)
        if node.could_run(ticket.demand) and (spare or node.has_slot(ticket.demand)):
            lease = new_lease(ticket, node, spare.cards if spare else (), spare)
            lease.go, lease.alone = True, frozenset(KINDS if enforce else ())
            yield Decision("start", ticket.trial, "sizes are not consulted", 0)
    for spare in node.spares.values() if any(ticket.lease is None for ticket in queue) else ():
        reason = "no waiting trial can use its idle actor"
        yield Decision("retire", spare.trial, reason, 0, worker=spare.worker)
