"""This machine as the monitor's `Platform`: real processes, signals and other sweeps."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.pressure import Answer, Pressure, Remedy
from tune_headroom.core.readings import GuardEvent, NodeReading, Orders, PoolReading
from tune_headroom.forkserver.folders import sweep_directory
from tune_headroom.node.cards import Cards
from tune_headroom.node.drain import Drain
from tune_headroom.node.evictions import Evictions
from tune_headroom.node.host import Host
from tune_headroom.node.leftovers import Leftovers
from tune_headroom.node.monitor import Look
from tune_headroom.node.registry import Entry, Registry
from tune_headroom.node.signals import Suspender
from tune_headroom.node.whereabouts import ActorCards
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.probes.host import HostProbe
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.trial.slot import Gate, Position
from tune_headroom.units import MiB

_REGISTRY_EVERY_S = 0.25
_CARDS_EVERY_S = 0.08
_LEAST_LEEWAY = 32 * MiB


@dataclass(frozen=True)
class Brief:
    """What a node is told once about the sweep."""

    sweep: str
    host: PoolRule
    gpu: PoolRule
    enforce: bool = True
    driver: int | None = None
    """The driver's pid, if it runs on this node."""
    name: str = ""
    """The experiment's."""
    gpus: int | None = None
    """How many of this node's cards Ray gives out."""
    actor_cards: Callable[[], ActorCards] = dict


