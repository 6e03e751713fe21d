"""What the guard looks at, and what it can do."""

from dataclasses import dataclass
from typing import Literal

from tune_headroom.core.readings import Order, WorkerReading
from tune_headroom.units import format_bytes


@dataclass(slots=True, eq=False)
class Occupant:
    """A trial in a pool."""

    lease: int
    used: int
    order: Order
    worker: WorkerReading

    @property
    def started(self) -> bool:
        return self.worker.phase == "running"

    @property
    def is_saved(self) -> bool:
        """Ending it now would lose nothing."""
        return not self.started or (self.worker.between_reports and not self.worker.unsaved)


@dataclass(frozen=True, slots=True)
class Pressure:
    headroom: int
    reserve: int
    returning: int = 0
    """Held by workers that have ended or are idle."""
    dying: int = 0
    """The part of that which is back within moments."""
    crowded: bool = False
    harmless: bool = False
    """The nearest limit is the user's own, and nothing is killed at it."""

    def describe(self) -> str:
        return f"{format_bytes(max(self.headroom, 0))} is free"


@dataclass(frozen=True, slots=True)
class Remedy:
    action: Literal["hold", "suspend", "resume", "release", "turn", "pause", "evict"]
    lease: int
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Answer:
    """To a trial on a card. An allowance below what it asked for is a refusal."""

    lease: int
    allowance: int | None = None
    to_park: bool = False
    waits: bool = False
