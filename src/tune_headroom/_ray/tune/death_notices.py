"""Keeps Ray from printing that a worker has died, perhaps of SIGSEGV, where the guard ended it.

Ray takes any end but its own for a crash. Its own needs time that the guard does not have, and
kills the helpers that remove a trial's shared memory. So each notice waits for a reading of its
node, which tells whose doing it was.
"""

import re
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ray._private import worker as driver

from tune_headroom.core.ledger import Ledger
from tune_headroom.core.readings import NodeReading

_NOTICE = re.compile(r"A worker died or was killed.* Node ID: (\w+) .* Worker PID: (\d+)")
_LONGEST_WAIT_S = 5.0


class DeathNotices:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._evicted: deque[tuple[str, int | None]] = deque(maxlen=1024)
        self._waiting: deque[tuple[float, str, int, Callable[[], None]]] = deque()
        self._open = True
        self._print, driver.print_to_stdstream = driver.print_to_stdstream, self._hear

    def _hear(self, data: dict[str, Any], *args: Any, **options: Any) -> None:
        """On Ray's thread."""
        show = partial(self._print, data, *args, **options)
        notice = self._open and data.get("pid") == "raylet" and _NOTICE.match(data["lines"][0])
        if notice and notice[1] in self._ledger.nodes:
            self._waiting.append((time.monotonic(), notice[1], int(notice[2]), show))
        else:
            show()

    def read(self, node: str, reading: NodeReading) -> None:
        ended = {(node, worker.pid) for worker in reading.workers.values() if worker.evicted}
        self._evicted.extend(key for key in ended if key not in self._evicted)

    def pass_on(self, now: float) -> None:
        while self._waiting:
            heard_at, node_id, pid, show = self._waiting[0]
            node = self._ledger.nodes.get(node_id)
            if node and node.read_at < heard_at and now - heard_at < _LONGEST_WAIT_S:
                return
            self._waiting.popleft()
            if (node_id, pid) not in self._evicted:
                show()

    def close(self) -> None:
        self._open = False
        if driver.print_to_stdstream == self._hear:
            driver.print_to_stdstream = self._print
        self.pass_on(float("inf"))
