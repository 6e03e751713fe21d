"""Notices when nothing runs, says why, and ends a sweep whose wait cannot end."""

import math
from collections.abc import Callable

from tune_headroom.core.decisions import Decision
from tune_headroom.core.planner import Planner
from tune_headroom.explain.narrator import Narrator
from tune_headroom.tune.driver import Driver
from tune_headroom.tune.errors import StalledError
from tune_headroom.tune.internals import cluster
from tune_headroom.tune.internals.actors import Request
from tune_headroom.tune.internals.insides import Insides
from tune_headroom.tune.scaling import Autoscaler
from tune_headroom.tune.shortage import Books, Cause
from tune_headroom.units import format_bytes, format_seconds

_MEMORY_S = 5.0
_RAY_S = 10.0
"""Longer, since Ray takes a while to get back what the sweep's last trials had."""
_UNEXPLAINED_S = 25.0
_DIAGNOSE_EVERY_S = 5.0
_REPEAT_S = 600.0


class Stalls:
    def __init__(
        self,
        planner: Planner,
        insides: Insides,
        narrator: Narrator,
        driver: Driver,
        autoscaler: Autoscaler,
        store: Callable[[str], str | None],
        timeout: float | None,
    ) -> None:
        self.reason = ""
        """Of the present stall, once it has been told."""
        self._planner = planner
        self._insides = insides
        self._narrator = narrator
        self._driver = driver
        self._autoscaler = autoscaler
        self._store = store
        self._timeout = math.inf if timeout is None else timeout
        self._since: float | None = None
        self._diagnosed_at = self._told_at = -math.inf

    def moved(self) -> None:
        """A trial has run, if only between two looks."""
        self._since, self._told_at, self.reason = None, -math.inf, ""

    def look(self, now: float) -> None:
        planner, unplaced = self._planner, self._insides.unplaced()
        if any(lease.go and lease.ticket.trial not in unplaced for lease in planner.leases()):
            return self.moved()
        waiting = [*unplaced, *planner.waiting()]
        if not waiting or (unplaced and self._insides.actors_are_stopping):
            return self.moved()
        self._since = now if self._since is None else self._since
        seconds = now - self._since
        overdue = seconds >= self._timeout
        if not overdue and (seconds < _MEMORY_S or now - self._diagnosed_at < _DIAGNOSE_EVERY_S):
            return None
        self._diagnosed_at = now
        due = overdue or now - self._told_at >= _REPEAT_S
        trial, cause = self._diagnose(waiting, math.inf if overdue else seconds, in_full=due)
        if cause is None or not (due or cause.final):
            return None
        self.reason = f"{self._narrator.names.get(trial, trial)} waits: {cause.reason}."
        message = f"nothing has run for {format_seconds(seconds)}. {self.reason}"
        if cause.final:
            message += " Waiting cannot help, so the sweep ends here; Tuner.restore takes it up."
        self._told_at = now
        self._narrator.note("stall", message)
        if cause.final or overdue:
            raise StalledError(message if cause.final else f"wait_timeout has passed: {message}")
        return None

    def _diagnose(
        self, waiting: list[str], seconds: float, *, in_full: bool
    ) -> tuple[str, Cause | None]:
        try:
            for node, wait in self._planner.blocked.items():
                return wait.trial, self._of_memory(node, wait, in_full=in_full)
            if seconds < _RAY_S:
                return waiting[0], None
            books, causes = Books(), {}
            for trial in waiting:
                request = self._insides.request(trial)
                if repr(request) not in causes:
                    causes[repr(request)] = trial, self._of_ray(books, request, seconds, in_full)
            # One trial that may yet start is reason enough to go on.
            return min(causes.values(), key=lambda found: bool(found[1] and found[1].final))
        except Exception as error:
            return waiting[0], Cause(f"the reason could not be found ({error!r})")

    def _of_memory(self, node_id: str, wait: Decision, *, in_full: bool) -> Cause:
        planner = self._planner
        node = planner.nodes[node_id]
        reason = wait.reason
        if wait.pool != node.host.id:
            return Cause(reason)
        if node is self._driver.node and self._driver.room_taken(planner.knowledge.timer.base):
            others = node.host.crowded or node.leftovers(node.host) or len(planner.nodes) > 1
            final = not (others or self._autoscaler.could_serve(self._insides.request(wait.trial)))
            if final or in_full:
                room = format_bytes(max(node.host.capacity, 0))
                reason += f". The driver leaves trials only {room}: {self._driver.describe()[:-1]}"
            return Cause(reason, final)
        if in_full and (store := self._store(node_id)):
            reason += f". {store[:-1]}"
        if planner.largest()["host"] > 1.05 * node.host.capacity and self._autoscaler.present:
            reason += ". The autoscaler has been asked for a node"
        return Cause(reason)

    def _of_ray(self, books: Books, request: Request, seconds: float, full: bool) -> Cause | None:
        impossible = books.beyond_every_node(request)
        cause = impossible or books.held_by_the_sweep_itself(request)
        if cause is None:
            cause = books.held_by_others(request) if full else None
            if cause is None and seconds >= _UNEXPLAINED_S:
                return Cause("Ray has not placed it, or no node has reported its memory yet")
            return cause
        if self._autoscaler.could_serve(request):
            if impossible and seconds < _UNEXPLAINED_S:
                return None
            reason = "no node can run it yet" if impossible else cause.reason
            return Cause(f"{reason}. The autoscaler has been asked for a node")
        # The workers of a cluster that is started by hand, as under Slurm, may just be late.
        if impossible and not (cluster.is_embedded() or self._autoscaler.present):
            return Cause(f"{cause.reason}. It waits in case such a node joins")
        return cause
