"""Whether a node should start another actor now, room for its trial aside."""

from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Node, Ticket
from tune_headroom.core.outlook import Fit, Outlook
from tune_headroom.core.policy import Policy
from tune_headroom.core.spanning import Spanning


class Pacing:
    def __init__(
        self,
        node: Node,
        outlook: Outlook,
        knowledge: Knowledge,
        policy: Policy,
        spanning: Spanning,
        *,
        reuse: bool,
    ) -> None:
        self._node = node
        self._outlook = outlook
        self._knowledge = knowledge
        self._policy = policy
        self._spanning = spanning
        self._reuse = reuse

    def has_slot(self, ticket: Ticket) -> bool:
        free = self._node.has_slot(ticket.demand) and self._spanning.has_slot(ticket.demand)
        return free and not self._cores_are_busy() and not self._has_enough_actors()

    def _has_enough_actors(self) -> bool:
        """Reused actors that outnumber the room for trials of the mean size would be retired."""
        node, timer = self._node, self._knowledge.timer
        if not self._reuse or timer.typical is None or timer.typical > 2 * timer.startup:
            return False
        mean = self._knowledge.sizers["host"].mean_waiting
        return (
            len(node.leases) + len(node.spares)
        ) * mean > self._policy.reused_share * node.host.usable()

    def _cores_are_busy(self) -> bool:
        """Actors that start together are all late, and hold memory while they do."""
        node = self._node
        actors = node.resources.get("CPU", 0) * self._knowledge.timer.base
        waits_for_card = any(lease.cards and not lease.go for lease in node.leases.values())
        if actors < self._policy.plenty_share * node.host.usable() and not waits_for_card:
            return False
        starting = sum(a.phase == "starting" and not a.reused for a in node.leases.values())
        return node.cores is not None and starting >= self._policy.starts_per_core * node.cores

    def may_wait_at_gate(self, fit: Fit, *, in_line: bool) -> bool:
        node, base = self._node, self._knowledge.timer.base
        timeline = self._outlook.timelines[node.host]
        # An actor at its gate has no work to lose, so it may wait in the room kept for doubts.
        spare = timeline.kept + node.host.reserve // 4
        if not self._outlook.foresees:
            spare += sum(
                max(lease.claims.get("host", 0) - node.used_by(lease.worker, node.host), 0) // 2
                for lease in node.leases.values()
                if lease.phase == "running"
            )
        if timeline.free[: max(fit.start, 1)].min() + spare < base:
            return False
        if 0 < fit.start <= self._outlook.horizon:
            return True
        waiting = sum(not lease.go for lease in node.leases.values())
        share = self._policy.warm_share if self._outlook.foresees else self._policy.cold_warm_share
        # Each takes one of Ray's slots, which a smaller trial might have used meanwhile.
        if self._outlook.foresees and waiting >= self._policy.most_waiting:
            return False
        if self._outlook.open_ended or not self._knowledge.timer.startup_matters:
            return False
        return in_line and (waiting + 1) * base <= share * timeline.usable
