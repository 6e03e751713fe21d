"""All that can happen to a sweep. `Machine.handle` takes each, and gives instructions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tune_headroom.core.evidence import Fate
from tune_headroom.core.knowledge import Lesson
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.readings import Kind, NodeReading
from tune_headroom.core.state import Attempt, Demand, Record
from tune_headroom.estimate import Settings

Outcome = Literal[
    "complete", "stopped", "interrupted", "error", "memory", "disturbed", "paused", "withdrawn"
]


@dataclass(frozen=True, slots=True)
class Queued:
    """A trial wants to run: for the first time, or again with its config as it now is."""

    trial: str
    settings: Settings
    demand: Demand = field(default_factory=Demand)
    hints: Mapping[Kind, int] = field(default_factory=dict)
    record: Record | None = None
    iteration: int = 0
    identity: str = ""


@dataclass(frozen=True, slots=True)
class DemandChanged:
    """Nodes have come or gone, and with them the places that a queued trial could take."""

    trial: str
    demand: Demand


@dataclass(frozen=True, slots=True)
class Reported:
    """A trial has told of its peaks: in a report, or as its function returned."""

    trial: str
    worked: float
    peaks: Mapping[Kind, int]
    is_report: bool = True


@dataclass(frozen=True, slots=True)
class TookUp:
    """A trial that runs again has shown how many of its earlier reports stand."""

    trial: str
    iteration: int


@dataclass(frozen=True, slots=True)
class Failed:
    """With a verdict the attempt is over. Without one the failure is the user's."""

    trial: str
    error: OutOfMemory | None
    fate: Fate
    text: str = ""


@dataclass(frozen=True, slots=True)
class Ended:
    """A trial's attempt is over, or its wait. Its memory stays charged until it is back."""

    trial: str
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Forgotten:
    """A trial has ended for good."""

    trial: str


@dataclass(frozen=True, slots=True)
class Unplaced:
    """Ray has given the node's resources, or the cards, that a trial was to have to another job."""

    trial: str
    what: Literal["node", "cards"]


@dataclass(frozen=True, slots=True)
class ActorFreed:
    """The actor of an attempt that has ended could run another trial."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class ActorsUnwanted:
    """No trial is left for the idle actors."""


@dataclass(frozen=True, slots=True)
class NodeRead:
    node: str
    resources: Mapping[str, float]
    reading: NodeReading
    taken_at: float


@dataclass(frozen=True, slots=True)
class NodeLost:
    """Its attempts stay until their trials are seen to fail."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeResting:
    """It is not read for now, so no trial waits for it."""

    node: str


@dataclass(frozen=True, slots=True)
class HostMayCome:
    """The capacity of a host that an autoscaler, or a new driver, could yet give."""

    capacity: int


@dataclass(frozen=True, slots=True)
class InputsWeighed:
    """The bytes of the objects that every trial is handed."""

    size: int


@dataclass(frozen=True, slots=True)
class Recalled:
    """A trial of an earlier run."""

    trial: str
    settings: Settings
    lesson: Lesson


@dataclass(frozen=True, slots=True)
class Tick:
    """Time to plan."""


Event = (
    Queued
    | DemandChanged
    | Reported
    | TookUp
    | Failed
    | Ended
    | Forgotten
    | Unplaced
    | ActorFreed
    | ActorsUnwanted
    | NodeRead
    | NodeLost
    | NodeResting
    | HostMayCome
    | InputsWeighed
    | Recalled
    | Tick
)


@dataclass(frozen=True, slots=True)
class Conclusion:
    """An instruction to record how an attempt ended."""

    attempt: Attempt
    outcome: Outcome
    lesson: Lesson


@dataclass(frozen=True, slots=True)
class Fault:
    """An instruction to tell that forecasts have failed, and are no longer used."""

    error: Exception
