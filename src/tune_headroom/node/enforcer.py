"""Carries out on a node's processes what the guard's rules decide."""

from collections.abc import Mapping

from tune_headroom.core.pressure import Guard, Occupant, Pressure, Remedy
from tune_headroom.core.readings import GuardEvent, Order, Orders, PoolReading
from tune_headroom.node import suspension
from tune_headroom.node.drain import Parked
from tune_headroom.node.slot import Gate, Position
from tune_headroom.node.workers import Worker, Workers

_DYING_S = 2.0


class Enforcer:
    def __init__(self, workers: Workers, host: str) -> None:
        self.events: list[GuardEvent] = []
        self._workers = workers
        self._host = host
        self._suspender = suspension.Suspender()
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
        """Tells if a trial is having its moment to run, and must be watched closely.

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
        present = {lease: worker for lease, worker in leased.items() if not worker.killed}
        occupants = [self._occupant(w, orders.leases[lease], now) for lease, w in present.items()]
        remedies = self._guard.decide(now, pressure, occupants)
        for remedy in remedies:
            self._apply(remedy, present[remedy.lease], now)
        return any(remedy.action == "resume" for remedy in remedies)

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
        )

    def _apply(self, remedy: Remedy, worker: Worker, now: float) -> None:
        assert worker.slot is not None
        if remedy.action == "suspend":
            if self._suspender.suspend(worker.key, self._workers.signalable(worker), now):
                worker.suspended_at = worker.suspended_at or now
            return
        if remedy.action in ("pause", "evict"):
            suspension.kill(self._workers.signalable(worker))
            worker.killed = True
        if remedy.action != "hold":
            self.resume(worker, now)
        if remedy.action != "resume":
            worker.held = remedy.action == "hold"
            worker.slot.gate = Gate.OPEN if remedy.action == "release" else Gate.CLOSED
            used = worker.used[self._host]
            self.events.append(
                GuardEvent(remedy.action, worker.lease, worker.id, used, remedy.reason)
            )

    def resume(self, worker: Worker, now: float) -> None:
        if worker.suspended_at is not None:
            if worker.slot is not None:
                worker.slot.suspended_seconds += now - worker.suspended_at
            worker.suspended_at = None
            self._suspender.resume(worker.key)

    def close(self) -> None:
        self._suspender.close()
