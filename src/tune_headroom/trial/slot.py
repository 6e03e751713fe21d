"""A few bytes of shared memory between a trial's actor and the agent on its node.

The gate works without Ray and without the driver, so a trial can be held whatever they are doing.
Each field has one writer.
"""

import ctypes
import enum
import mmap
from pathlib import Path

UNWIND_WITHIN_S = 2.0
"""How long an evicted trial has to clean up. Others may be held meanwhile."""
SILENT_AGENT_S = 10.0
"""Nothing waits for an agent that has not been heard of for so long."""
_LATE_STEP = 3


class Position(enum.IntEnum):
    NOT_READY = 0
    BEFORE_START = 1
    WORKING = 2
    BETWEEN_REPORTS = 3
    UNWOUND = 4
    """Its trial was evicted, and has cleaned up after itself."""


class Gate(enum.IntEnum):
    CLOSED = 0
    OPEN = 1
    CANCELLED = 2
    EVICTED = 3


class CardSlot(ctypes.Structure):
    """Sizes are those of the trial's allocator, without its context."""

    _fields_ = (
        # Written by the actor.
        ("wanted", ctypes.c_int64),  # It shares a card, and the guard is on.
        ("hooked", ctypes.c_int64),  # Its allocations have been seen to ask first.
        ("obstacle", ctypes.c_char * 200),  # Why they cannot.
        ("ask", ctypes.c_int64),  # Raised for each, and open until `answer` is the same.
        ("asked", ctypes.c_int64),
        ("holding", ctypes.c_int64),  # It takes no more while an ask is open.
        ("between_steps", ctypes.c_int64),
        ("waiting_since", ctypes.c_double),
        ("waited", ctypes.c_double),
        ("steps", ctypes.c_int64),
        ("stepped_at", ctypes.c_double),  # In working seconds.
        ("step_seconds", ctypes.c_double),
        ("parked", ctypes.c_int64),
        ("usual", ctypes.c_int64),  # 0 until it has warmed up.
        ("peak", ctypes.c_int64),
        ("most_held", ctypes.c_int64),  # Cache and warm-up included. Raised before it allocates.
        # Written by the agent.
        ("attended", ctypes.c_int64),  # Its asks will be answered.
        ("answer", ctypes.c_int64),
        ("allowance", ctypes.c_int64),
        ("to_park", ctypes.c_int64),
        ("context", ctypes.c_int64),
    )

    @property
    def is_asking(self) -> bool:
        return bool(self.ask != self.answer)

    def is_stepping(self, worked: float) -> bool:
        """As opposed to loading or evaluating, when it cannot be parked."""
        return bool(self.steps and worked - self.stepped_at < _LATE_STEP * self.step_seconds + 0.1)


class Slot(ctypes.Structure):
    _fields_ = (
        # Written by the actor.
        ("pid", ctypes.c_int64),
        ("lease", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("started_at", ctypes.c_double),
        ("gate_seconds", ctypes.c_double),
        ("gate_since", ctypes.c_double),
        ("saved_at", ctypes.c_double),  # Working seconds at its last usable checkpoint, or -1.
        ("is_saved", ctypes.c_int64),  # It has done no work since.
        ("reported_at", ctypes.c_double),  # Working seconds at its latest report, or -1.
        ("pausable", ctypes.c_int64),  # It is expected to have a checkpoint at its next report.
        ("epoch", ctypes.c_int64),  # Raised to have the peaks begin again.
        ("gpu_held", ctypes.c_int64),  # By its frameworks' own count, or -1.
        ("gpu_peak_held", ctypes.c_int64),
        ("gpu_peak_needed", ctypes.c_int64),
        ("asked_for_gpu", ctypes.c_int64),
        ("devices", ctypes.c_char * 1024),
        ("given", ctypes.c_char * 1024),  # Ray's ids of its cards. It may see more.
        ("greedy", ctypes.c_char * 256),
        # Written by the agent. All but the heartbeat are of the lease `gate_for`.
        ("gate_for", ctypes.c_int64),
        ("gate", ctypes.c_int64),
        ("heartbeat", ctypes.c_double),
        ("suspended_seconds", ctypes.c_double),
        ("host_base", ctypes.c_int64),
        ("until_eviction", ctypes.c_int64),  # Host bytes left before the guard must end a trial.
        (
            "borrowed",
            ctypes.c_int64,
        ),  # Pages that it shares with the fork server it was forked from.
        ("peaks_epoch", ctypes.c_int64),
        ("host_peak", ctypes.c_int64),
        ("gpu_peak", ctypes.c_int64),
        ("card", CardSlot),
    )

    def worked(self, now: float) -> float:
        if not self.started_at:
            return 0.0
        waiting = now - self.gate_since if self.gate_since else 0.0
        since = self.card.waiting_since
        waiting += self.card.waited + (max(now - since, 0.0) if since else 0.0)
        held = self.gate_seconds + self.suspended_seconds + waiting
        return float(max(now - self.started_at - held, 0.0))


def open_slot(path: Path, *, create: bool = False) -> Slot:
    """The mapping lasts as long as the slot does."""
    if create:
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_bytes(bytes(ctypes.sizeof(Slot)))
        draft.replace(path)
    with path.open("r+b") as file:
        return Slot.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(Slot)))


def slot_path(directory: Path, worker: int) -> Path:
    return directory / f"{worker}.slot"
