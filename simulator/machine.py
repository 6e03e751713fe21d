"""A simulated node: cores that are shared, pages that take time, cards that fail, Ray's monitor."""

import math
import random
from collections.abc import Callable
from typing import Literal

from simulator.actor import Actor, Attempt
from simulator.clock import Alarm, Clock
from simulator.scenario import Hardware, Outsider, Scenario

News = Literal["report", "done", "killed", "evicted", "card_full"]
_INSTANT = 1e-6
_STEP_END = 1e-4


class Machine:
    """Its state is as of the last `settle`, which each method that changes it begins with."""

    def __init__(
        self,
        name: str,
        hardware: Hardware,
        scenario: Scenario,
        clock: Clock,
        tell: Callable[["Machine", Actor, News], None],
    ) -> None:
        self.name = name
        self.hardware = hardware
        self.actors: dict[int, Actor] = {}
        self.outsiders: dict[int, tuple[int | None, int, int]] = {}
        """By pid: the card if any, what it holds, and the most that it has held."""
        self.on_change: Callable[[], None] = lambda: None
        self.growth = 0.0
        """Bytes a second by which use is rising."""
        self.lost = False
        self.is_guarded = False
        """An agent answers the allocations on its cards."""
        self._scenario = scenario
        self._lags = scenario.lags
        self._clock = clock
        self._tell = tell
        self._rng = random.Random(f"{scenario.seed}/{name}")
        self._alarm = Alarm(clock, self._wake)
        self._speeds: dict[Actor, float] = {}
        self._settled_at = 0.0
        self._over_since: float | None = None

    def ours(self, card: int | None = None) -> int:
        if card is None:
            return sum(int(actor.host) for actor in self.actors.values())
        return sum(actor.gpu for actor in self.actors.values() if actor.card == card)

    def size(self, card: int | None = None) -> int:
        return self.hardware.room if card is None else self.hardware.cards[card]

    def free(self, card: int | None = None) -> int:
        taken = sum(used for where, used, _ in self.outsiders.values() if where == card)
        return self.size(card) - taken - self.ours(card)

    def spawn(self, worker: int, attempt: Attempt, card: int | None, *, gate_open: bool) -> Actor:
        self.settle()
        actor = Actor(worker, attempt, card, "launching", self._lags.launch, gate_open=gate_open)
        self.actors[worker] = actor
        self._changed()
        return actor

    def reset(self, actor: Actor, attempt: Attempt, *, gate_open: bool) -> None:
        self.settle()
        actor.attempt, actor.gate_open = attempt, gate_open
        if actor.state == "gone":
            self._clock.after(self._lags.message, lambda: self._tell(self, actor, "evicted"))
            return
        actor.state, actor.left = "resetting", self._lags.reset
        self._changed()

    def control(self, actor: Actor, *, gate_open: bool, suspended: bool) -> None:
        self.settle()
        actor.gate_open, actor.suspended = gate_open, suspended
        self._alarm.within(0)

    def idle(self, actor: Actor) -> None:
        self.settle()
        if actor.state != "gone":
            actor.state, actor.gpu = "idle", 0
            actor.host = actor.target = self._scenario.actor
            self._changed()

    def stop(self, actor: Actor, *, kill: bool = False) -> None:
        self.settle()
        if actor.state != "gone":
            actor.state, actor.suspended, actor.target = "gone", False, 0
            actor.left = self._lags.kill if kill else self._lags.release
            if actor.attempt.started and not kill and actor.attempt.job.leftover[0]:
                actor.leftover.append(actor.attempt.job.leftover)
            self._changed()

    def kill(self, actor: Actor, news: News) -> None:
        if actor.state != "gone":
            self.stop(actor, kill=True)
            self._tell(self, actor, news)

    def abandon(self) -> None:
        """Its driver has gone. What the actors still hold is no later driver's."""
        for actor in self.actors.values():
            self.stop(actor, kill=True)
            actor.id = actor.attempt.lease = -abs(actor.id)
        self.actors = {actor.id: actor for actor in self.actors.values()}

    def host_outsider(self, pid: int, outsider: Outsider, size: int) -> None:
        self.settle()
        _, used, peak = self.outsiders.get(pid, (None, 0, 0))
        if outsider.card is not None:
            size = min(size, used + self.free(outsider.card))
        self.outsiders[pid] = (outsider.card, size, max(size, peak))
        if not size:
            del self.outsiders[pid]
        self._changed()

    def settle(self) -> None:
        seconds, self._settled_at = self._clock.now - self._settled_at, self._clock.now
        if seconds:
            for actor, speed in self._speeds.items():
                actor.advance(seconds, speed, self._lags)

    def _changed(self) -> None:
        self._alarm.within(0)
        self.on_change()

    def _wake(self) -> None:
        self.settle()
        for actor in list(self.actors.values()):
            if not actor.suspended:
                self._move_on(actor)
        self._monitor()

        rate, self._speeds = self._lags.touch_rate, self._share_compute()
        self.growth = sum(actor.growth(speed, rate) for actor, speed in self._speeds.items())
        changes = (actor.until_change(speed, self._lags) for actor, speed in self._speeds.items())
        due = min(changes, default=math.inf)
        if self._over_since is not None:
            due = min(due, self._over_since + self._lags.monitor - self._clock.now)
        elif self.growth:
            due = min(due, (self.free() + 4096) / self.growth)
        self._alarm.within(max(due, _INSTANT))
        if self.growth:
            self.on_change()

    def _share_compute(self) -> dict[Actor, float]:
        actors, slowdowns = self.actors.values(), self._scenario.slowdowns
        cores = {actor: actor.cores for actor in actors}
        share = min(self.hardware.cores / max(sum(cores.values()), 1), 1.0)
        speeds = {actor: share if busy else 1.0 for actor, busy in cores.items()}
        on_cards = [
            a for a in actors if slowdowns and a.gpu and a.state == "working" and not a.suspended
        ]
        for actor in on_cards:
            beside = (
                other for other in on_cards if other is not actor and other.card == actor.card
            )
            model = actor.attempt.job.model
            speeds[actor] /= 1 + sum(slowdowns[model, other.attempt.job.model] for other in beside)
        return speeds

    def _move_on(self, actor: Actor) -> None:
        if actor.state in ("gated", "between"):
            if actor.gate_open:
                self._begin_step(actor)
        elif actor.state in ("idle", "asking") or actor.touching:
            return
        elif actor.left > _INSTANT:
            attempt = actor.attempt
            # One that has just been let go has a whole step before it.
            if attempt.to_park and actor.trains and 0 < attempt.optimizer_steps % 1 < _STEP_END:
                attempt.optimizer_steps += _STEP_END
                actor.state, actor.gpu, attempt.is_parked = "asking", actor.step.parked, True
                self.on_change()
        elif actor.state == "working":
            self._end_step(actor)
        elif actor.state == "launching":
            jitter = 1 + self._lags.jitter * self._rng.uniform(-1, 1)
            actor.state, actor.left = "starting", self._lags.startup_cpu * jitter
            actor.target = self._scenario.actor
        elif actor.state != "gone":
            actor.state, actor.host = "gated", self._scenario.actor
            self._changed()
        elif actor.leftover:
            (actor.host, actor.left), actor.gpu = actor.leftover.pop(), 0
            self._changed()
        else:
            del self.actors[actor.id]
            self._changed()

    def _begin_step(self, actor: Actor) -> None:
        step, attempt = actor.step, actor.attempt
        before = (attempt.started, actor.target, actor.gpu)
        actor.state, actor.left, attempt.started = "working", step.seconds, True
        actor.target = self._scenario.actor + step.host
        actor.host = min(actor.host, actor.target)
        if actor.card is not None:
            if self.is_guarded and step.gpu > (attempt.allowance or 0):
                actor.state, attempt.allowance = "asking", attempt.allowance or 0
            else:
                self._allocate(actor)
        if before != (True, actor.target, actor.gpu) or actor.state == "asking":
            self.on_change()

    def _allocate(self, actor: Actor, *, refused: bool = False) -> None:
        size, attempt = actor.step.gpu, actor.attempt
        if refused or size - actor.gpu > self.free(actor.card):
            self.stop(actor)
            self._tell(self, actor, "card_full")
        else:
            actor.gpu, attempt.gpu_peak = size, max(attempt.gpu_peak, size)

    def answer(self, actor: Actor, allowance: int | None, *, to_park: bool) -> None:
        self.settle()
        attempt = actor.attempt
        attempt.to_park = to_park
        if allowance is not None and actor.state == "asking":
            actor.state, attempt.allowance, attempt.is_parked = "working", allowance, False
            self._allocate(actor, refused=allowance < actor.step.gpu)
        elif to_park and not actor.trains:
            attempt.allowance = actor.gpu
        self._changed()

    def _end_step(self, actor: Actor) -> None:
        attempt, reports = actor.attempt, actor.step.reports
        attempt.step += 1
        if reports:
            attempt.reports += 1
            if self._scenario.checkpoints:
                attempt.unsaved, attempt.saved_at = 0.0, attempt.worked
            self._tell(self, actor, "report")
        if actor.state != "working":
            return
        if attempt.step == len(attempt.job.steps):
            self._tell(self, actor, "done")
        elif reports and not actor.gate_open:
            actor.state = "between"
            self.on_change()
        else:
            self._begin_step(actor)

    def _monitor(self) -> None:
        """Ray kills the newest worker, and looks again once that one is gone."""
        now = self._clock.now
        if self.free() >= 0:
            self._over_since = None
        elif self._over_since is None:
            self._over_since = now
        elif now >= self._over_since + self._lags.monitor - _INSTANT:
            self._over_since = now
            alive = [a for a in self.actors.values() if a.host and a.state not in ("gone", "idle")]
            if alive:
                self.kill(alive[-1], "killed")
