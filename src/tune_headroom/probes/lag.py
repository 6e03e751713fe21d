"""Corrects for freed memory that Linux is slow to count as available."""

from collections import deque

_WINDOW_S = 4.0


class ReleaseLag:
    """Freed pages wait for seconds on per-CPU lists, which serve the next allocation first.

    So the room seems to shrink by hundreds of MiB whenever a trial ends. A fall in the room counts
    as such a lag as far as our own workers have just given that much back.
    """

    def __init__(self) -> None:
        self._ours = 0
        self._released = 0
        self._rooms: deque[tuple[float, int, int]] = deque()

    def update(self, now: float, room: int, ours: int) -> int:
        self._released += max(self._ours - ours, 0)
        self._ours = ours
        self._rooms.append((now, room, self._released))
        while self._rooms[0][0] < now - _WINDOW_S:
            self._rooms.popleft()
        return max(min(then - room, self._released - before) for _, then, before in self._rooms)
