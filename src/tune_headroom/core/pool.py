"""A pool as the driver sees it: its last reading, and how much of it outsiders have taken."""

from collections import deque

from tune_headroom.core.holder import Holder
from tune_headroom.core.readings import PoolReading
from tune_headroom.units import MiB

DIP = 0.97
"""Room below this share of what there was counts as a passing dip."""
LARGER = 1.05
"""Two readings of one pool's capacity differ by less than this factor."""
_STANDING_SHARE = 0.25
"""A program that was there before the sweep and holds less, like a desktop, may never leave."""
_RECENT_S = 3.0
_SETTLING_S = 5.0
_UNNAMED_LOSS_KEPT_S = 600.0


class Pool:
    def __init__(self, reading: PoolReading, now: float) -> None:
        self.id = reading.id
        self.kind = reading.kind
        self.reading = reading
        self.capacity = reading.room
        """What the sweep would have with the pool to itself."""
        self.ceiling = reading.room
        """The same if the standing programs and the files in memory went too."""
        self.neighbours: list[Holder] = []
        """The outsiders who account for the gap between room and capacity."""
        self.unavailable_until = 0.0
        """Ray has given this card to someone else."""
        self._first_seen = now
        self._at_first = {holder.pid: holder.used for holder in reading.outsiders}
        self._best: tuple[float, int] = (now, 0)
        self._overhead = 0
        self._recent: deque[tuple[float, int, int]] = deque()
        self.update(reading, 0, now)

    def update(self, reading: PoolReading, overhead: int, now: float) -> None:
        """`overhead` is what the sweep's driver and fork servers hold. No outsider took it."""
        if reading.limit != self.reading.limit:
            self._best = (now, 0)
        overhead += sum(holder.used for holder in reading.outsiders if holder.is_driver)
        self.reading, self._overhead = reading, overhead
        room = reading.free + reading.ours
        strangers = [holder for holder in reading.outsiders if not holder.is_driver]
        taken = [(holder, self._taken_by(holder, room)) for holder in strangers]
        self.neighbours = [holder for holder, count in taken if count > 0]
        named = room + sum(count for _, count in taken)

        least_room = reading.room if reading.least_room is None else reading.least_room
        least = reading.headroom if reading.least_headroom is None else reading.least_headroom
        self._recent.append((now, least_room, least))
        while self._recent[0][0] < now - _RECENT_S:
            self._recent.popleft()
        self.capacity = reading.capped(max(named, self._before_unnamed_loss(room, overhead, now)))
        most = room + sum(holder.used for holder in self.others)
        self.ceiling = max(reading.capped(most), self.capacity)

    @property
    def others(self) -> list[Holder]:
        """All that holds memory outside the sweep, largest first."""
        files = self.reading.files
        holders = [holder for holder in self.reading.outsiders if not holder.is_driver]
        holders += [Holder("files on tmpfs", None, files, files)] if files else []
        return sorted(holders, key=lambda holder: -holder.used)

    @property
    def driver(self) -> Holder | None:
        """On a card. What it holds there is no part of the capacity."""
        return next((holder for holder in self.reading.outsiders if holder.is_driver), None)

    def _taken_by(self, holder: Holder, room: int) -> int:
        """A desktop's or a server's standing programs never leave, so no trial waits for them."""
        if holder.used >= _STANDING_SHARE * (room + holder.used):
            return holder.used
        gained = holder.used - self._at_first.get(holder.pid, 0)
        return gained if gained > 0.05 * room else 0

    def _before_unnamed_loss(self, room: int, overhead: int, now: float) -> int:
        """Room can also go to what no visible process owns, such as another container."""
        seen_at, best = self._best
        if now - self._first_seen < _SETTLING_S:
            return room
        if self.recent_room + overhead >= best or now - seen_at > _UNNAMED_LOSS_KEPT_S:
            self._best = (now, self.recent_room + overhead)
            return room
        return best - overhead if room < 0.75 * (best - overhead) else room

    @property
    def room(self) -> int:
        return self.reading.room

    @property
    def reserve(self) -> int:
        """A reserve as large as the room would keep even a lone trial out."""
        return min(self.reading.reserve, int(0.9 * max(self.room, 0)))

    @property
    def rebound(self) -> int:
        """What outsiders have given back lately, and may want again."""
        return sum(max(holder.recent_peak - holder.used, 0) for holder in self.reading.outsiders)

    def usable(self, *, lone: bool = False) -> int:
        """What reservations may add up to.

        On a host one trial may run in an outsider's gap, since the guard can evict it in time.
        """
        reading = self.reading
        spoken_for = reading.promised + (0 if lone and self.kind == "host" else self.rebound)
        return max(reading.capped(reading.free + reading.ours - spoken_for) - self.reserve, 0)

    def is_whole(self, room: int) -> bool:
        """Whether `room` is the pool's capacity, give or take the noise in a reading."""
        exact = self.capacity == self.reading.cap or self.kind == "gpu"
        return room >= self.capacity - (0 if exact else 64 * MiB) - 0.05 * self.capacity

    @property
    def crowded(self) -> bool:
        return not self.is_whole(self.usable(lone=True) + self.reserve)

    @property
    def has_dipped(self) -> bool:
        """Its room is below what it was lately, as while the kernel sits on freed pages."""
        return self.recent_room < DIP * self.reading.capped(self._best[1] - self._overhead)

    @property
    def recent_room(self) -> int:
        return min(room for _, room, _ in self._recent)

    @property
    def recent_headroom(self) -> int:
        return min(headroom for _, _, headroom in self._recent)

    @property
    def recently_tight(self) -> bool:
        return self.recent_headroom < self.reading.reserve // 2
