"""The plugin in the simulator: drives the shipped planner as `tune/sweep.py` does."""

from collections import deque
from collections.abc import Callable
from functools import partial

from tune_headroom.core.decisions import Decision
from tune_headroom.core.evidence import Fate
from tune_headroom.core.knowledge import Lesson
from tune_headroom.core.ledger import Demand, Lease, Record
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.planner import Planner
from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import Kind, NodeReading, Orders
from tune_headroom.sim.actor import Actor, Attempt
from tune_headroom.sim.agent import Agent
from tune_headroom.sim.clock import Alarm, Clock
from tune_headroom.sim.driver import Driver
from tune_headroom.sim.machine import Machine, News
from tune_headroom.sim.scenario import Fault, Job, Scenario

_AGENT_RESTART_S = 2.0
_STALL_S = 5.0
_SYNCS_PER_QUIET_TRIAL = 24


class _Link:
    """One node's agent and the syncs with it, which thin out while nothing happens."""

    def __init__(
        self, machine: Machine, scenario: Scenario, clock: Clock, sync: Callable[["_Link"], None]
    ) -> None:
        self.machine = machine
        self.alarm = Alarm(clock, lambda: sync(self))
        self.synced_at = self.stirred_at = 0.0
        self.sent = Orders()
        self.replies: deque[NodeReading] = deque()
        self._scenario = scenario
        self._clock = clock
        self.start_agent()

    def start_agent(self) -> None:
        self.agent = Agent(self.machine, self._scenario, self._clock, self.stir)
        self.stir()

    def replace_agent(self) -> None:
        if not (self.agent.alive or self.machine.lost):
            self.start_agent()

    def stir(self) -> None:
        self.stirred_at = self._clock.now
        starting = any(a.state == "gated" and not a.gate_open for a in self.machine.actors.values())
        lags = self._scenario.lags
        self.sync_after(lags.busy_sync if starting else lags.calm_sync)

    def sync_after(self, interval: float) -> None:
        self.alarm.within(self.synced_at + interval - self._clock.now)


