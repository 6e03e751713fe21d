"""One simulated actor process, and the trial that it runs."""

import math
from dataclasses import dataclass, field
from typing import Literal

from simulator.scenario import Job, Lags, Step

State = Literal[
    "launching", "starting", "resetting", "gated", "working", "asking", "between", "idle", "gone"
]
"""It is `between` two reports while its gate is closed, and `gone` until its memory is back."""


@dataclass(slots=True, eq=False)
class Attempt:
    job: Job
    lease: int = 0
    step: int = 0
    reports: int = 0
    """Earlier attempts' count too, where it took up from a checkpoint."""
    worked: float = 0.0
    """Seconds since its gate opened, less those held."""
    unsaved: float = 0.0
    """Seconds of its steps that a restart would repeat."""
    saved_at: float = 0.0
    started: bool = False
    peak: int = 0
    gpu_peak: int = 0
    optimizer_steps: float = 0.0
    stepped_at: float = 0.0
    allowance: int | None = None
    """Of its card, once it has asked."""
    usual: int = 0
    parked: int = 0
    to_park: bool = False
    is_parked: bool = False
    waits: bool = False


@dataclass(slots=True, eq=False)
class Actor:
    id: int
    attempt: Attempt
    card: int | None
    state: State
    left: float
    """Seconds of what it is doing, or CPU seconds while it starts."""
    host: float = 0.0
    target: float = 0.0
    """The host bytes that it is growing to."""
    gpu: int = 0
    gate_open: bool = False
    suspended: bool = False
    leftover: list[tuple[int, float]] = field(default_factory=list)

    @property
    def step(self) -> Step:
        return self.attempt.job.steps[self.attempt.step]

    @property
    def touching(self) -> bool:
        return self.state == "working" and self.host < self.target

    @property
    def cores(self) -> float:
        """What it would keep busy."""
        if self.suspended or self.state not in ("starting", "working"):
            return 0.0
        return 1.0 if self.state == "starting" or self.touching else self.attempt.job.cores

    def growth(self, speed: float, touch_rate: float) -> float:
        """Bytes a second, with `speed` of a core."""
        if self.suspended or self.host >= self.target:
            return 0.0
        if self.state == "starting":
            return speed * (self.target - self.host) / max(self.left, 1e-9)
        return speed * touch_rate if self.state == "working" else 0.0

    @property
    def trains(self) -> bool:
        return self.state in ("working", "asking") and self.step.parked > 0

    def until_change(self, speed: float, lags: Lags) -> float:
        if self.suspended or self.state in ("gated", "asking", "between", "idle"):
            return math.inf
        if self.touching:
            return (self.target - self.host) / lags.touch_rate / speed
        if self.attempt.to_park and self.trains:
            step_ends = (1 - self.attempt.optimizer_steps % 1) * lags.optimizer_step
            return min(self.left, step_ends) / speed
        return self.left / speed

    def advance(self, seconds: float, speed: float, lags: Lags) -> None:
        if self.suspended:
            return
        touching = self.touching
        if self.host < self.target:
            grown = self.host + self.growth(speed, lags.touch_rate) * seconds
            self.host = self.target if grown > self.target - 1024 else grown
        if not touching:
            self.left -= speed * seconds
        if self.state == "working":
            attempt = self.attempt
            attempt.worked += seconds
            attempt.unsaved += 0.0 if touching else speed * seconds
            attempt.peak = max(attempt.peak, int(self.host))
            if self.trains and not touching:
                attempt.optimizer_steps += speed * seconds / lags.optimizer_step + 1e-9
                since = attempt.optimizer_steps % 1 * lags.optimizer_step / speed
                attempt.stepped_at, attempt.parked = attempt.worked - since, self.step.parked
