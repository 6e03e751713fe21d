"""A node's loop: look, grant leases and keep guard. A `Platform` measures and signals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from tune_headroom.core import grants
from tune_headroom.core.card_guard import CardGuard
from tune_headroom.core.guard import Guard
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer, Occupant, Pressure, Remedy
from tune_headroom.core.readings import GuardEvent, NodeReading, Orders, PoolReading, WorkerReading
from tune_headroom.units import GiB

QUICK_S = 0.02
CALM_S = 0.1
_GROWTH_PER_CORE = 2 * GiB
"""Bytes a second that one core can fault in."""
_ASKING_S = 1.0
"""A trial that has asked for a card's memory is likely to ask again within this time."""
_DYING_S = 2.5
"""An ended trial that holds its memory for longer may do so for good."""


@dataclass(frozen=True, slots=True)
class Look:
    reading: NodeReading
    headroom: int
    """The host's, by the kernel's own figure. That lags behind the pool's, and is what kills."""
    returning: int = 0
    """Freed pages that the kernel will count as free within seconds."""
    imminent: int = 0
    """The part of that which it is giving back now."""
    hurry: bool = False
    """An evicted trial is cleaning up, and must be watched closely."""


class Platform(Protocol):
    """Workers go by their ids."""

    def look(self, now: float, orders: Orders) -> Look: ...

    def among_sweeps(
        self, now: float, *, urgent: bool
    ) -> AbstractContextManager[Sequence[PoolReading]]:
        """Gives the pools with other sweeps' promises, and keeps those still until it is left."""

    def open_gate(self, worker: int, now: float) -> None: ...

    def apply(self, remedy: Remedy, worker: int, now: float, pressure: Pressure) -> None: ...

    def answer(self, answer: Answer, worker: int) -> None:
        """To what it was asking at the last look."""

    def tidy(self, now: float, ended: Mapping[int, float], pressure: Pressure) -> list[GuardEvent]:
        """Sees to the workers whose leases are over. `ended` tells since when."""


