"""All that a sweep has promised and learned, and the questions that can be asked of it."""

import math
from collections import deque
from collections.abc import Callable, Iterator

from tune_headroom.core.habits import Habits
from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.queue import Queue
from tune_headroom.core.readings import KINDS, Kind
from tune_headroom.core.reuse import Reuse
from tune_headroom.core.state import Attempt, Node, Ticket


class Ledger:
    def __init__(self, policy: Policy, *, reuse: bool, enforce: bool) -> None:
        self.policy = policy
        self.reuse = reuse
        self.enforce = enforce
        self.knowledge = Knowledge(policy)
        self.habits = Habits()
        self.kept = Reuse(self.knowledge)
        self.inputs = 0
        """Bytes that each trial is handed, and may copy. It is 0 again once one has reported."""
        self.queue = Queue()
        self.nodes: dict[str, Node] = {}
        self.tickets: dict[str, Ticket] = {}
        self.spanning: dict[str, Ticket] = {}
        """Those with bundles on other nodes."""
        self.lost: deque[tuple[float, Node]] = deque()
        """Nodes that went lately, and when."""
        self.host_to_come = 0
        self.last_lease = 0
        self.cautious = False
        """One trial runs to a node, and no forecast is made."""
        self.remedied_at = -math.inf
        """When a trial was last held or sent back."""
        self.ended_at = -math.inf
        self.active_at: float | None = None
        """When a trial last ran."""

    def attempt(self, trial: str) -> Attempt | None:
        ticket = self.tickets.get(trial)
        return ticket.attempt if ticket else None

    def attempts(self) -> Iterator[Attempt]:
        return (attempt for node in self.nodes.values() for attempt in node.attempts.values())

    def waiting(self) -> list[str]:
        at_gate = (attempt.ticket for node in self.nodes.values() for attempt in node.waiting)
        return [ticket.trial for ticket in (*at_gate, *self.queue)]

    @property
    def blocked(self) -> list[Node]:
        """The nodes on which a trial waits for memory."""
        return [node for node in self.nodes.values() if node.wait]

    @property
    def wants_suggestion(self) -> bool:
        """Whether to ask a searcher that learns from results for another trial now."""
        at_gates = [len(node.waiting) for node in self.nodes.values()]
        # Trials at one node's gate must not keep another node, such as a new one, idle.
        has_place = sum(at_gates) < self.policy.suggestions_ahead or not all(at_gates)
        has_gap = any(node.has_gap for node in self.nodes.values())
        may_pass = has_gap and len(self.queue) < self.policy.passed_suggestions
        return has_place and (not self.queue or may_pass)

    def largest(self) -> dict[Kind, int]:
        """By kind, the capacity of the largest pool that there is or can be."""
        return self._most(lambda pool: pool.capacity)

    def ceilings(self) -> dict[Kind, int]:
        """The same if all that stands in the pools went too."""
        return self._most(lambda pool: pool.ceiling)

    def _most(self, size: Callable[[Pool], int]) -> dict[Kind, int]:
        """A node that was lost lately counts too: a pod is usually replaced."""
        most = dict.fromkeys(KINDS, 0)
        most["host"] = self.host_to_come
        for node in (*self.nodes.values(), *(node for _, node in self.lost)):
            for pool in node.pools:
                most[pool.kind] = max(most[pool.kind], size(pool))
        return most
