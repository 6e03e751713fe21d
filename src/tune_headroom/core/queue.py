"""The trials that wait, in the order in which they came. One that runs again keeps its place."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from tune_headroom.core.state import Ticket


def _position(ticket: Ticket) -> int:
    return ticket.position


class Queue:
    def __init__(self) -> None:
        self._tickets: list[Ticket] = []
        self.arrivals = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._tickets)

    def __contains__(self, ticket: Ticket) -> bool:
        index = bisect_left(self._tickets, ticket.position, key=_position)
        return self._tickets[index : index + 1] == [ticket]

    def add(self, ticket: Ticket) -> None:
        if ticket not in self:
            insort(self._tickets, ticket, key=_position)
            self.arrivals += 1

    def remove(self, ticket: Ticket) -> None:
        if ticket in self:
            del self._tickets[bisect_left(self._tickets, ticket.position, key=_position)]

    def front(self, count: int) -> list[Ticket]:
        return self._tickets[:count]
