"""Ends what a trial left behind, once it is idle and in another trial's way."""

from dataclasses import dataclass

import psutil

from tune_headroom.core.readings import GuardEvent
from tune_headroom.node import signals
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.probes.processes import Effort
from tune_headroom.units import format_bytes, format_seconds

IDLE_S = 60.0
_GRACE_S = 10.0
_LOOK_EVERY_S = 1.0


@dataclass
class _Vigil:
    activity: Effort | None
    active_at: float
    asked_at: float | None = None


class Leftovers:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._vigils: dict[int, _Vigil] = {}
        self._unclaimed: set[psutil.Process] = set()
        self._looked_at = 0.0

    def _end_unclaimed(self, ended: list[Worker]) -> None:
        """At a second look: Ray waits a minute for a worker that dies before it has registered."""
        unclaimed = {process for worker in ended for process in self._workers.unclaimed(worker)}
        signals.kill(unclaimed & self._unclaimed)
        self._unclaimed = unclaimed

    def tend(self, now: float, ended: list[Worker], wanted: dict[str, int]) -> list[GuardEvent]:
        """`wanted` has the pools in which a trial waits for room."""
        if now - self._looked_at < _LOOK_EVERY_S:
            return []
        self._looked_at = now
        self._end_unclaimed(ended)
        orphaned = [worker for worker in ended if not worker.alive]
        self._vigils = {w.id: self._vigils.get(w.id) or _Vigil(None, now) for w in orphaned}
        events = []
        for worker in orphaned:
            vigil, activity = self._vigils[worker.id], self._workers.trees.effort(worker.key)
            processes = self._workers.signalable(worker)
            if activity != vigil.activity:
                vigil.activity, vigil.active_at = activity, now
            held = sum(worker.used.get(pool, 0) for pool in wanted)
            if vigil.asked_at is not None:
                if now - max(vigil.asked_at, vigil.active_at) > _GRACE_S:
                    signals.kill(processes)
            elif processes and held and now - vigil.active_at >= IDLE_S:
                vigil.asked_at = now
                signals.terminate(processes)
                pids = ", ".join(str(process.pid) for process in processes)
                reason = (
                    f"its leftover processes ({pids}) hold {format_bytes(held)} that another "
                    f"trial waits for, and have been idle for {format_seconds(IDLE_S)}"
                )
                events.append(GuardEvent("terminate", worker.lease, worker.id, held, reason))
        return events
