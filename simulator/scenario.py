"""What is simulated: trials, machines, delays and mishaps. Sizes are bytes and times seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tune_headroom.core.readings import Kind
from tune_headroom.estimate import Settings
from tune_headroom.units import MiB


class Step(NamedTuple):
    """A trial moves to these sizes, on top of its actor's own, and then works for `seconds`."""

    seconds: float
    host: int = 0
    gpu: int = 0
    reports: bool = True
    parked: int = 0
    """What it keeps of its card between optimizer steps. With none it is not training."""


@dataclass(frozen=True, slots=True)
class Job:
    """One trial, as it would run with a machine to itself."""

    name: str
    settings: Settings
    steps: Sequence[Step]
    loss: float = 0.0
    hints: Mapping[Kind, int] = field(default_factory=dict)
    leftover: tuple[int, float] = (0, 0.0)
    """Host bytes that outlive its actor, and for how long."""
    cores: float = 0.0
    """What it keeps busy. With none it waits, as on a card."""
    model: str = ""
    """Its key in `Scenario.slowdowns`."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def peak(self, kind: Kind) -> int:
        return max(step.host if kind == "host" else step.gpu for step in self.steps)


@dataclass(frozen=True, slots=True)
class Hardware:
    room: int
    """Host bytes between idle use and the line at which Ray kills."""
    slots: int = 16
    """Ray's logical CPUs. A trial takes one."""
    cores: int = 2
    cards: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Lags:
    launch: float = 0.3
    """From asking for an actor until its process runs."""
    startup_cpu: float = 0.8
    """CPU seconds from then until it is at its gate."""
    jitter: float = 0.15
    """Start-up costs differ by up to this share either way."""
    reset: float = 0.15
    """For a reused actor to take up its next trial."""
    touch_rate: float = 400 * MiB
    """Bytes a second that one core faults in."""
    sample: float = 0.02
    """Between the agent's looks while memory moves."""
    message: float = 0.03
    """From a node to the driver."""
    busy_sync: float = 0.1
    calm_sync: float = 0.25
    release: float = 0.3
    """From a trial's end until its actor's memory is back."""
    kill: float = 0.05
    """The same for an actor that is killed."""
    optimizer_step: float = 0.5
    monitor: float = 0.1
    """How long use stays over the line before Ray's monitor kills."""


@dataclass(frozen=True, slots=True)
class Outsider:
    """Someone else's process, which holds each of `sizes` from its time on."""

    sizes: Sequence[tuple[float, int]]
    node: int = 0
    card: int | None = None


@dataclass(frozen=True, slots=True)
class Fault:
    at: float
    what: Literal["agent", "node", "stall", "driver"]
    """An agent or a node is lost. The driver stalls, or is interrupted and restores the sweep."""
    node: int = 0


@dataclass(frozen=True, kw_only=True)
class Scenario:
    jobs: Sequence[Job]
    nodes: Sequence[Hardware]
    lags: Lags = field(default_factory=Lags)
    actor: int = 35 * MiB
    """What an actor holds before its trial has run."""
    gpus: float = 0.0
    """The share of a card that each trial asks for."""
    hooked: bool = False
    """Its allocations on a card can be made to ask first, as PyTorch's can."""
    slowdowns: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By how much of its time a model's step grows beside another on its card."""
    reuse: bool = False
    checkpoints: bool = False
    learning: bool = False
    """The searcher learns from results, so it is asked as late as can be."""
    rungs: tuple[int, ...] = ()
    """Reports after which the worse half is stopped."""
    outsiders: Sequence[Outsider] = ()
    faults: Sequence[Fault] = ()
    seed: int = 0
