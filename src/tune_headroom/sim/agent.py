"""The node's agent in the simulator: the shipped guard and grants, on simulated readings."""

import math
from collections.abc import Callable

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core import grants
from tune_headroom.core.holder import Holder
from tune_headroom.core.pressure import SUSPENSION_S, Guard, Occupant, Pressure, Remedy
from tune_headroom.core.readings import (
    GuardEvent,
    NodeReading,
    Orders,
    Phase,
    PoolReading,
    WorkerReading,
)
from tune_headroom.sim.actor import Actor, State
from tune_headroom.sim.clock import Alarm, Clock
from tune_headroom.sim.machine import Machine
from tune_headroom.sim.scenario import Scenario

_DYING_S = 2.0
_PHASES: dict[State, Phase] = {
    "starting": "starting",
    "resetting": "starting",
    "gated": "gated",
    "gone": "gone",
}


class Agent:
    """Looks only while something moves, so that a quiet hour costs nothing."""

    def __init__(
        self, machine: Machine, scenario: Scenario, clock: Clock, on_news: Callable[[], None]
    ) -> None:
        self.alive = True
        self._machine = machine
        self._scenario = scenario
        self._clock = clock
        self._on_news = on_news
        self._alarm = Alarm(clock, self._tick)
        self._guard = Guard()
        self._orders = Orders()
        self._events: list[GuardEvent] = []
        self._held: set[Actor] = set()
        self._ended_at: dict[Actor, float] = {}
        self._least = (math.inf, math.inf)
        self._seen: object = None
        machine.on_change = lambda: self._alarm.within(scenario.lags.sample)

    def sync(self, orders: Orders) -> NodeReading:
        if orders != self._orders:
            self._orders = orders
            self._alarm.within(self._scenario.lags.sample / 2)
        self._machine.settle()
        least, self._least = self._least, (math.inf, math.inf)
        events, self._events = tuple(self._events), []
        visible = (actor for actor in self._machine.actors.values() if actor.state != "launching")
        workers = {actor.id: self._describe(actor) for actor in visible}
        return NodeReading(self._pools(least), workers, events, cores=self._machine.hardware.cores)

    def die(self) -> None:
        """Its watchdog resumes what it had stopped, and gates between reports fall open."""
        self.alive = False
        for actor in self._held:
            self._machine.control(actor, gate_open=True, suspended=False)

    def _pool_id(self, card: int | None) -> str:
        return f"{self._machine.name}/{'host' if card is None else card}"

    def _pools(self, least: tuple[float, float] = (math.inf, math.inf)) -> tuple[PoolReading, ...]:
        cards = range(len(self._machine.hardware.cards))
        return self._pool(None, *least), *(self._pool(card, math.inf, math.inf) for card in cards)

    def _pool(self, card: int | None, least_room: float, least_free: float) -> PoolReading:
        machine = self._machine
        free, ours = machine.free(card), machine.ours(card)
        return PoolReading(
            self._pool_id(card),
            "host" if card is None else "gpu",
            "host memory" if card is None else f"GPU {card}",
            machine.size(card),
            "the simulated limit",
            free,
            ours,
            PoolRule().reserve_bytes(free + ours),
            least_room=int(min(least_room, free + ours)),
            least_headroom=int(min(least_free, free)),
            outsiders=tuple(
                Holder("outsider", pid, used, peak)
                for pid, (where, used, peak) in machine.outsiders.items()
                if where == card
            ),
        )

    def _usage(self, actor: Actor, host: float, gpu: int) -> dict[str, int]:
        usage = {self._pool_id(None): int(host)}
        if actor.card is not None:
            usage[self._pool_id(actor.card)] = gpu
        return usage

    def _describe(self, actor: Actor) -> WorkerReading:
        attempt, phase = actor.attempt, _PHASES.get(actor.state, "running")
        base = self._scenario.actor if attempt.started or phase == "gated" else 0
        return WorkerReading(
            attempt.lease,
            phase,
            self._usage(actor, actor.host, actor.gpu),
            self._usage(actor, attempt.peak, attempt.gpu_peak),
            base,
            base,
            attempt.worked,
            actor in self._held,
        )

    def _tick(self) -> None:
        machine = self._machine
        if not self.alive:
            return
        machine.settle()
        host = self._pool(None, *self._least)
        self._least = (host.least_room or 0, host.least_headroom or 0)
        leased = {
            actor.attempt.lease: actor
            for actor in machine.actors.values()
            if actor.attempt.lease in self._orders.leases
            and actor.state not in ("launching", "starting", "resetting", "idle", "gone")
        }
        self._held &= set(leased.values())
        self._grant(leased)
        self._keep_guard(host, leased)

        # The driver hears of a change in size once it amounts to something.
        grain = max(host.reserve // 2, 1)
        actors = machine.actors.values()
        states = [(a.attempt.lease, a.state, a.gpu, a.target, a.touching) for a in actors]
        seen = (states, host.free // grain, dict(machine.outsiders))
        if seen != self._seen or self._events:
            self._seen = seen
            self._on_news()
        if machine.growth:
            # As the real agent does, it looks more often the nearer the line is.
            stride = min(max(host.headroom - host.reserve, 0) / 2, grain)
            self._alarm.within(max(stride / machine.growth, self._scenario.lags.sample))
        elif self._held:
            self._alarm.within(SUSPENSION_S / 4)

    def _grant(self, leased: dict[int, Actor]) -> None:
        orders = self._orders.leases
        gated = {lease for lease, a in leased.items() if a.state == "gated" and not a.gate_open}
        if not any(orders[lease].go for lease in gated):
            return
        usage = {lease: self._usage(a, a.host, a.gpu) for lease, a in leased.items()}
        waiting = {lease: usage.pop(lease) for lease in gated}
        for lease in grants.grant(orders, self._pools(), usage, waiting):
            self._machine.control(leased[lease], gate_open=True, suspended=False)

    def _keep_guard(self, host: PoolReading, leased: dict[int, Actor]) -> None:
        now, orders = self._clock.now, self._orders
        ended = (actor for actor in self._machine.actors.values() if actor.state == "gone")
        self._ended_at = {actor: self._ended_at.get(actor, now) for actor in ended}
        pressure = Pressure(
            host.headroom,
            host.reserve,
            returning=sum(int(actor.host) for actor in self._ended_at),
            dying=sum(int(a.host) for a, at in self._ended_at.items() if now - at < _DYING_S),
            crowded=orders.crowded,
        )
        occupants = [self._occupant(actor) for actor in leased.values()]
        for remedy in self._guard.decide(now, pressure, occupants):
            self._apply(remedy, leased[remedy.lease])

    def _occupant(self, actor: Actor) -> Occupant:
        attempt, at_gate = actor.attempt, actor.state == "between"
        order, saved = self._orders.leases[attempt.lease], at_gate and self._scenario.checkpoints
        return Occupant(
            attempt.lease,
            int(actor.host),
            order.claim,
            order.rank,
            work=0.0 if saved else max(attempt.worked - attempt.saved_at, 1e-3),
            worth=order.worth,
            rest=order.rest,
            plateau=order.plateau,
            at_gate=at_gate,
            started=attempt.started or actor.gate_open,
            pausable=self._scenario.checkpoints and attempt.reports > 0,
        )

    def _apply(self, remedy: Remedy, actor: Actor) -> None:
        machine, action = self._machine, remedy.action
        if action == "suspend" or action == "resume":
            machine.control(actor, gate_open=actor.gate_open, suspended=action == "suspend")
            if action == "resume":
                self._alarm.within(self._scenario.lags.sample / 4)
            return
        event = GuardEvent(action, remedy.lease, actor.id, int(actor.host), remedy.reason)
        self._events.append(event)
        if action == "hold":
            self._held.add(actor)
            machine.control(actor, gate_open=False, suspended=actor.suspended)
        elif action == "release":
            self._held.discard(actor)
            machine.control(actor, gate_open=True, suspended=False)
        else:
            machine.kill(actor, "evicted")
