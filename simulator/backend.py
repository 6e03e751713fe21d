"""Simulated nodes as the `Backend` of the shipped loop."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from simulator.actor import Actor, Attempt
from simulator.clock import Alarm, Clock
from simulator.driver import Driver
from simulator.machine import Machine, News
from simulator.platform import SimulatedAgent
from simulator.scenario import Fault, Job, Scenario
from tune_headroom.core import events
from tune_headroom.core import machine as core
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Conclusion, Event, NodeRead
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import Kind, Orders
from tune_headroom.core.state import Demand, Record
from tune_headroom.runtime import Runtime

_AGENT_RESTART_S = 2.0
_STALL_S = 5.0
_SYNCS_PER_QUIET_TRIAL = 24
_SYNCS_PER_BUSY_TRIAL = 400
"""The real driver hears of every change within half a second. That would take hours to simulate."""


class _Link:
    """One node's agent and the syncs with it, which thin out while nothing happens."""

    def __init__(
        self,
        machine: Machine,
        scenario: Scenario,
        policy: Policy,
        clock: Clock,
        sync: Callable[["_Link"], None],
    ) -> None:
        self.machine = machine
        self.alarm = Alarm(clock, lambda: sync(self))
        self.synced_at = self.stirred_at = 0.0
        self.replies: deque[NodeRead] = deque()
        mean_seconds = sum(job.seconds for job in scenario.jobs) / len(scenario.jobs)
        self.routine = max(mean_seconds / _SYNCS_PER_BUSY_TRIAL, scenario.lags.calm_sync)
        self.longest_quiet = max(mean_seconds / _SYNCS_PER_QUIET_TRIAL, 1.0)
        self._lags = scenario.lags
        self._clock = clock
        self._new_agent = partial(SimulatedAgent, machine, scenario, policy, clock, self.stir)
        self.agent = self._new_agent()
        self.stir()

    def replace_agent(self) -> None:
        if not (self.agent.alive or self.machine.lost):
            self.agent = self._new_agent()
            self.stir()

    def stir(self, urgent: bool = True) -> None:
        if not urgent:
            return self.sync_after(self.routine)
        self.stirred_at = self._clock.now
        starting = any(a.state == "gated" and not a.gate_open for a in self.machine.actors.values())
        self.sync_after(self._lags.busy_sync if starting else self._lags.calm_sync)

    def sync_after(self, interval: float) -> None:
        self.alarm.within(self.synced_at + interval - self._clock.now)

    def read(self, orders: Orders) -> None:
        hardware = self.machine.hardware
        resources = {"CPU": hardware.slots, "GPU": len(hardware.cards)}
        self.replies.append(
            NodeRead(self.machine.name, resources, self.agent.sync(orders), self._clock.now)
        )

    def collect(self) -> Iterable[NodeRead]:
        replies, self.replies = self.replies, deque()
        return () if self.machine.lost else replies


