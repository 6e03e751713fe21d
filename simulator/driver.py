"""What Tune does under every policy: results, early stopping, checkpoints and the tally."""

import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from simulator.actor import Actor, Attempt
from simulator.clock import Clock
from simulator.machine import Machine, News
from simulator.scenario import Fault, Job, Scenario

_GIVE_UP_AFTER = 10
"""Times what the trials would take one by one."""
_MOST_KILLS_PER_TRIAL = 5


@dataclass
class Outcome:
    seconds: float = 0.0
    finished: list[str] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)
    stalled: bool = False
    kills: int = 0
    """By Ray's monitor, or by a full card."""
    mistaken: int = 0
    """Memory failures that were taken for the user's own. Tune would have lost those trials."""
    restarts: int = 0
    faults: int = 0
    useful: float = 0.0
    wasted: float = 0.0
    started_at: dict[str, float] = field(default_factory=dict)

    @property
    def repeated(self) -> float:
        """Work that was thrown away, as a share of the work that counted."""
        return self.wasted / self.useful if self.useful else 0.0


class Driver(ABC):
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.outcome = Outcome()
        self.machines = [
            Machine(f"node{index}", hardware, scenario, self.clock, self._hear)
            for index, hardware in enumerate(scenario.nodes)
        ]
        self._saved: dict[str, tuple[int, int]] = {}
        self._rungs: dict[int, dict[str, float]] = defaultdict(dict)

    def run(self) -> Outcome:
        scenario, clock, outcome = self.scenario, self.clock, self.outcome
        for pid, outsider in enumerate(scenario.outsiders):
            for at, size in outsider.sizes:
                machine = self.machines[outsider.node]
                clock.after(at, partial(machine.host_outsider, pid, outsider, size))
        for fault in scenario.faults:
            clock.after(fault.at, partial(self._suffer, fault))
        clock.after(0, self._begin)
        outsiders_end = max((o.sizes[-1][0] for o in scenario.outsiders), default=0.0)
        limit = outsiders_end + _GIVE_UP_AFTER * sum(job.seconds + 10 for job in scenario.jobs)
        while len(outcome.finished) + len(outcome.too_large) < len(scenario.jobs):
            thrashing = outcome.kills > _MOST_KILLS_PER_TRIAL * len(scenario.jobs)
            if thrashing or not clock.step() or clock.now > limit:
                outcome.stalled = True
                break
        outcome.seconds = clock.now
        return outcome

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _reported(self, machine: Machine, attempt: Attempt) -> None: ...

    @abstractmethod
    def _ended(self, machine: Machine, actor: Actor, *, complete: bool) -> None:
        """The trial is over, and its actor must be kept or stopped."""

    @abstractmethod
    def _failed(self, machine: Machine, actor: Actor, news: News) -> None: ...

    def _suffer(self, fault: Fault) -> None:
        machine = self.machines[fault.node]
        self.outcome.faults += 1
        if fault.what == "node":
            machine.lost = True
            for actor in list(machine.actors.values()):
                if actor.state != "idle":
                    machine.kill(actor, "evicted")

    def _attempt(self, job: Job, lease: int = 0) -> Attempt:
        return Attempt(job, lease, *self._saved.get(job.name, (0, 0)))

    def _hear(self, machine: Machine, actor: Actor, news: News) -> None:
        attempt, outcome = actor.attempt, self.outcome
        name = attempt.job.name
        if attempt.started:
            outcome.started_at.setdefault(name, self.clock.now - attempt.worked)
        if news == "report":
            self._reported(machine, attempt)
            if self.scenario.checkpoints and attempt.step < len(attempt.job.steps):
                self._saved[name] = (attempt.step, attempt.reports)
            if not self._is_pruned(attempt):
                return
        if news in ("report", "done"):
            self._saved.pop(name, None)
            outcome.finished.append(name)
            outcome.useful += sum(step.seconds for step in attempt.job.steps[: attempt.step])
            self._ended(machine, actor, complete=news == "done")
            return
        outcome.kills += news != "evicted"
        outcome.restarts += attempt.started
        outcome.wasted += attempt.unsaved
        self.clock.after(self.scenario.lags.release, partial(self._failed, machine, actor, news))

    def _is_pruned(self, attempt: Attempt) -> bool:
        if attempt.reports not in self.scenario.rungs:
            return False
        losses, job = self._rungs[attempt.reports], attempt.job
        pruned = bool(losses) and job.loss > statistics.median(losses.values())
        losses[job.name] = job.loss
        return pruned
