"""The trials that wait, and the order in which they are offered room."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator

from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Demand, Ticket
from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import Kind

_SORT_AFTER_SHARE = 1 / 8


def _position(ticket: Ticket) -> int:
    return ticket.position


class Line:
    def __init__(self, knowledge: Knowledge, policy: Policy) -> None:
        self.by_size = False
        """Otherwise the searcher's order is kept."""
        self._knowledge = knowledge
        self._policy = policy
        self._tickets: list[Ticket] = []
        self._front: list[Ticket] = []
        self.demands: set[Demand] = set()
        """What the trials at the front ask of Ray."""
        self._sorted_for: object = None
        self._changes = 0
        self._above_pace: dict[Ticket, float] = {}
        self._lead = 0.0
        """Memory x time by which the trials taken so far exceed an even pace."""

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._tickets)

    def add(self, ticket: Ticket) -> None:
        self.remove(ticket)
        insort(self._tickets, ticket, key=_position)
        self._changes += 1
        if ticket is not self._tickets[-1] or ticket.record.is_retry:
            self.invalidate()

    def invalidate(self) -> None:
        self._sorted_for = None

    def remove(self, ticket: Ticket) -> None:
        index = bisect_left(self._tickets, ticket.position, key=_position)
        if self._tickets[index : index + 1] == [ticket]:
            del self._tickets[index]
            self._lead += self._above_pace.pop(ticket, 0.0)
            self._front = [other for other in self._front if other is not ticket]
            self._changes += len(self._tickets) > len(self._front)

    @property
    def is_stale(self) -> bool:
        """A long front is not sorted again for each trial that joins."""
        long = len(self._front) > self._policy.read_ahead // 2
        changed = self._changes > (len(self._front) * _SORT_AFTER_SHARE if long else 0)
        return changed or self._sorted_for != (self._knowledge.version, self.by_size)

    def front(self) -> list[Ticket]:
        """The trials that are looked at, most urgent first."""
        if self.is_stale:
            self._front = self._tickets[: self._policy.read_ahead]
            self.demands = {ticket.demand for ticket in self._front}
            self._knowledge.prepare(self._front)
            if self.by_size and self._front:
                self._front = self._by_size(self._front)
                self._front.sort(key=lambda ticket: not ticket.record.is_retry)
            self._sorted_for, self._changes = (self._knowledge.version, self.by_size), 0
        return self._front

    def _by_size(self, tickets: list[Ticket]) -> list[Ticket]:
        """Largest first, since those pack badly at the end.

        Small trials go in between: left to the end, they would fill Ray's slots, or the cores
        with starting actors, while memory stood idle.
        """
        areas = {ticket: self._area(ticket) for ticket in tickets}
        left = deque(sorted(tickets, key=lambda ticket: -areas[ticket]))
        pace = self._policy.pace * sum(areas.values()) / len(areas)
        self._above_pace = {ticket: area - pace for ticket, area in areas.items()}
        lead = self._lead = min(max(self._lead, -pace), 2 * pace)
        order = []
        while left:
            order.append(left.pop() if lead > pace else left.popleft())
            lead += self._above_pace[order[-1]]
        return order

    def _area(self, ticket: Ticket) -> float:
        kind: Kind = "gpu" if self._knowledge.card_count(ticket) else "host"
        size = self._knowledge.sizers[kind].size(ticket)
        return size.expected * (self._knowledge.timer.duration(ticket) or 1.0) if size else 0.0
