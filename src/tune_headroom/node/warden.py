"""A node's share of the work, free of Ray: measure, grant leases and keep guard."""

import os
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core import grants
from tune_headroom.core.readings import (
    NodeReading,
    Orders,
    PoolReading,
    WorkerReading,
)
from tune_headroom.forking.folders import sweep_directory
from tune_headroom.node.board import Board, Notice
from tune_headroom.node.cards import Cards, needed
from tune_headroom.node.drain import NOTHING_PARKED, Drain
from tune_headroom.node.enforcer import Enforcer
from tune_headroom.node.host import Host
from tune_headroom.node.leftovers import Leftovers
from tune_headroom.node.progress import Progress
from tune_headroom.node.slot import Gate, Position, Slot
from tune_headroom.node.workers import Worker, Workers
from tune_headroom.probes.host import HostProbe
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.units import GiB, MiB

QUICK_S = 0.02
CALM_S = 0.1
_GROWTH_PER_CORE = 2 * GiB
"""Bytes a second that one core can fault in."""
_BOARD_EVERY_S = 0.25
_CARDS_EVERY_S = 0.08
_STILL_S = 1.0
_MOST_DRIFT = 16 * MiB


@dataclass(frozen=True)
class Brief:
    """What a node is told once about the sweep."""

    sweep: str
    host: PoolRule
    gpu: PoolRule
    enforce: bool = True
    driver: int | None = None
    """The driver's pid, if it runs on this node."""


@dataclass(frozen=True)
class _Round:
    at: float
    gist: object
    """Of the orders."""
    pulse: tuple[int, ...]
    delay: float


