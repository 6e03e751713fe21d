"""Carries out on a node's processes what the guard's rules decide."""

from collections.abc import Mapping

from tune_headroom.core.pressure import Guard, Occupant, Pressure, Remedy
from tune_headroom.core.readings import GuardEvent, Order, Orders, PoolReading
from tune_headroom.node import suspension
from tune_headroom.node.drain import Parked
from tune_headroom.node.evictions import Evictions
from tune_headroom.node.slot import UNWIND_WITHIN_S, Gate, Position
from tune_headroom.node.workers import Worker, Workers
from tune_headroom.units import MiB

_DYING_S = UNWIND_WITHIN_S + 0.5
_LEAST_LEEWAY = 16 * MiB


class Enforcer:
    def __init__(self, workers: Workers, host: str) -> None:
        self.events: list[GuardEvent] = []
        self._workers = workers
        self._host = host
        self._suspender = suspension.Suspender()
        self._evictions = Evictions(workers, host)
        self._guard = Guard()

    def keep_guard(
        self,
        now: float,
        orders: Orders,
        host: PoolReading,
        headroom: int,
        parked: Parked,
        leased: Mapping[int, Worker],
        ended: list[Worker],
    ) -> bool:
        """Tells if a trial is unwinding or having its moment to run, and must be watched closely.

        `headroom` is by the kernel's own figure, which may lag behind the pool's.
        """
        # The driver retires idle actors once a hold has lasted a moment.
        idle = [w for w in self._workers if w.lease not in orders.leases and w.id in orders.spares]
        dying = [w for w in ended if now - (w.ended_at or now) < _DYING_S] + idle
        lag = max(host.headroom - headroom, parked.returning)
        pressure = Pressure(
            headroom,
            host.reserve,
            returning=lag + sum(worker.used[host.id] for worker in ended + idle),
            dying=parked.imminent + sum(worker.used[host.id] for worker in dying),
            crowded=orders.crowded,
            harmless=headroom + host.ours == host.cap,
        )
        past_the_limit = headroom < 0 and not pressure.harmless
        self._evictions.tend(now, at_once=past_the_limit)
        leeway = None if past_the_limit else max(headroom // 2, _LEAST_LEEWAY)
        present = {lease: worker for lease, worker in leased.items() if not worker.killed}
        occupants = [self._occupant(w, orders.leases[lease], now) for lease, w in present.items()]
        remedies = self._guard.decide(now, pressure, occupants)
        for remedy in remedies:
            self._apply(remedy, present[remedy.lease], now, leeway)
        for worker in present.values():
            assert worker.slot is not None
            worker.slot.until_eviction = headroom - host.reserve // 2
        return bool(self._evictions) or any(remedy.action == "resume" for remedy in remedies)

    def _occupant(self, worker: Worker, order: Order, now: float) -> Occupant:
        slot = worker.slot
        assert slot is not None
        worked = slot.worked(worker.suspended_at or now)
        return Occupant(
            worker.lease,
            worker.used[self._host],
            order.claim,
            order.rank,
            work=0.0 if slot.is_saved else max(worked - max(slot.saved_at, 0.0), 1e-3),
            worth=order.worth,
            rest=order.rest,
            plateau=order.plateau,
            at_gate=slot.position == Position.BETWEEN_REPORTS,
            started=worker.granted,
            pausable=bool(slot.pausable),
            protected=order.protected,
            stalled=worker.progress.stalled,
            overdue=worker.progress.overdue,
        )

    def _apply(self, remedy: Remedy, worker: Worker, now: float, leeway: int | None) -> None:
        assert worker.slot is not None
        if remedy.action == "suspend":
            if self._suspender.suspend(worker.key, self._workers.signalable(worker), now):
                worker.suspended_at = worker.suspended_at or now
            return
        if remedy.action == "resume":
            self.resume(worker, now)
            return
        if remedy.action == "hold":
            worker.held, worker.slot.gate = True, Gate.CLOSED
        elif remedy.action == "release":
            self.release(worker, now)
        elif remedy.action != "turn":
            self._evictions.begin(worker, now, leeway)
            self.release(worker, now)
        used = worker.used[self._host]
        self.events.append(GuardEvent(remedy.action, worker.lease, worker.id, used, remedy.reason))

    def release(self, worker: Worker, now: float) -> None:
        if worker.held and worker.slot is not None and not worker.killed:
            worker.slot.gate = Gate.OPEN
        worker.held = False
        self.resume(worker, now)

    def stand_down(self, now: float) -> None:
        """Lets every held trial go, and forgets the order."""
        self._guard = Guard()
        for worker in self._workers:
            self.release(worker, now)
        self._evictions.tend(now, at_once=True)

    def resume(self, worker: Worker, now: float) -> None:
        if worker.suspended_at is not None:
            if worker.slot is not None:
                worker.slot.suspended_seconds += now - worker.suspended_at
            worker.suspended_at = None
            self._suspender.resume(worker.key)

    def close(self) -> None:
        self._evictions.tend(0.0, at_once=True)
        self._suspender.close()
