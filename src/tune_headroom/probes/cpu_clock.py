"""The CPU time that this process and its descendants use, and how long they wait for a core."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from tune_headroom.probes.kernel_files import read

_DESCENDANTS_EVERY_S = 2.0
"""Finding them takes a pass over every process of the machine."""
_THREADS_EVERY_S = 0.1
_THREADS_EVERY_SHARE = 0.25
"""Of the clock's age."""


class CpuClock:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._own_before = time.process_time()
        self._start_up = self._own_before + _of_fork_server(self._process)
        self._descendants: list[psutil.Process] = []
        self._theirs_before, self._theirs = self._of_descendants(), 0.0
        self._threads_before = self._threads()
        self._busiest = (0, 0)
        self._began = self._descendants_at = self._threads_at = time.monotonic()

    def seconds(self) -> dict[str, float]:
        """Since it was made; and what it took to get there, or would have without a fork."""
        now = time.monotonic()
        if now - self._descendants_at >= _DESCENDANTS_EVERY_S:
            self._descendants_at = now
            self._theirs = max(self._of_descendants() - self._theirs_before, self._theirs)
        if now - self._threads_at >= max(
            _THREADS_EVERY_S, _THREADS_EVERY_SHARE * (now - self._began)
        ):
            self._threads_at = now
            for thread, (ran, queued) in self._threads().items():
                ran_before, queued_before = self._threads_before.get(thread, (0, 0))
                self._busiest = max(self._busiest, (ran - ran_before, queued - queued_before))
        used, (ran, queued) = time.process_time() - self._own_before + self._theirs, self._busiest
        # By the busiest thread alone: an idle one queues at each waking, which delays nothing.
        return {"cpu": used, "cpu_wait": used * queued / max(ran, 1), "cpu_start": self._start_up}

    def _of_descendants(self) -> float:
        self._descendants = self._process.children(recursive=True)
        seconds = sum(self._process.cpu_times()[2:4])
        for process in self._descendants:
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def _threads(self) -> dict[Path, tuple[int, int]]:
        """Nanoseconds on a core, and in the queue for one. Only Linux tells."""
        threads = {}
        children = (Path(f"/proc/{process.pid}") for process in self._descendants)
        for thread in (*Path("/proc/self/task").glob("*"), *children):
            with suppress(ValueError):
                ran, queued, _ = map(int, read(thread / "schedstat").split())
                threads[thread] = (ran, queued)
        return threads


def _of_fork_server(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        if (parent := process.parent()) and "forkserver" in " ".join(parent.cmdline()[:2]):
            return sum(parent.cpu_times()[:2])
    return 0.0
