"""Notices when nothing runs, says why, and ends a sweep whose wait cannot end."""

import math
from collections.abc import Callable

from tune_headroom._ray import cluster
from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.request import Request
from tune_headroom._ray.scaling import Autoscaler
from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import LARGER
from tune_headroom.core.state import Attempt, State
from tune_headroom.diagnostics.driver_size import Driver
from tune_headroom.diagnostics.narrator import Narrator, count
from tune_headroom.diagnostics.shortage import Books, Cause
from tune_headroom.errors import StalledError
from tune_headroom.units import format_bytes, format_seconds

_MEMORY_S = 5.0
_RAY_S = 10.0
"""Longer, since Ray takes a while to get back what the sweep's last trials had."""
_UNEXPLAINED_S = 25.0
_DIAGNOSE_EVERY_S = 5.0
_REPEAT_S = 600.0
_STILL_S = 1.0
_STILL_RUNNING_S = 30.0
"""Longer again, since a healthy trial may rest a while."""
_STARTS_WITHIN_S = 30.0
_MOST_NAMED = 3


class Stalls:
    def __init__(
        self,
        ledger: Ledger,
        experiment: Experiment,
        narrator: Narrator,
        driver: Driver,
        autoscaler: Autoscaler,
        store: Callable[[str], str | None],
        left_groups: Callable[[], list[str]],
        timeout: float | None,
    ) -> None:
        self.reason = ""
        """Of the present stall, once it has been told."""
        self._ledger = ledger
        self._experiment = experiment
        self._narrator = narrator
        self._driver = driver
        self._autoscaler = autoscaler
        self._store = store
        self._left_groups = left_groups
        self._timeout = math.inf if timeout is None else timeout
        self._since: float | None = None
        self._diagnosed_at = self._told_at = -math.inf

    def moved(self, now: float) -> None:
        """A trial has reported or worked, or nothing waits."""
        self._since, self._told_at, self.reason = now, -math.inf, ""

    def look(self, now: float) -> None:
        ledger, unplaced = self._ledger, self._experiment.unplaced()
        running = [a for a in ledger.attempts() if a.admitted and a.ticket.trial not in unplaced]
        waiting = [
            *unplaced,
            *ledger.waiting(),
            *(a.ticket.trial for a in running if a.state is State.HELD),
        ]
        # A trial may also be waiting for a lock that one of our remedies has left taken.
        at_stake = waiting or (
            running and (self._experiment.undrawn or ledger.remedied_at > -math.inf)
        )
        working = any(
            _still(a, ledger, now) < _STILL_S for a in running if a.state is not State.HELD
        )
        if working or not at_stake or (unplaced and self._experiment.actors_are_stopping):
            return self.moved(now)
        self._since = now if self._since is None else self._since
        seconds = now - self._since
        overdue = seconds >= self._timeout
        patience = _STILL_RUNNING_S if running else _MEMORY_S
        if not overdue and (seconds < patience or now - self._diagnosed_at < _DIAGNOSE_EVERY_S):
            return None
        if running:
            return self._tell_of_standstill(running, waiting, now, overdue=overdue)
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

    def _tell_of_standstill(
        self, running: list[Attempt], waiting: list[str], now: float, *, overdue: bool
    ) -> None:
        if not overdue and now - self._told_at < _REPEAT_S:
            return
        names = [self._narrator.names.get(a.ticket.trial, a.ticket.trial) for a in running]
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        behind = f" Waiting behind: {count(len(waiting), 'trial')}." if waiting else ""
        cause = "".join(f"{found}. " for found in self._left_groups()[:_MOST_NAMED]).strip()
        self.reason = f"No report and no work from {', '.join(names[:_MOST_NAMED])}{more}.{behind} "
        self.reason += cause or "Look for a lock, a queue or a server that a trial waits for."
        message = f"nothing has run for {format_seconds(now - (self._since or now))}. {self.reason}"
        self._told_at = now
        self._narrator.note("stall", message)
        if overdue:
            raise StalledError(f"wait_timeout has passed: {message}")

    def _diagnose(
        self, waiting: list[str], seconds: float, *, in_full: bool
    ) -> tuple[str, Cause | None]:
        try:
            for node in self._ledger.nodes.values():
                if wait := node.wait:
                    return wait.trial, self._of_memory(node.id, wait, in_full=in_full)
            if seconds < _RAY_S:
                return waiting[0], None
            books, causes = Books(), {}
            for trial in waiting:
                request = self._experiment.request(trial)
                if repr(request) not in causes:
                    causes[repr(request)] = trial, self._of_ray(books, request, seconds, in_full)
            # One trial that may yet start is reason enough to go on.
            return min(causes.values(), key=lambda found: bool(found[1] and found[1].final))
        except Exception as error:
            return waiting[0], Cause(f"the reason could not be found ({error!r})")

    def _of_memory(self, node_id: str, wait: Decision, *, in_full: bool) -> Cause:
        ledger = self._ledger
        node = ledger.nodes[node_id]
        reason = wait.reason
        if wait.pool != node.host.id:
            return Cause(reason)
        if node is self._driver.node and self._driver.room_taken(ledger.knowledge.durations.base):
            others = node.host.crowded or node.leftovers(node.host) or len(ledger.nodes) > 1
            final = not (
                others or self._autoscaler.could_serve(self._experiment.request(wait.trial))
            )
            if final or in_full:
                room = format_bytes(max(node.host.capacity, 0))
                reason += f". The driver leaves trials only {room}: {self._driver.describe()[:-1]}"
            return Cause(reason, final)
        if in_full and (store := self._store(node_id)):
            reason += f". {store[:-1]}"
        if ledger.largest()["host"] > LARGER * node.host.capacity and self._autoscaler.present:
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


def _still(attempt: Attempt, ledger: Ledger, now: float) -> float:
    """A trial works if any part of it does, on any node."""
    if not attempt.course.began:
        return now - attempt.created_at - _STARTS_WITHIN_S
    parts = (node.workers.get(attempt.worker) for node in ledger.nodes.values())
    return min((part.still for part in parts if part is not None), default=0.0)
