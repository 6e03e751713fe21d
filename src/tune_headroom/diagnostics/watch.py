"""Looks at a sweep now and then for what the user should hear of."""

import html
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psutil

from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.fleet import Fleet, Post
from tune_headroom._ray.gauges import Gauges
from tune_headroom._ray.scaling import Scaling
from tune_headroom.config import HeadroomConfig
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import HostMayCome
from tune_headroom.core.readings import NodeReading
from tune_headroom.core.state import Attempt
from tune_headroom.diagnostics import advice, cards, shipping
from tune_headroom.diagnostics.caps import on_caps
from tune_headroom.diagnostics.choices import on_choices
from tune_headroom.diagnostics.driver_size import Driver
from tune_headroom.diagnostics.faults import Faults
from tune_headroom.diagnostics.leaks import on_kept, on_leak
from tune_headroom.diagnostics.narrator import Narrator, count
from tune_headroom.diagnostics.outside import Growth, LeftGroups
from tune_headroom.diagnostics.stalls import Stalls
from tune_headroom.diagnostics.stores import on_store
from tune_headroom.runtime import Runtime
from tune_headroom.terminal import plain
from tune_headroom.units import format_seconds

_LOOK_EVERY_S = 1.0
_SURVEY_EVERY_S = 5.0
_SILENT_S = 10.0
_CAPPED_S = 60.0
_NO_REPORT_S = 20.0
_MOST_SHOWN = 3


