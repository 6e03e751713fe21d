"""Trials whose other bundles run on other nodes, where Ray places them and no guard holds them."""

from collections import Counter
from collections.abc import Mapping

from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Demand, Lease, Node, Ticket, covers
from tune_headroom.units import format_bytes

_MARGIN = 1.1


class Spanning:
    """Expects each such trial to take, on any other node, the most that one has so far."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._leases: dict[int, Lease] = {}
        self._most = 0
        self._measured = False
        self._solo: set[Ticket] = set()
        """They have failed so often that they are to have the cluster to themselves."""

    def queued(self, ticket: Ticket) -> None:
        if ticket.demand.elsewhere and ticket.record.alone:
            self._solo.add(ticket)

    def dequeued(self, ticket: Ticket) -> None:
        if ticket.lease is None:
            self._solo.discard(ticket)
        elif ticket.demand.elsewhere:
            self._leases[ticket.lease.worker] = ticket.lease

    def ended(self, lease: Lease) -> None:
        self._solo.discard(lease.ticket)
        if self._leases.pop(lease.worker, None):
            self._measured |= lease.reports > 0

    def read(self, node: Node, now: float) -> None:
        node.guests = {w for w, lease in self._leases.items() if lease.node is not node}
        for worker, lease in self._leases.items():
            self._measured |= lease.reports > 0
            if worker in node.guests:
                self._most = max(self._most, node.used_by(worker, node.host))
            if any(other is not lease for other in node.leases.values()):
                lease.shared_at["host"] = now

    def awaited(self, node: Node) -> int:
        """Host bytes that other nodes' trials may yet take on this one."""
        return sum(
            max(int(self._most * _MARGIN) - node.used_by(worker, node.host), 0)
            for worker, lease in self._leases.items()
            # Until a trial has reported, its other bundles could turn up anywhere.
            if lease.node is not node and (worker in node.workers or not lease.reports)
        )

    def has_slot(self, demand: Demand) -> bool:
        """Ray's resources, over the whole cluster."""
        if not demand.elsewhere and not self._leases:
            return True
        left: Counter[str] = Counter()
        held = [taken for node in self._nodes.values() for taken, _ in node.holders()]
        for node in self._nodes.values():
            left.update(node.resources)
        for taken in held:
            left.subtract(taken.in_all)
        # With nothing held it is for Ray to say, since more nodes may come.
        return not held or covers(left, demand.in_all)

    def why_not(self, ticket: Ticket, home: Node) -> Decision | None:
        """Why a trial may not start on `home` now, as far as other nodes go."""
        if self._solo and ticket not in self._solo:
            solo = min(self._solo, key=lambda other: other.position)
            reason = f"{solo.trial} is to run alone, after failing for memory"
            return Decision("wait", ticket.trial, reason, 0, home.host.id)
        if not ticket.demand.elsewhere or not any(node.leases for node in self._nodes.values()):
            return None
        need = int(self._most * _MARGIN)
        if ticket in self._solo:
            reason = "it is to run alone, after failing for memory"
            return Decision("wait", ticket.trial, reason, need, home.host.id)
        if self._leases and not self._measured:
            reason = "no trial has yet shown what its bundles take on other nodes"
            return Decision("wait", ticket.trial, reason, 0, home.host.id)
        for node in self._nodes.values():
            if node is not home and (free := self._unreserved(node)) < need:
                reason = (
                    f"its other bundles need {format_bytes(need)} of host memory, and "
                    f"{format_bytes(max(free, 0))} is unreserved on a node that Ray may give them"
                )
                return Decision("wait", ticket.trial, reason, need, home.host.id)
        return None

    def _unreserved(self, node: Node) -> int:
        unspent = sum(
            max(lease.claims.get("host", 0) - node.used_by(lease.worker, node.host), 0)
            for lease in node.leases.values()
        )
        return node.host.usable() - node.host.reading.ours - unspent - self.awaited(node)
