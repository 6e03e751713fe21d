"""What people do without the plugin. Both rivals retry a killed trial until it finishes."""

import itertools
from abc import abstractmethod
from collections import deque

from simulator.actor import Actor, Attempt
from simulator.driver import Driver
from simulator.machine import Machine, News
from simulator.scenario import Job, Scenario
from tune_headroom.core.readings import Kind


class _Rival(Driver):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._queue = deque(scenario.jobs)
        self._serials = itertools.count(1)

    @abstractmethod
    def _admits(self, job: Job, machine: Machine, card: int | None, present: list[Actor]) -> bool:
        """Whether `job` may join the actors that are `present` on the machine."""

    def _begin(self) -> None:
        for machine in self.machines:
            self._fill(machine)

    def _fill(self, machine: Machine) -> None:
        cards = range(len(machine.hardware.cards)) if self.scenario.gpus else [None]
        for job in list(self._queue):
            present = [actor for actor in machine.actors.values() if actor.state != "gone"]
            if machine.lost or len(present) >= machine.hardware.slots:
                return
            if open_ := [card for card in cards if self._admits(job, machine, card, present)]:
                self._queue.remove(job)
                machine.spawn(next(self._serials), self._attempt(job), open_[0], gate_open=True)

    def _reported(self, machine: Machine, attempt: Attempt) -> None:
        pass

    def _ended(self, machine: Machine, actor: Actor, *, complete: bool) -> None:
        if self.scenario.reuse and self._queue:
            others = [a for a in machine.actors.values() if a.state != "gone" and a is not actor]
            if self._admits(self._queue[0], machine, actor.card, others):
                machine.idle(actor)
                machine.reset(actor, self._attempt(self._queue.popleft()), gate_open=True)
                self._fill(machine)
                return
        machine.stop(actor)
        self.clock.after(self.scenario.lags.release, lambda: self._fill(machine))

    def _failed(self, machine: Machine, actor: Actor, news: News) -> None:
        self._queue.appendleft(actor.attempt.job)
        self._begin()


class FixedCap(_Rival):
    """At most `cap` trials to a node, or to a card if they use one."""

    def __init__(self, scenario: Scenario, cap: int) -> None:
        super().__init__(scenario)
        self._cap = cap

    def _admits(self, job: Job, machine: Machine, card: int | None, present: list[Actor]) -> bool:
        return sum(actor.card == card for actor in present) < self._cap


class Oracle(_Rival):
    """Each trial's true peak is reserved, from the request for its actor until its end."""

    def _admits(self, job: Job, machine: Machine, card: int | None, present: list[Actor]) -> bool:
        def total(kind: Kind, actors: list[Actor]) -> int:
            return job.peak(kind) + sum(actor.attempt.job.peak(kind) for actor in actors)

        if total("host", present) + self.scenario.actor * (len(present) + 1) > machine.size():
            return False
        sharing = [actor for actor in present if actor.card == card]
        share = self.scenario.gpus * (len(sharing) + 1)
        return card is None or (share <= 1 and total("gpu", sharing) <= machine.size(card))