class Headroom(Driver):
    def __init__(
        self,
        scenario: Scenario,
        policy: Policy | None = None,
        *,
        planner_class: type[Planner] = Planner,
    ) -> None:
        super().__init__(scenario)
        self._new_planner = partial(
            planner_class, policy, reorder=scenario.reorder, reuse=scenario.reuse
        )
        self.planner = self._new_planner()
        self._lessons: list[tuple[Job, Lesson]] = []
        self._stalled_until = 0.0
        self.log: list[tuple[float, Decision]] = []
        self._jobs = {job.name: job for job in scenario.jobs}
        self._undrawn = deque(scenario.jobs)
        gpus = (("GPU", scenario.gpus),) if scenario.gpus else ()
        self._demand = Demand((("CPU", 1.0), *gpus))
        self._links = {m.name: _Link(m, scenario, self.clock, self._sync) for m in self.machines}
        self._spares: dict[int, tuple[Machine, Actor]] = {}
        mean_seconds = sum(job.seconds for job in scenario.jobs) / len(scenario.jobs)
        self._longest_quiet = max(mean_seconds / _SYNCS_PER_QUIET_TRIAL, 1.0)

    def _begin(self) -> None:
        self._draw()

    def _draw(self) -> bool:
        planner, drawn = self.planner, False
        while self._undrawn and (
            planner.wants_suggestion()
            if self.scenario.learning
            else planner.queued < planner.policy.read_ahead
        ):
            self._enqueue(self._undrawn.popleft())
            drawn = True
            if self.scenario.learning:
                break
        return drawn

    def _enqueue(self, job: Job, record: Record | None = None) -> None:
        iteration, now = self._attempt(job).reports, self.clock.now
        self.planner.enqueue(
            job.name,
            job.settings,
            self._demand,
            now,
            hints=job.hints,
            record=record,
            iteration=iteration,
        )

    def _suffer(self, fault: Fault) -> None:
        super()._suffer(fault)
        link = self._links[self.machines[fault.node].name]
        if fault.what == "node":
            link.agent.die()
            self.planner.lose_node(link.machine.name, self.clock.now)
        elif fault.what == "agent":
            link.agent.die()
            self.clock.after(_AGENT_RESTART_S, link.replace_agent)
        else:
            self._stalled_until = self.clock.now + _STALL_S
            if fault.what == "driver":
                self._restore()

    def _restore(self) -> None:
        """A new planner knows only what the journal and the trials' records hold."""
        tickets, self.planner = self.planner.tickets, self._new_planner()
        self._spares = {}
        for link in self._links.values():
            link.machine.abandon()
            link.replies.clear()
            link.agent.die()
            link.replace_agent()
        for index, (job, lesson) in enumerate(self._lessons):
            self.planner.knowledge.recall(f"past/{index}", job.settings, lesson)
        for trial, ticket in tickets.items():
            self._enqueue(self._jobs[trial], ticket.record)

    def _sync(self, link: _Link) -> None:
        lags, now = self.scenario.lags, self.clock.now
        if now < self._stalled_until:
            link.alarm.within(self._stalled_until - now)
        elif link.agent.alive:
            link.synced_at, link.sent = now, self.planner.orders(link.machine.name)
            link.replies.append(link.agent.sync(link.sent))
            self.clock.after(lags.message, partial(self._receive, link))
            link.sync_after(min(max(now - link.stirred_at, lags.calm_sync), self._longest_quiet))

    def _read(self, link: _Link, reading: NodeReading) -> None:
        hardware = link.machine.hardware
        resources = {"CPU": hardware.slots, "GPU": len(hardware.cards)}
        self.planner.read(link.machine.name, resources, reading, self.clock.now)

    def _collect(self, link: _Link) -> None:
        while link.replies:
            reading = link.replies.popleft()
            if not link.machine.lost:
                self._read(link, reading)

    def _receive(self, link: _Link) -> None:
        if self.clock.now < self._stalled_until:
            self.clock.after(self._stalled_until - self.clock.now, partial(self._receive, link))
        elif link.replies:
            self._collect(link)
            self._plan()

    def _plan(self) -> None:
        self._carry_out_plan()
        while self._draw():
            self._carry_out_plan()
        if not self._undrawn and not self.planner.queued:
            for worker in list(self._spares):
                self._retire(worker)

    def _carry_out_plan(self) -> None:
        for decision in self.planner.plan(self.clock.now):
            self.log.append((self.clock.now, decision))
            ticket = self.planner.tickets.get(decision.trial)
            lease = ticket.lease if ticket else None
            if lease is not None:
                self._links[lease.node.id].sync_after(self.scenario.lags.message)
            if decision.action == "retire" and decision.worker in self._spares:
                self._retire(decision.worker)
            elif decision.action == "decline":
                self._give_up(decision.trial)
            elif decision.action == "start" and lease is not None:
                self._start(lease)
            elif decision.action == "withdraw" and lease is not None:
                machine = self._links[lease.node.id].machine
                actor = machine.actors.get(lease.worker)
                if actor is not None:
                    machine.stop(actor, kill=True)
                self._end(lease, complete=False, failed=False)
                self._enqueue(self._jobs[decision.trial])

    def _start(self, lease: Lease) -> None:
        attempt = self._attempt(self._jobs[lease.ticket.trial], lease.id)
        if lease.reused:
            machine, actor = self._spares.pop(lease.worker)
            machine.reset(actor, attempt, gate_open=False)
        else:
            card = int(lease.cards[0].id.rpartition("/")[2]) if lease.cards else None
            self._links[lease.node.id].machine.spawn(lease.worker, attempt, card, gate_open=False)

    def _retire(self, worker: int) -> None:
        machine, actor = self._spares.pop(worker)
        self.planner.drop_actor(worker, self.clock.now)
        machine.stop(actor)

    def _give_up(self, trial: str) -> None:
        self.outcome.too_large.append(trial)
        self.planner.forget(trial)

    def _lease(self, attempt: Attempt) -> Lease | None:
        ticket = self.planner.tickets.get(attempt.job.name)
        lease = ticket.lease if ticket else None
        return lease if lease is not None and lease.id == attempt.lease else None

    def _progressed(self, attempt: Attempt, *, is_report: bool) -> Lease:
        lease = self._lease(attempt)
        assert lease is not None
        peaks: dict[Kind, int] = {"host": attempt.peak, "gpu": attempt.gpu_peak}
        self.planner.progressed(lease, attempt.worked, peaks, self.clock.now, is_report=is_report)
        return lease

    def _reported(self, machine: Machine, attempt: Attempt) -> None:
        self._progressed(attempt, is_report=True)
        self._links[machine.name].sync_after(self.scenario.lags.calm_sync)

    def _end(self, lease: Lease, *, complete: bool, failed: bool) -> None:
        self.planner.end(lease, self.clock.now)
        lesson = self.planner.conclude(lease, complete=complete, failed=failed)
        if self.scenario.faults:
            self._lessons.append((self._jobs[lease.ticket.trial], lesson))
        self._links[lease.node.id].sync_after(self.scenario.lags.message)

    def _ended(self, machine: Machine, actor: Actor, *, complete: bool) -> None:
        lease = self._progressed(actor.attempt, is_report=False)
        self._end(lease, complete=complete, failed=False)
        if self.scenario.reuse and self.planner.keep_actor(lease):
            self._spares[actor.id] = (machine, actor)
            machine.idle(actor)
        else:
            machine.stop(actor)
        self.planner.forget(lease.ticket.trial)

    def _failed(self, machine: Machine, actor: Actor, news: News) -> None:
        lease, link = self._lease(actor.attempt), self._links[machine.name]
        if lease is None:
            return
        self._collect(link)
        fate: Fate = "unseen" if self._stalled_until > lease.node.read_at else "node lost"
        if link.agent.alive:
            self._read(link, link.agent.sync(self.planner.orders(machine.name)))
            fate = "vanished"
        error = OutOfMemory("host") if news == "killed" else None
        if news == "card_full":
            error, fate = OutOfMemory("gpu", actor.step.gpu - actor.gpu, actor.gpu), "raised"
        verdict = self.planner.judge(lease, error, fate=fate, now=self.clock.now)
        if verdict is None and not machine.lost:
            self.outcome.mistaken += 1
        self._end(lease, complete=False, failed=True)
        if verdict is not None:
            self.log.append((self.clock.now, verdict))
        if verdict is not None and verdict.action in ("too_large", "crowded_out"):
            self._give_up(verdict.trial)
        else:
            self._enqueue(actor.attempt.job)