class Headroom(Driver):
    def __init__(
        self,
        scenario: Scenario,
        policy: Policy | None = None,
        *,
        machine_class: type[core.Machine] = core.Machine,
    ) -> None:
        super().__init__(scenario)
        self.log: list[tuple[float, Decision]] = []
        self._policy = policy = policy or Policy()
        self._new_machine = partial(machine_class, policy, reuse=scenario.reuse)
        self.runtime = Runtime(self, self._new_machine())
        self._conclusions: list[Conclusion] = []
        self._stalled_until = 0.0
        self._jobs = {job.name: job for job in scenario.jobs}
        self._undrawn = deque(scenario.jobs)
        self._demand = Demand((("CPU", 1.0), *([("GPU", scenario.gpus)] if scenario.gpus else [])))
        self._links = {
            m.name: _Link(m, scenario, policy, self.clock, self._sync) for m in self.machines
        }
        self._idle: dict[int, tuple[Machine, Actor]] = {}

    # The backend

    def now(self) -> float:
        return self.clock.now

    def news(self) -> Iterable[Event]:
        return [reply for link in self._links.values() if link.replies for reply in link.collect()]

    def read_now(self, node: str, orders: Orders) -> Iterable[NodeRead]:
        link = self._links[node]
        if link.agent.alive:
            link.read(orders)
        return link.collect()

    def send(self, orders: Callable[[str], Orders], changed: set[str], *, busy: bool) -> None:
        while changed:
            self._links[changed.pop()].sync_after(self.scenario.lags.message)

    def draw(self) -> bool:
        if drawn := bool(self._undrawn):
            self._queue(self._undrawn.popleft())
        return drawn

    def carry_out(self, decision: Decision) -> None:
        trial, attempt = decision.trial, self.runtime.ledger.attempt(decision.trial)
        if decision.action == "retire":
            machine, actor = self._idle.pop(decision.worker)
            machine.stop(actor)
        elif decision.action == "decline":
            self._give_up(trial)
        elif decision.action == "withdraw":
            machine = self._links[attempt.node.id].machine
            if actor := machine.actors.get(attempt.worker):
                machine.stop(actor, kill=True)
            self.runtime.handle(events.Ended(trial, "withdrawn"))
            self._queue(self._jobs[trial])
        elif attempt.reused:
            machine, actor = self._idle.pop(attempt.worker)
            run = self._attempt(self._jobs[trial], attempt.lease)
            machine.reset(actor, run, gate_open=False)
        else:
            card = int(attempt.cards[0].id.rpartition("/")[2]) if attempt.cards else None
            run = self._attempt(self._jobs[trial], attempt.lease)
            self._links[attempt.node.id].machine.spawn(attempt.worker, run, card, gate_open=False)

    def record(self, entry: core.Instruction | NodeRead) -> None:
        if isinstance(entry, Decision):
            self.log.append((self.clock.now, entry))
        elif isinstance(entry, Conclusion) and self.scenario.faults:
            self._conclusions.append(entry)
        elif isinstance(entry, events.Fault):
            raise entry.error

    def contained(self, doing: str) -> AbstractContextManager[None]:
        return nullcontext()

    # What Tune does around it

    def _begin(self) -> None:
        self._step()

    def _step(self) -> None:
        runtime, learning = self.runtime, self.scenario.learning
        while not learning and len(runtime.ledger.queue) < self._policy.read_ahead and self.draw():
            pass
        runtime.tick()
        if learning:
            runtime.draw()
        if not self._undrawn:
            runtime.no_more_trials()

    def _queue(self, job: Job, record: Record | None = None) -> None:
        iteration = self._attempt(job).reports
        self.runtime.handle(
            events.Queued(job.name, job.settings, self._demand, job.hints, record, iteration)
        )

    def _give_up(self, trial: str) -> None:
        self.outcome.too_large.append(trial)
        self.runtime.handle(events.Forgotten(trial))

    def _sync(self, link: _Link) -> None:
        lags, now = self.scenario.lags, self.clock.now
        if now < self._stalled_until:
            link.alarm.within(self._stalled_until - now)
        elif link.agent.alive:
            link.synced_at = now
            link.read(self.runtime.orders(link.machine.name))
            self.clock.after(lags.message, partial(self._receive, link))
            link.sync_after(
                min(max(2 * (now - link.stirred_at), lags.calm_sync), link.longest_quiet)
            )

    def _receive(self, link: _Link) -> None:
        if self.clock.now < self._stalled_until:
            self.clock.after(self._stalled_until - self.clock.now, partial(self._receive, link))
        else:
            self._step()

    def _tell_peaks(self, attempt: Attempt, *, is_report: bool) -> None:
        peaks: dict[Kind, int] = {"host": attempt.peak, "gpu": attempt.gpu_peak}
        self.runtime.handle(events.Reported(attempt.job.name, attempt.worked, peaks, is_report))

    def _reported(self, machine: Machine, attempt: Attempt) -> None:
        self._tell_peaks(attempt, is_report=True)
        self._links[machine.name].stir(urgent=False)

    def _ended(self, machine: Machine, actor: Actor, *, complete: bool) -> None:
        runtime, trial = self.runtime, actor.attempt.job.name
        attempt = runtime.ledger.attempt(trial)
        self._tell_peaks(actor.attempt, is_report=False)
        runtime.handle(events.Ended(trial, "complete" if complete else "stopped"))
        if self.scenario.reuse and runtime.offer_actor(attempt):
            self._idle[actor.id] = (machine, actor)
            machine.idle(actor)
        else:
            machine.stop(actor)
        runtime.handle(events.Forgotten(trial))
        self._links[machine.name].sync_after(self.scenario.lags.message)

    def _failed(self, machine: Machine, actor: Actor, news: News) -> None:
        job = actor.attempt.job
        attempt = self.runtime.ledger.attempt(job.name)
        if attempt is None or attempt.lease != actor.attempt.lease:
            return
        error = OutOfMemory("host") if news == "killed" else None
        if news == "card_full":
            error = OutOfMemory("gpu", actor.step.gpu - actor.gpu, actor.gpu)
        verdict = self.runtime.fail(job.name, error, vanished=news != "card_full")
        if verdict is None:
            self.outcome.mistaken += not machine.lost
            self.runtime.handle(events.Ended(job.name, "error"))
        if verdict is not None and verdict.action in ("too_large", "crowded_out"):
            self._give_up(job.name)
        else:
            self._queue(job)
        self._links[machine.name].sync_after(self.scenario.lags.message)

    def _suffer(self, fault: Fault) -> None:
        super()._suffer(fault)
        link = self._links[self.machines[fault.node].name]
        if fault.what == "node":
            link.agent.die()
            self.runtime.handle(events.NodeLost(link.machine.name))
        elif fault.what == "agent":
            link.agent.die()
            self.clock.after(_AGENT_RESTART_S, link.replace_agent)
        else:
            self._stalled_until = self.clock.now + _STALL_S
            if fault.what == "driver":
                self._restore()

    def _restore(self) -> None:
        """A new driver knows only what the journal and the trials' records hold."""
        tickets, self.runtime = self.runtime.ledger.tickets, Runtime(self, self._new_machine())
        self._idle = {}
        for link in self._links.values():
            link.machine.abandon()
            link.replies.clear()
            link.agent.die()
            link.replace_agent()
        for index, ended in enumerate(self._conclusions):
            settings = ended.attempt.ticket.settings
            self.runtime.handle(events.Recalled(f"past/{index}", settings, ended.lesson))
        for trial, ticket in tickets.items():
            self._queue(self._jobs[trial], ticket.record)
