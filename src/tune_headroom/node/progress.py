"""Whether a trial is getting anywhere. That is a report, a step, CPU time, I/O or growth."""

from collections.abc import Callable

from tune_headroom.probes.processes import Effort
from tune_headroom.units import KiB, MiB

_LOOK_EVERY_S = 1.0
_LOOK_WHILE_WORKING_S = 3.0
_BUSY_SHARE = 0.06
"""Of a core. Ray's threads in a worker that polls a lock take 2%, or twice that on a slow host."""
_BUSY_IO_PER_S = 64 * KiB
_GROWTH = 4 * MiB
_LEAST_PATIENCE_S = 5.0
_PATIENCE_PER_REST = 2.0
_LATE_AFTER_GAPS = 3.0


class Progress:
    """Of one attempt. Times are its own working seconds, which stand still while it is held."""

    def __init__(self) -> None:
        self._worked = self._moved_at = self._reported_at = self._looked_at = 0.0
        self._longest_rest = self._longest_gap = self._stepped_at = 0.0
        self._effort: Effort | None = None
        self._used = 0

    @property
    def idle(self) -> float:
        """As of the last look at its effort."""
        return max(self._looked_at - self._moved_at, 0.0)

    @property
    def stalled(self) -> bool:
        return self.idle > max(_LEAST_PATIENCE_S, _PATIENCE_PER_REST * self._longest_rest)

    @property
    def overdue(self) -> float:
        due = max(self._reported_at + _LATE_AFTER_GAPS * self._longest_gap, self._stepped_at)
        return max(self._worked - due, 0.0)

    def note_step(self, stepped_at: float) -> None:
        if stepped_at > self._stepped_at:
            self._stepped_at = stepped_at
            self._signal()

    def note(
        self, worked: float, reported_at: float, used: int, effort: Callable[[], Effort]
    ) -> None:
        """`effort` is costly, so it is read only of a trial that shows no other sign."""
        self._worked = worked
        if reported_at > self._reported_at:
            self._longest_gap = max(self._longest_gap, reported_at - self._reported_at)
            self._reported_at = reported_at
            self._signal()
        elif abs(used - self._used) >= _GROWTH:
            self._used = used
            self._signal()
        working = self._effort is not None and not self.idle
        seconds = worked - self._looked_at
        if seconds >= (_LOOK_WHILE_WORKING_S if working else _LOOK_EVERY_S):
            before, self._effort = self._effort, effort()
            if before is not None and _is_work(before, self._effort, seconds):
                self._move()
            self._looked_at = worked

    def _signal(self) -> None:
        self._move()
        self._effort, self._looked_at = None, self._worked

    def _move(self) -> None:
        self._longest_rest = max(self._longest_rest, self.idle)
        self._moved_at = self._worked


def _is_work(before: Effort, after: Effort, seconds: float) -> bool:
    """The totals fall when a process ends, which is a sign of life too."""
    return (
        abs(after.cpu_seconds - before.cpu_seconds) > _BUSY_SHARE * seconds
        or abs(after.io_bytes - before.io_bytes) > _BUSY_IO_PER_S * seconds
    )
