"""Gets back freed pages that the kernel keeps on its lists, and that Ray counts as used.

By itself the kernel returns a few MiB a second for each CPU. It does the same whenever root reads
`stat_refresh`. That changes no setting, but interrupts every CPU of the host, so reads are
rationed, and a container, which shares those CPUs with strangers, makes none.
"""

import math
import threading
from pathlib import Path
from typing import NamedTuple

from tune_headroom.probes.free_lists import unreturned_bytes
from tune_headroom.probes.namespaces import in_container
from tune_headroom.units import MiB

_LEAST_THAT_MATTERS = 16 * MiB
_SHARE_THAT_MATTERS = 1 / 32
_DRAINED_WITHIN_S = 0.25
_RETURNING_FOR_S = 10.0
_RETRY_AFTER_S = 60.0
_READS_PER_ROUND = 8
_ROUNDS_SAVED_UP = 16
_ROUNDS_PER_S = 2.0


class Unreturned(NamedTuple):
    returning: int
    """Bytes that will be back within seconds."""
    imminent: int
    """The part of that which is being drained now."""


NOTHING = Unreturned(0, 0)


class Drain:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._room = math.inf
        self._unreturned = 0
        self._looked_at = self._failed_at = -math.inf
        self._thread: threading.Thread | None = None
        self._ran_out = False
        self._allowed = not in_container(root)
        self._spent_until = -math.inf
        """Each round uses up a stretch of time, and none may run ahead of the clock."""

    def watch(self, now: float, room: int, free: int) -> Unreturned:
        """The lists are costly to read on many CPUs, so it looks only when the room has moved."""
        matters = max(_LEAST_THAT_MATTERS, free * _SHARE_THAT_MATTERS)
        can_drain = self._allowed and now - self._failed_at > _RETRY_AFTER_S
        if abs(room - self._room) >= matters:
            unreturned = unreturned_bytes(self._root)
            self._room, self._looked_at = room, now
            self._unreturned = unreturned if unreturned >= matters else 0
            if self._unreturned and can_drain and not (self._thread and self._thread.is_alive()):
                # A read waits for every CPU, and one that runs a real-time task may never answer.
                self._thread = threading.Thread(target=self._drain, args=[now], daemon=True)
                self._thread.start()
        age = now - self._looked_at
        return Unreturned(
            returning=self._unreturned if age < _RETURNING_FOR_S else 0,
            imminent=self._unreturned
            if age < _DRAINED_WITHIN_S and can_drain and not self._ran_out
            else 0,
        )

    def _drain(self, now: float) -> None:
        self._spent_until = max(self._spent_until, now - _ROUNDS_SAVED_UP / _ROUNDS_PER_S)
        left, self._ran_out = unreturned_bytes(self._root), False
        while left >= _LEAST_THAT_MATTERS // 2:
            if self._spent_until + 1 / _ROUNDS_PER_S > now:
                self._ran_out = True
                return
            self._spent_until += 1 / _ROUNDS_PER_S
            try:
                for _ in range(_READS_PER_ROUND):
                    (self._root / "proc/sys/vm/stat_refresh").read_bytes()
            except OSError:
                self._failed_at = now
                return
            left = unreturned_bytes(self._root)