class RealPlatform:
    def __init__(
        self, brief: Brief, node: str, probe: HostProbe, environ: Mapping[str, str], raylet: int
    ) -> None:
        self._brief = brief
        self._node = node
        self._suspender = Suspender()
        self._workers = Workers(brief.sweep, node, raylet, self._suspender)
        self._host = Host(node, probe, brief.host, brief.driver)
        self._drain = Drain(probe.root)
        self._cards = Cards(node, environ, brief.gpu, brief.gpus, brief.driver, brief.actor_cards)
        self._registry = Registry(sweep_directory(brief.sweep, node).name)
        self._leftovers = Leftovers(self._workers)
        self._evictions = Evictions(self._workers, self._host.id)
        self._orders = Orders()
        self._pools: list[PoolReading] = []
        self._entry = Entry(brief.sweep)
        self._others: list[Entry] = []
        self._registered_at = self._cards_at = self._granted_at = 0.0
        self._cores = _cores()

    # Looking

    def pulse(self) -> tuple[int, ...]:
        """A few figures that are cheap to read, and move when any memory does."""
        return (*self._host.probe.pulse(), *self._cards.pulse())

    @property
    def has_asks(self) -> bool:
        return any(worker.asks.is_open for worker in self._workers if worker.alive)

    @property
    def headroom(self) -> int:
        return self._host.headroom

    def is_granting(self, now: float) -> bool:
        """Whether a trial is about to be let run, or has just been."""
        ready = {w.id: w for w in self._workers if w.slot is not None}
        due = any(
            order.admitted
            and (w := ready.get(order.worker))
            and not (w.lease == lease and w.granted)
            for lease, order in self._orders.leases.items()
        )
        return due or now - self._granted_at < (1.0 if self._pools[1:] else 0.2)

    def is_settled(self, now: float) -> bool:
        """Whether anything more to do would show in the machine's memory first."""
        steady = {w.lease for w in self._workers if w.phase in ("gated", "running") and not w.held}
        busy = self.is_granting(now) or any(w.killed and w.alive for w in self._workers)
        return steady >= self._orders.leases.keys() and not busy

    def look(self, now: float, orders: Orders) -> Look:
        self._orders, workers, host = orders, self._workers, self._host
        workers.refresh(now, {order.worker for order in orders.leases.values()}, host.id)
        cards, arrived = self._pools[1:], [worker for worker in workers if worker.has_arrived]
        # What one trial has freed must be seen apart from what the next one takes.
        pressing = arrived or self.is_granting(now) or any(w.asks.is_unheard for w in workers)
        if pressing or now - self._cards_at >= _CARDS_EVERY_S:
            self._cards_at, cards = now, self._cards.read(now, workers)
        for worker in arrived:
            worker.receive(host.id, Gate.CLOSED if self._brief.enforce else Gate.OPEN)
        for worker in workers:
            worker.follow(now, host.id, workers.trees)
        ours, servers = sum(worker.used[host.id] for worker in workers), workers.fork_servers.total
        self._pools = [
            host.read(now, ours, workers.trees, self._others, workers.shared, servers),
            *cards,
        ]
        freed = (0, 0)
        if host.machine_is_the_limit and self._brief.enforce:
            freed = self._drain.watch(now, host.headroom + ours, host.headroom)
        return Look(
            self._reading(now, self._pools), host.headroom, *freed, hurry=bool(self._evictions)
        )

    def latest(self, now: float) -> NodeReading:
        """As of the last look, for the driver."""
        return replace(
            self._reading(now, [self._with_promises(pool, owed=True) for pool in self._pools]),
            oom_kills=self._host.probe.oom_kills(),
            faults=tuple(self._cards.faults()),
        )

    def _reading(self, now: float, pools: Sequence[PoolReading]) -> NodeReading:
        host, unread = self._host.id, not self._cards.fresh
        return NodeReading(
            tuple(pools),
            {
                w.id: w.reading(now, host, has_cards=len(pools) > 1, unread=unread)
                for w in self._workers
            },
            driver=self._host.driver_bytes,
            cores=self._cores,
            fork_servers=self._workers.fork_servers.total,
        )

    # Other sweeps

    @contextmanager
    def among_sweeps(self, now: float, *, urgent: bool) -> Iterator[Sequence[PoolReading]]:
        if not urgent and now - self._registered_at < _REGISTRY_EVERY_S:
            yield ()
            return
        with self._registry.locked():
            self._registered_at, self._others = now, self._registry.others()
            yield [self._with_promises(pool, owed=False) for pool in self._pools]
            self._register()

    def _register(self) -> None:
        host, leases = self._host.id, self._orders.leases
        running = [
            (leases[w.lease], w)
            for w in self._workers
            if w.lease in leases and w.granted and w.alive
        ]
        promised = dict.fromkeys((_resource(pool.id) for pool in self._pools), 0)
        for order, worker in running:
            # Others cannot see our plan, so they get no share of what is on loan.
            cards = {pool: max(need, order.card_soon) for pool, need in order.needs.items()}
            for pool, need in {**cards, host: order.expected}.items():
                unspent = max(need - worker.used.get(pool, 0), 0)
                promised[_resource(pool)] = promised.get(_resource(pool), 0) + unspent
        promised["host"] += max((order.upper - order.expected for order, _ in running), default=0)
        self._entry = Entry(
            self._brief.sweep,
            held={_resource(pool.id): pool.ours for pool in self._pools},
            promised=promised,
            wanted={_resource(pool): count for pool, count in self._orders.wanted.items()},
            pids=sorted(self._workers.trees.all_pids()),
            granted_at=self._granted_at,
            name=self._brief.name,
            scopes=self._host.probe.scopes(),
        )
        self._registry.post(self._entry)

    def _with_promises(self, pool: PoolReading, *, owed: bool) -> PoolReading:
        resource = _resource(pool.id)
        claims = [
            (e, e.promised.get(resource, 0) + owed * e.owed_before(self._entry, resource))
            for e in self._others
        ]
        if not claims:
            return pool
        on_card = pool.kind == "gpu"
        promised = sum(count for _, count in claims) if on_card else self._host.taken_by(claims)
        beside = (entry for entry in self._others if on_card or self._host.is_shared_with(entry))
        held = sum(entry.held.get(resource, 0) for entry in beside)
        return replace(pool, promised=promised, other_sweeps=held)

    # Acting

    def open_gate(self, worker: int, now: float) -> None:
        granted = self._workers[worker]
        assert granted.slot is not None
        granted.granted, granted.slot.gate, self._granted_at = True, Gate.OPEN, now

    def apply(self, remedy: Remedy, worker: int, now: float, pressure: Pressure) -> None:
        target, action = self._workers[worker], remedy.action
        assert target.slot is not None
        if action == "hold":
            target.held, target.slot.gate = True, Gate.CLOSED
        elif action == "suspend":
            if self._suspender.suspend(target.key, self._workers.signalable(target), now):
                target.suspended_at = target.suspended_at or now
        elif action == "resume":
            self._resume(target, now)
        elif action == "release":
            self._release(target, now)
        elif action in ("pause", "evict"):
            leeway = None if _is_deadly(pressure) else max(pressure.headroom // 2, _LEAST_LEEWAY)
            self._evictions.begin(target, now, leeway)
            self._release(target, now)

    def answer(self, answer: Answer, worker: int) -> None:
        self._workers[worker].asks.answer(answer)

    def _release(self, worker: Worker, now: float) -> None:
        if worker.held and worker.slot is not None and not worker.killed:
            worker.slot.gate = Gate.OPEN
        worker.held = False
        self._resume(worker, now)

    def _resume(self, worker: Worker, now: float) -> None:
        if worker.suspended_at is not None:
            if worker.slot is not None:
                worker.slot.suspended_seconds += now - worker.suspended_at
            worker.suspended_at = None
            self._suspender.resume(worker.key)

    def tidy(self, now: float, ended: Mapping[int, float], pressure: Pressure) -> list[GuardEvent]:
        orders = self._orders
        self._evictions.tend(now, at_once=_is_deadly(pressure))
        for worker in self._workers:
            worker.ended_at = ended.get(worker.id)
            if worker.lease not in orders.leases:
                self._resume(worker, now)
                worker.held = False
                if worker.slot is not None and worker.lease <= orders.issued and not worker.killed:
                    worker.slot.gate = Gate.CANCELLED
            elif worker.slot is not None:
                worker.slot.until_eviction = pressure.headroom - pressure.reserve // 2
        if not self._brief.enforce:
            return []
        return self._leftovers.tend(now, [w for w in self._workers if w.id in ended], orders.wanted)

    def stand_down(self, now: float, orders: Orders) -> None:
        """For when rounds fail: holds nothing, and lets run whatever the driver says may."""
        for slot in self._workers.open_slots():
            if slot.position == Position.BEFORE_START and (order := orders.leases.get(slot.lease)):
                slot.gate, slot.gate_for = Gate.OPEN if order.admitted else Gate.CLOSED, slot.lease
        for worker in self._workers:
            self._release(worker, now)
            worker.asks.attend(None)
        self._evictions.tend(now, at_once=True)

    def close(self) -> None:
        """Leaves nothing suspended, and nobody waiting at a gate."""
        self._evictions.tend(0.0, at_once=True)
        self._suspender.close()
        for worker in self._workers:
            if worker.slot is not None:
                worker.slot.gate = Gate.CANCELLED
        self._registry.close()
        self._registry.clear_abandoned()
        self._cards.close()
        shutil.rmtree(sweep_directory(self._brief.sweep, self._node), ignore_errors=True)


def _is_deadly(pressure: Pressure) -> bool:
    return pressure.headroom < 0 and not pressure.harmless


def preview(brief: Brief, node: str, probe: HostProbe) -> NodeReading:
    """A reading of a node on which nothing of the sweep runs yet, taken without an agent."""
    host = Host(node, probe, brief.host, os.getpid())
    pool = host.read(time.monotonic(), 0, ProcessTrees(), [])
    return NodeReading((pool,), {}, driver=host.driver_bytes, cores=_cores())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _resource(pool: str) -> str:
    """What a pool is called among sweeps, which know one machine by different node ids."""
    return pool.partition("/")[2]