class Warden:
    """Not thread-safe."""

    def __init__(
        self, brief: Brief, node: str, probe: HostProbe, environ: Mapping[str, str], raylet: int
    ) -> None:
        self.orders: Orders | None = None
        self._brief = brief
        self._node = node
        self._workers = Workers(brief.sweep, node, raylet)
        self._host = Host(node, probe, brief.host, brief.driver)
        self._drain = Drain(probe.root)
        self._cards = Cards(node, environ, brief.gpu)
        self._board = Board(sweep_directory(brief.sweep, node).name)
        self._leftovers = Leftovers(self._workers)
        self._enforcer = Enforcer(self._workers, self._host.id)
        self._pools: list[PoolReading] = []
        self._least: dict[str, tuple[int, int]] = {}
        self._notice = Notice(brief.sweep)
        self._others: list[Notice] = []
        self._board_at = self._cards_at = self._granted_at = 0.0
        self._cores = _cores()
        self._last_round: _Round | None = None

    def tick(self) -> float:
        """One round, unless a glance shows that nothing moves. Gives the seconds until the next."""
        now, orders, last = time.monotonic(), self.orders, self._last_round
        if orders is None:
            return CALM_S
        pulse = (*self._host.probe.pulse(), *self._cards.pulse())
        gist = ({lease: order.go for lease, order in orders.leases.items()}, orders.spares)
        if last and now - last.at < _STILL_S and (last.gist, len(last.pulse)) == (gist, len(pulse)):
            drift = min(max(self._host.headroom // 32, MiB), _MOST_DRIFT)
            if all(abs(new - old) < drift for new, old in zip(pulse, last.pulse, strict=True)):
                return last.delay
        delay = self._round(now, orders)
        settled = self._is_settled(now, orders)
        self._last_round = _Round(now, gist, pulse, delay) if settled else None
        return delay

    def stand_down(self) -> None:
        """For when rounds fail: holds nothing, and lets run whatever the driver says may."""
        leases = self.orders.leases if self.orders else {}
        for slot in self._workers.open_slots():
            if slot.position == Position.BEFORE_START and slot.lease in leases:
                slot.gate = Gate.OPEN if leases[slot.lease].go else Gate.CLOSED
                slot.gate_for = slot.lease
        self._last_round = None
        self._enforcer.stand_down(time.monotonic())

    def _is_settled(self, now: float, orders: Orders) -> bool:
        """Whether anything more to do would show in the machine's memory first."""
        steady = {w.lease for w in self._workers if w.phase in ("gated", "running") and not w.held}
        busy = self._is_granting(now, orders) or any(w.killed and w.alive for w in self._workers)
        return steady >= orders.leases.keys() and not busy

    def _round(self, now: float, orders: Orders) -> float:
        self._measure(now, orders)
        leased = {
            w.lease: w for w in self._workers if w.lease in orders.leases and w.slot and w.alive
        }
        ended = self._let_go_of_ended(now, orders)
        if not self._brief.enforce:
            return CALM_S
        self._grant(now, orders, leased)
        host, headroom = self._pools[0], self._host.headroom
        parked = NOTHING_PARKED
        if self._host.machine_is_the_limit:
            parked = self._drain.watch(now, headroom + host.ours, headroom)
        hurry = self._enforcer.keep_guard(now, orders, host, headroom, parked, leased, ended)
        self._enforcer.events += self._leftovers.tend(now, ended, orders.wanted)
        if hurry:
            return QUICK_S / 4
        fastest = _GROWTH_PER_CORE * self._cores if leased else _GROWTH_PER_CORE
        until_line = (headroom - host.reserve) / fastest / 2
        return QUICK_S if self._is_granting(now, orders) else min(max(until_line, QUICK_S), CALM_S)

    def _is_granting(self, now: float, orders: Orders) -> bool:
        """Whether a trial is about to be let run, or has just been."""
        ready = {w.id: w for w in self._workers if w.slot is not None}
        due = any(
            order.go and (w := ready.get(order.worker)) and not (w.lease == lease and w.granted)
            for lease, order in orders.leases.items()
        )
        return due or now - self._granted_at < (1.0 if self._pools[1:] else 0.2)

    def _measure(self, now: float, orders: Orders) -> None:
        host = self._host.id
        self._workers.refresh(now, {order.worker for order in orders.leases.values()}, host)
        cards = self._pools[1:]
        slots = {worker: worker.slot for worker in self._workers if worker.slot is not None}
        arrived = [w for w, slot in slots.items() if slot.position and slot.gate_for != slot.lease]
        # What one trial has freed must be seen apart from what the next one takes.
        if arrived or self._is_granting(now, orders) or now - self._cards_at >= _CARDS_EVERY_S:
            self._cards_at, cards = now, self._cards.read(now, self._workers)
        for guest in (worker for worker in self._workers if worker not in slots):
            # It has no clock of its own, as it is another node's trial or has yet to start.
            guest.found_at = guest.found_at or now
            self._note_progress(guest, now - guest.found_at, -1.0)
        for worker, slot in slots.items():
            if worker in arrived:
                self._receive(worker, slot)
            self._follow(worker, slot, now)
        ours = sum(worker.used[host] for worker in self._workers)
        trees, shared = self._workers.trees, self._workers.shared
        self._pools = [
            self._host.read(now, ours, trees, self._others, shared, self._workers.templates.total),
            *cards,
        ]
        for pool in self._pools:
            # Kills go by the kernel's own figure, however much is on its way back.
            left = self._host.headroom if pool.id == host else pool.headroom
            room, headroom = self._least.get(pool.id, (pool.room, left))
            self._least[pool.id] = (min(room, pool.room), min(headroom, left))

    def _receive(self, worker: Worker, slot: Slot) -> None:
        """An actor has come to its gate with a new lease."""
        slot.gate = Gate.CLOSED if self._brief.enforce else Gate.OPEN
        slot.suspended_seconds, slot.host_peak, slot.gpu_peak = 0.0, 0, 0
        slot.host_base = worker.used[self._host.id]
        slot.gate_for = slot.lease
        worker.granted, worker.peak, worker.at_gate = False, {}, dict(worker.used)
        worker.progress = Progress()

    def _follow(self, worker: Worker, slot: Slot, now: float) -> None:
        host = self._host.id
        slot.heartbeat = now
        if slot.position == Position.NOT_READY or slot.gate_for != slot.lease:
            return
        worker.lease, worker.base = slot.lease, slot.host_base
        if slot.position != Position.BEFORE_START and not worker.granted:
            # An earlier agent granted it, or none was asked.
            worker.granted = True
            slot.gate = Gate.EVICTED if slot.gate == Gate.EVICTED else Gate.OPEN
        if worker.granted and worker.ended_at is None and worker.suspended_at is None:
            self._note_progress(worker, slot.worked(now), slot.reported_at)
        if slot.peaks_epoch != slot.epoch:
            slot.host_peak, slot.gpu_peak, worker.peak = 0, 0, {}
            slot.peaks_epoch = slot.epoch
        elif worker.granted and worker.ended_at is None:
            slot.host_peak = worker.peak[host] = max(slot.host_peak, worker.used[host])
            slot.gpu_peak = max((n for p, n in self._peaks(worker).items() if p != host), default=0)

    def _note_progress(self, worker: Worker, worked: float, reported_at: float) -> None:
        effort = partial(self._workers.trees.effort, worker.key)
        worker.progress.note(worked, reported_at, worker.used[self._host.id], effort)

    def _peaks(self, worker: Worker) -> dict[str, int]:
        slot, host = worker.slot, self._host.id
        return {
            pool: peak if pool == host or slot is None else needed(peak, worker.used[pool], slot)
            for pool, peak in worker.peak.items()
        }

    def _let_go_of_ended(self, now: float, orders: Orders) -> list[Worker]:
        wanted = {order.worker for order in orders.leases.values()} | orders.spares
        ended = []
        for worker in self._workers:
            if worker.lease not in orders.leases:
                self._enforcer.resume(worker, now)
                worker.held = False
                # An actor can hear of its lease before the agent does.
                if worker.slot is not None and worker.lease <= orders.issued and not worker.killed:
                    worker.slot.gate = Gate.CANCELLED
            if worker.id in wanted and worker.alive and not worker.killed:
                worker.ended_at = None
            elif worker.id <= orders.issued:
                worker.ended_at = worker.ended_at or now
                ended.append(worker)
        return ended

    def _grant(self, now: float, orders: Orders, leased: Mapping[int, Worker]) -> None:
        gated = {
            lease: worker.used
            for lease, worker in leased.items()
            if worker.phase == "gated" and orders.leases[lease].go and self._on_its_cards(worker)
        }
        if not gated and now - self._board_at < _BOARD_EVERY_S:
            return
        with self._board.locked():
            self._board_at, self._others = now, self._board.others()
            running = {lease: w.used for lease, w in leased.items() if w.granted}
            pools = [self._with_promises(pool, owed=False) for pool in self._pools]
            for lease in grants.grant(orders.leases, pools, running, gated):
                worker = leased[lease]
                assert worker.slot is not None
                if self._would_be_confused(worker, leased.values()):
                    continue
                worker.granted, worker.slot.gate, self._granted_at = True, Gate.OPEN, now
            self._post(orders, leased)

    def _would_be_confused(self, worker: Worker, others: Iterable[Worker]) -> bool:
        """Where only a card's total can be read, two first allocations cannot be told apart."""
        cards = [p.id for p in self._pools if p.solo_start and p.id in (worker.cards or ())]
        return any(other.is_yet_to_touch(card) for other in others for card in cards)

    def _on_its_cards(self, worker: Worker) -> bool:
        assert self.orders is not None and worker.slot is not None
        if not self._cards.fresh and worker.slot.asked_for_gpu:
            return False
        if not self._pools[1:] or not worker.slot.asked_for_gpu:
            return True
        planned = self.orders.leases[worker.lease].upfront.keys() - {self._host.id}
        known = {pool.id for pool in self._pools}
        return worker.cards is not None and (not planned or known & {*worker.cards} <= planned)

    def _post(self, orders: Orders, leased: Mapping[int, Worker]) -> None:
        used = {lease: worker.used for lease, worker in leased.items() if worker.granted}
        # Others cannot see our plan, so they get no share of what is on loan.
        full = {
            lease: replace(
                order, upfront={**order.upfront, self._host.id: order.claim - order.doubt}
            )
            for lease, order in orders.leases.items()
        }
        promised = {_resource(p.id): grants.unspent(full, used, p.id) for p in self._pools}
        promised["host"] += max((orders.leases[lease].doubt for lease in used), default=0)
        self._notice = Notice(
            self._brief.sweep,
            held={_resource(pool.id): pool.ours for pool in self._pools},
            promised=promised,
            wanted={_resource(pool): count for pool, count in orders.wanted.items()},
            pids=sorted(self._workers.trees.all_pids()),
            granted_at=self._granted_at,
        )
        self._board.post(self._notice)

    def _with_promises(self, pool: PoolReading, *, owed: bool) -> PoolReading:
        resource = _resource(pool.id)
        promised = sum(
            notice.promised.get(resource, 0)
            + (notice.owed_before(self._notice, resource) if owed else 0)
            for notice in self._others
        )
        held = sum(notice.held.get(resource, 0) for notice in self._others)
        return replace(pool, promised=promised, other_sweeps=held) if self._others else pool

    def reading(self) -> NodeReading:
        now = time.monotonic()
        pools = []
        for pool in self._pools:
            room, headroom = self._least.pop(pool.id, (pool.room, pool.headroom))
            pool = replace(pool, least_room=room, least_headroom=headroom)
            pools.append(self._with_promises(pool, owed=True))
        events, self._enforcer.events = tuple(self._enforcer.events), []
        return NodeReading(
            tuple(pools),
            {worker.id: self._describe(worker, now) for worker in self._workers},
            events,
            self._host.probe.oom_kills(),
            self._host.driver_bytes,
            tuple(self._cards.faults()),
            self._cores,
            self._workers.templates.total,
        )

    def _describe(self, worker: Worker, now: float) -> WorkerReading:
        slot = worker.slot
        return WorkerReading(
            worker.lease,
            worker.phase,
            dict(worker.used),
            self._peaks(worker),
            worker.base,
            sum(worker.at_gate.values()),
            slot.worked(worker.suspended_at or now) if slot else 0.0,
            worker.held,
            worker.cards,
            slot.pid if slot else None,
            slot.greedy.decode(errors="ignore") or None if slot else None,
            worker.progress.idle,
        )

    def close(self) -> None:
        """Leaves nothing suspended, and nobody waiting at a gate."""
        self._enforcer.close()
        for worker in self._workers:
            if worker.slot is not None:
                worker.slot.gate = Gate.CANCELLED
        self._board.close()
        self._board.clear_abandoned()
        self._cards.close()
        shutil.rmtree(sweep_directory(self._brief.sweep, self._node), ignore_errors=True)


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