class Watch:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        scaling: Scaling,
        narrator: Narrator,
        faults: Faults,
        config: HeadroomConfig,
        experiment: Experiment,
    ) -> None:
        self.status = ""
        """Lines for Tune's progress output. Empty while nothing waits."""
        self._runtime = runtime
        self._ledger = ledger = runtime.ledger
        self._fleet = fleet
        self._narrator = narrator
        self._faults = faults
        self._experiment = experiment
        self._driver = Driver(experiment)
        self._scaling = scaling
        self._gauges: Gauges | None = None
        self._growth: dict[str, Growth] = defaultdict(Growth)
        self._groups = LeftGroups(ledger, fleet.sweep)
        self.stalls = Stalls(
            ledger,
            experiment,
            narrator,
            self._driver,
            self._scaling.autoscaler,
            lambda node: on_store(fleet.posts[node], fleet.system_config, may_block=True),
            lambda: self._groups.found,
            config.wait_timeout,
        )
        self._began: float | None = None
        self._looked_at = self._surveyed_at = self._stores_read_at = -math.inf
        self._silent: set[str] = set()

    def look(self, now: float) -> None:
        if self._began is None:
            if not self._ledger.tickets:
                return
            self._began = now
            self._try(now, self._check_trainable, self._check_param_space, self._check_choices)
        if now - self._looked_at < _LOOK_EVERY_S:
            return
        self._looked_at = now
        self._try(now, self._scale, self._check_silence, self._check_requests, self._check_driver)
        self._try(now, self._check_cards, self._check_outside)
        self._try(now, self._check_leaks, self.stalls.look, self._describe_waits)
        if now - self._surveyed_at >= _SURVEY_EVERY_S:
            self._surveyed_at = now
            self._try(now, self._publish, self._check_checkpoint, self._check_caps)
            self._try(now, self._check_stores, self._check_groups)

    def _try(self, now: float, *checks: Callable[[float], None]) -> None:
        for check in checks:
            with self._faults.contained(check.__qualname__):
                check(now)

    def _once(self, code: str, message: str | None) -> None:
        if message:
            self._narrator.once(code, message)

    def _name(self, trial: str) -> str:
        return self._narrator.names.get(trial, trial)

    # Before the first trial

    def _check_trainable(self, now: float) -> None:
        self._once("large-trainable", shipping.on_trainable(self._experiment))

    def _check_param_space(self, now: float) -> None:
        self._once("large-param-space", shipping.on_param_space(self._experiment))

    def _check_choices(self, now: float) -> None:
        if searcher := self._experiment.learning_searcher:
            self._once("long-choice", on_choices(self._experiment.choices(), searcher))

    # As the sweep runs

    def _scale(self, now: float) -> None:
        self._scaling.tend(now)
        self._expect_room()

    def _expect_room(self) -> None:
        """No trial is too large for want of room that a new node or a new driver would have."""
        room, node = self._scaling.larger_host, self._driver.node
        if node and (taken := self._driver.room_taken(self._ledger.knowledge.durations.base)):
            room = max(room, node.host.capacity + taken)
        self._runtime.handle(HostMayCome(room))

    def _check_silence(self, now: float) -> None:
        for post in self._fleet.posts.values():
            waited_for = post.agent is None or now - post.sent_at > _SILENT_S
            if post.resting or not (waited_for and now - post.heard_at > _SILENT_S):
                self._silent.discard(post.node)
            elif post.node not in self._silent:
                self._silent.add(post.node)
                self._narrator.note(
                    "silent-node",
                    f"no reading from node {post.name} for {format_seconds(now - post.heard_at)}; "
                    "no trial starts there until its agent answers.",
                )

    def _check_requests(self, now: float) -> None:
        for code, message in advice.on_requests(self._ledger):
            self._narrator.once(code, message)

    def _check_cards(self, now: float) -> None:
        for attempt in self._ledger.attempts():
            self._tell_of_cards(attempt, ended=False)

    def _tell_of_cards(self, attempt: Attempt, *, ended: bool) -> None:
        name = self._name(attempt.ticket.trial)
        for code, message in cards.on_attempt(attempt, name, ended=ended):
            self._narrator.once(code, message)

    def _check_outside(self, now: float) -> None:
        for node in self._ledger.nodes.values():
            if message := self._growth[node.id].look(node, now):
                self._narrator.note("outside", message)

    def _check_groups(self, now: float) -> None:
        self._groups.look(time.time())
        for found in self._groups.found[:1]:
            self._narrator.once(
                "left-group",
                f"{found}. Remove it with ray.util.remove_placement_group() in a finally block or "
                "in cleanup(), or drop reuse_actors if it is not detached.",
            )

    def _check_driver(self, now: float) -> None:
        if message := self._driver.on_memory():
            self._narrator.note("driver", message)

    def _check_checkpoint(self, now: float) -> None:
        if message := self._driver.on_checkpoint():
            self._narrator.note("checkpoint", message)

    def _check_leaks(self, now: float) -> None:
        for attempt in self._ledger.attempts():
            self._once("trial-leak", on_leak(attempt, self._name(attempt.ticket.trial)))

    def _check_caps(self, now: float) -> None:
        # A short sweep has little to gain.
        if self._began is not None and now - self._began >= _CAPPED_S:
            message = on_caps(
                self._ledger,
                max_concurrent=self._experiment.max_concurrent,
                to_come=self._experiment.undrawn + len(self._ledger.queue),
                cpus_used=self._cpus_used,
            )
            self._once("cap", message)

    def _cpus_used(self, attempt: Attempt) -> float | None:
        """Known only on the driver's node, and of a trial that is one process tree."""
        worker = attempt.node.workers.get(attempt.worker)
        if attempt.node.id != self._fleet.home or worker is None or not attempt.course.reports:
            return None
        if worker.pid is None or self._experiment.request(attempt.ticket.trial).bundles[1:]:
            return None
        with suppress(psutil.Error):
            actor = psutil.Process(worker.pid)
            tree = [actor, *actor.children(recursive=True)]
            seconds = sum(sum(process.cpu_times()[:4]) for process in tree)
            return seconds / max(time.time() - actor.create_time(), 1.0)
        return None

    def _check_stores(self, now: float) -> None:
        """A trial that is slow to report may be waiting for its arguments."""
        if now - self._stores_read_at < _NO_REPORT_S:
            return
        for attempt in self._ledger.attempts():
            if (
                attempt.admitted
                and not attempt.course.reports
                and now - attempt.created_at >= _NO_REPORT_S
            ):
                self._stores_read_at = now
                return self._check_store_of(attempt, "has yet to report")

    def _check_store_of(self, attempt: Attempt, symptom: str) -> None:
        post = self._fleet.posts.get(attempt.node.id)
        if post and (store := on_store(post, self._fleet.system_config, may_block=False)):
            self._once("object-store", f"{self._name(attempt.ticket.trial)} {symptom}. {store}")

    # Tune's own outputs

    def _describe_waits(self, now: float) -> None:
        ledger = self._ledger
        lines = [f"Stalled: {self.stalls.reason}"] if self.stalls.reason else []
        if ledger.blocked and not lines and (waiting := ledger.waiting()):
            waits = {node.wait.trial: node.wait.reason for node in ledger.blocked if node.wait}
            lines = [
                f"Waiting for memory: {self._name(trial)}: {reason}."
                for trial, reason in list(waits.items())[:_MOST_SHOWN]
            ]
            if behind := max(len(waiting) - len(lines), 0):
                lines[-1] += f" Queued behind: {count(behind, 'trial')}."
        text = plain("\n".join(lines))
        self.status = html.escape(text) if text and self._experiment.shows_html else text

    def _publish(self, now: float) -> None:
        self._gauges = self._gauges or Gauges(self._experiment.experiment)
        self._gauges.publish(self._ledger)

    # Events

    def read(self, post: Post, reading: NodeReading) -> None:
        for fault in reading.faults:
            self._narrator.once(f"fault: {fault}", f"on node {post.name}: {fault}")
        for worker in reading.workers.values():
            if worker.greedy and any(worker.peak.get(card) for card in worker.cards or ()):
                self._narrator.once("greedy", f"trials cannot share a card: {worker.greedy}.")
        if post.node == self._fleet.home:
            self._once("driver-on-card", cards.on_driver(self._ledger.nodes[post.node]))
        if reading.driver:
            self._driver.read(self._ledger.nodes[post.node])
            self._expect_room()

    def decision(self, decision: Decision) -> None:
        if decision.action == "leak":
            is_class = self._experiment.has_class_trainable
            retired = f"retired the actor of {self._name(decision.trial)}: {decision.reason}"
            self._narrator.once("leak", f"{retired}. {on_kept(is_class=is_class)}")

    def ended(self, attempt: Attempt, *, complete: bool) -> None:
        self._groups.ended(attempt, self._name(attempt.ticket.trial), time.time())
        self._try(0.0, lambda _: self._tell_of_cards(attempt, ended=complete))

    def too_large(self, attempt: Attempt) -> None:
        self._try(0.0, lambda _: self._check_store_of(attempt, "may have lacked room for this"))

    def close(self) -> None:
        self.status = ""
        self._try(0.0, lambda _: self._scaling.close())
        if gauges := self._gauges:
            self._try(0.0, lambda _: gauges.close())
