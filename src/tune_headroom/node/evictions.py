"""Ends an evicted trial such that it leaves no lock taken and no file in memory.

The trial is first asked to unwind, which runs its `finally` blocks. It is killed once it has, or
if it grows or takes too long. The helpers that libraries keep for such a death are left to finish.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tune_headroom.node import signals
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.trial.slot import UNWIND_WITHIN_S, Gate, Position

_JANITOR = re.compile(r"resource_tracker import main|torch_shm_manager")
"""Those of multiprocessing, joblib and PyTorch. Each removes shared memory, and then exits."""


@dataclass
class _Eviction:
    deadline: float
    most: int
    """The host bytes that it may hold meanwhile."""
    children_ended: bool = False


class Evictions:
    def __init__(self, workers: Workers, host: str) -> None:
        self._workers = workers
        self._host = host
        self._under_way: dict[Worker, _Eviction] = {}

    def __bool__(self) -> bool:
        return bool(self._under_way)

    def begin(self, worker: Worker, now: float, leeway: int | None) -> None:
        """`leeway` is by how much it may still grow. None if there is no time at all."""
        assert worker.slot is not None
        worker.slot.gate, worker.killed = Gate.EVICTED, True
        if leeway is None or not worker.granted:
            self._kill(worker)
        else:
            most = worker.used[self._host] + leeway
            self._under_way[worker] = _Eviction(now + UNWIND_WITHIN_S, most)

    def tend(self, now: float, *, at_once: bool = False) -> None:
        for worker, eviction in list(self._under_way.items()):
            unwound = worker.slot is None or worker.slot.position == Position.UNWOUND
            over = at_once or unwound or not worker.alive or now >= eviction.deadline
            if not over and (used := worker.used[self._host]) > eviction.most:
                # Its own thread may yet unwind, if it was its children that grew.
                over = eviction.children_ended or not self._kill_children(worker)
                eviction.children_ended, eviction.most = True, used
            if over:
                self._kill(worker)

    def _kill_children(self, worker: Worker) -> bool:
        actor = worker.slot.pid if worker.slot else None
        children = [process for process in self._doomed(worker) if process.pid != actor]
        signals.kill(children)
        return bool(children)

    def _kill(self, worker: Worker) -> None:
        self._under_way.pop(worker, None)
        # The actor last: Ray ends its whole process group soon after.
        signals.kill(reversed(self._doomed(worker)))

    def _doomed(self, worker: Worker) -> list[psutil.Process]:
        return [p for p in self._workers.signalable(worker) if not _is_janitor(p)]


def _is_janitor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(_JANITOR.search(" ".join(process.cmdline())))
    return False
