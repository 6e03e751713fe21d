"""A simulated machine as the `Platform` of the shipped monitor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from simulator.actor import Actor, State
from simulator.clock import Alarm, Clock
from simulator.machine import Machine
from simulator.scenario import Scenario
from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.holder import Holder
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer, Pressure, Remedy
from tune_headroom.core.readings import (
    CardUse,
    GuardEvent,
    NodeReading,
    Orders,
    Phase,
    PoolReading,
    WorkerReading,
)
from tune_headroom.node.monitor import Look, Monitor

_PHASES: dict[State, Phase] = {"starting": "starting", "resetting": "starting", "gone": "gone"}
_STEPS_TO_SIZE = 5


class SimulatedPlatform:
    def __init__(self, machine: Machine, scenario: Scenario, policy: Policy) -> None:
        self._policy = policy
        self.held: set[Actor] = set()
        self.acted = False
        self._machine = machine
        self._scenario = scenario
        self._pools: Sequence[PoolReading] = ()
        self._host = f"{machine.name}/host"

    def look(self, now: float, orders: Orders) -> Look:
        machine = self._machine
        machine.settle()
        self.held = {a for a in self.held if a.state != "gone" and a.attempt.lease in orders.leases}
        self._pools = pools = tuple(map(self._pool, (None, *range(len(machine.hardware.cards)))))
        workers = {
            a.id: self._describe(a) for a in machine.actors.values() if a.state != "launching"
        }
        return Look(NodeReading(pools, workers, cores=machine.hardware.cores), pools[0].headroom)

    def _pool(self, card: int | None) -> PoolReading:
        machine = self._machine
        free, ours = machine.free(card), machine.ours(card)
        return PoolReading(
            self._host if card is None else f"{machine.name}/{card}",
            "host" if card is None else "gpu",
            "host memory" if card is None else f"GPU {card}",
            machine.size(card),
            "the simulated limit",
            free,
            ours,
            PoolRule().reserve_bytes(free + ours),
            outsiders=tuple(
                Holder("outsider", pid, used, peak)
                for pid, (where, used, peak) in machine.outsiders.items()
                if where == card
            ),
        )

    def _describe(self, actor: Actor) -> WorkerReading:
        attempt, saves = actor.attempt, self._scenario.checkpoints
        phase = _PHASES.get(
            actor.state, "running" if attempt.started or actor.gate_open else "gated"
        )
        base = self._scenario.actor if attempt.started or actor.state == "gated" else 0
        used, peak = {self._host: int(actor.host)}, {self._host: attempt.peak}
        use = None
        if actor.card is not None:
            card = f"{self._machine.name}/{actor.card}"
            use = self._card_use(actor, card)
            used[card] = actor.gpu
            peak[card] = max(attempt.gpu_peak, use.asked if use and use.waits else 0)
        between = actor.state == "between"
        return WorkerReading(
            attempt.lease,
            phase,
            used,
            peak,
            base,
            base,
            attempt.worked,
            actor in self.held,
            unsaved=0.0 if between and saves else max(attempt.worked - attempt.saved_at, 1e-3),
            between_reports=between,
            pausable=saves and attempt.reports > 0,
            card=use,
            at_work=self.is_at_work(actor),
        )

    def is_at_work(self, actor: Actor) -> bool:
        steps, scenario = actor.attempt.optimizer_steps, self._scenario
        seconds = steps * scenario.lags.optimizer_step
        return steps >= _STEPS_TO_SIZE if scenario.hooked else seconds >= self._policy.at_work_s

    def _card_use(self, actor: Actor, card: str) -> CardUse | None:
        attempt, asking = actor.attempt, actor.state == "asking"
        if attempt.allowance is None or actor.state not in ("working", "asking", "between"):
            return None
        if actor.trains and not asking:
            attempt.usual = actor.gpu
        return CardUse(
            card,
            actor.gpu if asking else attempt.allowance,
            actor.step.gpu * asking,
            attempt.is_parked,
            attempt.to_park,
            attempt.parked,
            attempt.usual * self.is_at_work(actor),
            int(attempt.optimizer_steps),
            attempt.stepped_at,
            actor.trains and attempt.optimizer_steps >= 1,
            attempt.waits,
        )

    def among_sweeps(
        self, now: float, *, urgent: bool
    ) -> AbstractContextManager[Sequence[PoolReading]]:
        return nullcontext(self._pools)

    def open_gate(self, worker: int, now: float) -> None:
        self._machine.control(self._machine.actors[worker], gate_open=True, suspended=False)

    def apply(self, remedy: Remedy, worker: int, now: float, pressure: Pressure) -> None:
        machine, action = self._machine, remedy.action
        actor = machine.actors[worker]
        self.acted |= action in ("pause", "evict")
        if action in ("suspend", "resume"):
            machine.control(actor, gate_open=actor.gate_open, suspended=action == "suspend")
        elif action == "hold":
            self.held.add(actor)
            machine.control(actor, gate_open=False, suspended=actor.suspended)
        elif action == "release":
            self.held.discard(actor)
            machine.control(actor, gate_open=True, suspended=False)
        elif action in ("pause", "evict"):
            machine.kill(actor, "evicted")

    def answer(self, answer: Answer, worker: int) -> None:
        actor = self._machine.actors[worker]
        actor.attempt.waits = answer.waits
        self._machine.answer(actor, answer.allowance, to_park=answer.to_park)

    def tidy(self, now: float, ended: Mapping[int, float], pressure: Pressure) -> list[GuardEvent]:
        return []


def _gist(orders: Orders) -> object:
    return {lease: order.admitted for lease, order in orders.leases.items()}, orders.idle


class SimulatedAgent:
    """Runs the monitor only while something moves, so that a quiet hour costs nothing."""

    def __init__(
        self,
        machine: Machine,
        scenario: Scenario,
        policy: Policy,
        clock: Clock,
        on_news: Callable[[bool], None],
    ) -> None:
        """`on_news` is told whether more than a size has changed."""
        self.alive = True
        self._machine = machine
        self._sample = scenario.lags.sample
        self._policy = policy
        self._clock = clock
        self._on_news = on_news
        self._platform = SimulatedPlatform(machine, scenario, policy)
        machine.is_guarded = scenario.hooked
        self._monitor = Monitor(self._platform, policy)
        self._alarm = Alarm(clock, self._tick)
        self._orders = Orders()
        self._changed_at = 0.0
        self._seen: tuple[object, object] = (None, None)
        machine.on_change = lambda: self._alarm.within(self._sample)

    def sync(self, orders: Orders) -> NodeReading:
        if (
            self._platform.held
            or _gist(orders) != _gist(self._orders)
            or any(a.state in ("gated", "asking") for a in self._machine.actors.values())
        ):
            self._alarm.within(self._sample / 2)
        self._orders = orders
        return self._monitor.report(self._platform.look(self._clock.now, orders).reading)

    def die(self) -> None:
        """Its watchdog resumes what it had stopped, and gates between reports fall open."""
        self.alive = self._machine.is_guarded = False
        for actor in self._platform.held:
            self._machine.control(actor, gate_open=True, suspended=False)

    def _tick(self) -> None:
        machine, platform = self._machine, self._platform
        if not self.alive:
            return
        delay = self._monitor.tick(self._clock.now, self._orders)
        free = machine.free()
        reserve = PoolRule().reserve_bytes(free + machine.ours())
        # The driver hears of a change in size once it amounts to something.
        grain = max(reserve // 2, 1)
        actors = machine.actors.values()
        states = (
            [(a.attempt.lease, _PHASES.get(a.state), a.state == "gated") for a in actors],
            [(a.attempt.waits, platform.is_at_work(a)) for a in actors if a.card is not None],
            dict(machine.outsiders),
        )
        sizes = ([(a.gpu, a.target, a.touching) for a in actors], free // grain)
        if (states, sizes) != self._seen or platform.acted:
            self._on_news(states != self._seen[0] or platform.acted)
            self._seen, platform.acted = (states, sizes), False
            self._changed_at = self._clock.now
        if any(actor.trains or actor.state == "asking" for actor in actors):
            # Steps go on unseen, and requests grow old.
            quiet = self._clock.now - self._changed_at
            self._alarm.within(max(quiet, 1.0))
        if delay < self._sample:
            self._alarm.within(delay)
        elif machine.growth:
            # Rounds that could only find the same are skipped.
            stride = min(max(free - reserve, 0) / 2, grain)
            self._alarm.within(max(stride / machine.growth, delay))
        elif platform.held:
            self._alarm.within(self._policy.suspension_s / 4)