class Monitor:
    """Not thread-safe."""

    def __init__(self, platform: Platform, policy: Policy, *, enforce: bool = True) -> None:
        self._platform = platform
        self._policy = policy
        self._enforce = enforce
        self._guard = Guard(policy)
        self._card_guards: dict[str, CardGuard] = defaultdict(lambda: CardGuard(policy))
        self._asked_at = -_ASKING_S
        self._events: list[GuardEvent] = []
        self._ended: dict[int, float] = {}
        self._least: dict[str, tuple[int, int]] = {}

    def tick(self, now: float, orders: Orders) -> float:
        """One round. Gives the seconds until the next is due."""
        look = self._platform.look(now, orders)
        host, workers = look.reading.pools[0], look.reading.workers
        self._note_least(look)
        pressure = self._pressure(now, orders, look)
        self._events += self._platform.tidy(now, self._ended, pressure)
        if not self._enforce:
            return CALM_S
        present = {
            worker.lease: worker
            for worker in workers.values()
            if worker.lease in orders.leases
            and worker.phase in ("gated", "running")
            and not worker.evicted
        }
        present |= self._grant(now, orders, present)
        remedies = self._keep_guard(now, orders, host, pressure, present)
        for card in look.reading.pools[1:]:
            remedies += self._guard_card(now, orders, card, pressure, present, workers)
        evicting = look.hurry or any(remedy.action in ("evict", "pause") for remedy in remedies)
        if evicting or self._guard.must_hurry:
            return QUICK_S / 4
        if now - self._asked_at < _ASKING_S:
            return QUICK_S
        fastest = _GROWTH_PER_CORE * (look.reading.cores or 1 if present else 1)
        return min(max((look.headroom - host.reserve) / fastest / 2, QUICK_S), CALM_S)

    def _note_least(self, look: Look) -> None:
        for pool in look.reading.pools:
            left = look.headroom if pool.kind == "host" else pool.headroom
            room, headroom = self._least.get(pool.id, (pool.room, left))
            self._least[pool.id] = (min(room, pool.room), min(headroom, left))

    def _pressure(self, now: float, orders: Orders, look: Look) -> Pressure:
        host, workers = look.reading.pools[0], look.reading.workers
        wanted = {order.worker for order in orders.leases.values()} | orders.idle
        self._ended = {
            number: self._ended.get(number, now)
            for number, worker in workers.items()
            # An actor can hear of its lease before the node does.
            if number <= orders.issued
            and (number not in wanted or worker.phase == "gone" or worker.evicted)
        }
        used = {number: worker.used.get(host.id, 0) for number, worker in workers.items()}
        # The driver retires idle actors once a hold has lasted a moment.
        idle = sum(used.get(number, 0) for number in orders.idle - self._ended.keys())
        lag = max(host.headroom - look.headroom, look.returning)
        dying = sum(used[number] for number, since in self._ended.items() if now - since < _DYING_S)
        return Pressure(
            look.headroom,
            host.reserve,
            returning=lag + idle + sum(used[number] for number in self._ended),
            dying=look.imminent + idle + dying,
            crowded=orders.crowded,
            harmless=look.headroom + host.ours == host.cap,
        )

    def _grant(self, now: float, orders: Orders, present: grants.Workers) -> grants.Workers:
        due = any(w.phase == "gated" and orders.leases[w.lease].admitted for w in present.values())
        with self._platform.among_sweeps(now, urgent=due) as pools:
            granted = grants.grant(orders.leases, pools, present) if due else []
            for lease in granted:
                self._platform.open_gate(orders.leases[lease].worker, now)
        return {lease: present[lease]._replace(phase="running") for lease in granted}

    def _keep_guard(
        self,
        now: float,
        orders: Orders,
        host: PoolReading,
        pressure: Pressure,
        present: Mapping[int, WorkerReading],
    ) -> list[Remedy]:
        remedies = self._guard.decide(now, pressure, _occupants(host, orders, present))
        for remedy in remedies:
            self._platform.apply(remedy, orders.leases[remedy.lease].worker, now, pressure)
            self._record(remedy, host, orders, present)
        return remedies

    def _guard_card(
        self,
        now: float,
        orders: Orders,
        card: PoolReading,
        on_host: Pressure,
        present: Mapping[int, WorkerReading],
        workers: Mapping[int, WorkerReading],
    ) -> list[Remedy]:
        tenants = {lease: worker for lease, worker in present.items() if card.id in worker.used}
        if not any(worker.card for worker in tenants.values()):
            return []
        leaving = (n for n, since in self._ended.items() if now - since < self._policy.patience_s)
        returning = sum(
            workers[n].used.get(card.id, 0) for n in {*leaving, *orders.idle} & {*workers}
        )
        remedies = []
        for outcome in self._card_guards[card.id].decide(
            now,
            card,
            _occupants(card, orders, tenants),
            returning=returning,
            seen_out=orders.cards_seen_out,
        ):
            worker = orders.leases[outcome.lease].worker
            if isinstance(outcome, Answer):
                self._asked_at = now
                self._platform.answer(outcome, worker)
                continue
            if outcome.action in ("pause", "evict"):
                self._platform.apply(outcome, worker, now, on_host)
            self._record(outcome, card, orders, present)
            remedies.append(outcome)
        return remedies

    def _record(
        self, remedy: Remedy, pool: PoolReading, orders: Orders, present: grants.Workers
    ) -> None:
        action, lease = remedy.action, remedy.lease
        if action != "suspend" and action != "resume":
            worker, used = orders.leases[lease].worker, present[lease].used.get(pool.id, 0)
            card = pool.id if pool.kind == "gpu" else None
            self._events.append(GuardEvent(action, lease, worker, used, remedy.reason, card))

    def report(self, latest: NodeReading) -> NodeReading:
        """Adds what has happened since the last report."""
        least, self._least = self._least, {}
        events, self._events = tuple(self._events), []
        lows = (least.get(pool.id, (pool.room, pool.headroom)) for pool in latest.pools)
        pools = tuple(
            replace(self._with_sharing(pool), least_room=room, least_headroom=headroom)
            for pool, (room, headroom) in zip(latest.pools, lows, strict=True)
        )
        return replace(latest, pools=pools, events=events)

    def _with_sharing(self, pool: PoolReading) -> PoolReading:
        if (guard := self._card_guards.get(pool.id)) is None:
            return pool
        return replace(pool, most_trials=guard.sharing.most_trials, useful=guard.sharing.useful)

    def forget_order(self) -> None:
        """For when every held trial has been let go behind the guard's back."""
        self._guard = Guard(self._policy)


def _occupants(pool: PoolReading, orders: Orders, workers: grants.Workers) -> list[Occupant]:
    return [Occupant(n, w.used.get(pool.id, 0), orders.leases[n], w) for n, w in workers.items()]
