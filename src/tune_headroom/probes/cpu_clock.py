"""The CPU time that this process and its descendants use."""

import time
from contextlib import suppress

import psutil

_DESCENDANTS_EVERY_S = 2.0
"""Finding them takes a pass over every process of the machine."""


class CpuClock:
    def __init__(self) -> None:
        self._own_before = time.process_time()
        self._descendants_before, self._descendants = _of_descendants(), 0.0
        self._looked_at = time.monotonic()

    def seconds(self) -> float:
        """Since it was made."""
        if time.monotonic() - self._looked_at >= _DESCENDANTS_EVERY_S:
            self._looked_at = time.monotonic()
            self._descendants = max(_of_descendants() - self._descendants_before, self._descendants)
        return time.process_time() - self._own_before + self._descendants


def _of_descendants() -> float:
    own = psutil.Process()
    seconds = sum(own.cpu_times()[2:4])
    for process in own.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds
