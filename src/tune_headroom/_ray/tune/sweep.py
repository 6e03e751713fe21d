"""One run of one sweep on Tune: the `Backend` of the driver's loop, and all that is tied to it."""

import logging
import shlex
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, Protocol

from ray.tune.experiment import Trial

from tune_headroom import journal
from tune_headroom._ray import failures, support
from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.fleet import Fleet, Post
from tune_headroom._ray.request import Request
from tune_headroom._ray.scaling import Scaling
from tune_headroom._ray.tune import warm_start
from tune_headroom._ray.tune.death_notices import DeathNotices
from tune_headroom._ray.tune.environment import Environment
from tune_headroom.config import HeadroomConfig
from tune_headroom.core import events
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Event, NodeRead, Outcome
from tune_headroom.core.first_guesses import FirstGuesses
from tune_headroom.core.machine import Instruction, Machine
from tune_headroom.core.readings import KINDS, Kind, NodeReading, Orders
from tune_headroom.core.state import Attempt, Record
from tune_headroom.diagnostics.faults import Faults
from tune_headroom.diagnostics.narrator import Narrator
from tune_headroom.diagnostics.observer import Observer
from tune_headroom.diagnostics.watch import Watch
from tune_headroom.estimate import Settings, flatten
from tune_headroom.faults import describe
from tune_headroom.journal.earlier import records_in
from tune_headroom.journal.history import History
from tune_headroom.journal.recorder import Recorder, lessons
from tune_headroom.node.platform import Brief
from tune_headroom.report.summary import summarise
from tune_headroom.runtime import Runtime
from tune_headroom.terminal import say
from tune_headroom.units import count

_TICK_EVERY_S = 0.02
_ENDLESS = 2**31
_SCHEMES = {"s3": "s3://", "gcs": "gs://", "hdfs": "hdfs://", "abfs": "abfs://"}


@dataclass(frozen=True)
class Setting:
    """What Tune was asked to do, as far as it matters here."""

    filesystem: Any
    folder: str
    staging: str
    restored: bool
    reuse: bool
    system_config: Mapping[str, object]


class Controller(Protocol):
    def draw_trial(self) -> bool: ...

    def carry_out(self, decision: Decision) -> None: ...

    def get_trials(self) -> list[Trial]: ...


class Sweep:
    def __init__(
        self,
        config: HeadroomConfig,
        setting: Setting,
        experiment: Experiment,
        controller: Controller,
    ) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.config = config
        self.enforce = config.mode == "enforce"
        self.draw, self.carry_out = controller.draw_trial, controller.carry_out
        self._began = self._ticked_at = self.now()
        self._setting, self._experiment, self._trials = setting, experiment, controller.get_trials
        machine = Machine(reuse=setting.reuse, enforce=self.enforce)
        self._guesses: FirstGuesses | None = None
        if isinstance(config.warm_start, str):
            self._guesses = warm_start.guesses_from(
                journal.read(config.warm_start), machine.ledger.policy
            )
        self._identity: str | None = None
        past = self._past()
        journalled = {record.get("trial") for record in past}
        self._ended_earlier = {
            trial.trial_id
            for trial in self._trials()
            if trial.is_finished() and trial.trial_id not in journalled
        }
        book = journal.Journal(setting.filesystem, setting.folder, setting.staging)
        self.recorder = Recorder(
            book,
            self._began,
            mode=config.mode,
            restored=setting.restored,
            reuse=setting.reuse,
        )
        self.narrator = Narrator(book, enforce=self.enforce)
        self.faults = Faults(self.narrator)
        self.runtime = Runtime(self, machine)
        self.ledger = self.runtime.ledger
        brief = Brief(
            self.id, config.host.rule, config.gpu.rule, self.enforce, name=experiment.experiment
        )
        self.fleet = Fleet(brief, setting.system_config, self.narrator.once)
        scaling = Scaling(self.runtime, self.fleet, experiment, config.host.rule)
        self.watch = Watch(
            self.runtime, self.fleet, scaling, self.narrator, self.faults, config, experiment
        )
        self._observer = Observer(
            self.ledger, self.recorder, self.narrator, self.watch, self.faults
        )
        self._environment = Environment(self.id, config)
        self._deaths = DeathNotices(self.ledger)
        self._known_nodes: set[str] = set()
        self._closed = False
        for lesson in lessons(past, "past"):
            self.runtime.handle(lesson)

    def _past(self, own_journal: str = "") -> list[journal.Record]:
        """The records of this sweep's earlier runs."""
        setting = self._setting
        return (
            records_in(setting.filesystem, setting.folder, own_journal) if setting.restored else []
        )

    def _introduce(self, first: Trial) -> None:
        """Only its first trial tells which sweep this is."""
        setting, source, self._identity = self._setting, self.config.warm_start, ""
        self._identity = warm_start.identity_of(first)
        if source is True and self.enforce and not setting.restored:
            own, policy = self.recorder.journal.location, self.ledger.policy
            match = warm_start.latest_match(self._identity, setting.filesystem, own, policy)
            source, self._guesses = match or (source, None)
        self._write_plan()
        if self._guesses:
            for course in self._guesses.courses():
                self.runtime.handle(course)
            self.narrator.aside(
                "warm-start",
                f"first guesses come from the sweep {source} (warm_start: false turns that off).",
            )

    def _write_plan(self) -> None:
        undrawn, budget = self._experiment.undrawn, support.argument_of_run("time_budget_s")
        self.recorder.journal.write(
            "plan",
            identity=self._identity,
            trials=self._experiment.trial_count + undrawn if undrawn < _ENDLESS else None,
            earlier=len(self._ended_earlier),
            budget=budget.total_seconds() if isinstance(budget, timedelta) else budget,
        )

    # The backend

    def now(self) -> float:
        return time.monotonic()

    def news(self) -> Iterator[Event]:
        now = self.now()
        yield from map(events.NodeLost, self.fleet.follow_nodes(now))
        if self.fleet.posts.keys() != self._known_nodes:
            self._known_nodes = set(self.fleet.posts)
            for trial in [ticket.trial for ticket in self.ledger.queue]:
                demand = self.fleet.demand(self._experiment.request(trial))
                yield events.DemandChanged(trial, demand)
        for post, reading in self.fleet.preview():
            yield NodeRead(post.node, post.resources, reading, now)
        yield from self._as_events(self.fleet.collect(now))

    def read_now(self, node: str, orders: Orders) -> Iterator[NodeRead]:
        return self._as_events(self.fleet.ask_now(node, orders))

    def _as_events(self, replies: Iterable[tuple[Post, NodeReading]]) -> Iterator[NodeRead]:
        """A reply that lay unread while the driver was busy is old news."""
        return (NodeRead(post.node, post.resources, read, post.sent_at) for post, read in replies)

    def send(self, orders: Callable[[str], Orders], changed: set[str], *, busy: bool) -> None:
        self.fleet.send(self.now(), orders, changed=changed, busy=busy)

    def contained(self, doing: str) -> AbstractContextManager[None]:
        return self.faults.contained(doing)

    def record(self, entry: Instruction | NodeRead) -> None:
        if not isinstance(entry, NodeRead):
            return self._observer.record(entry)
        ledger, post, now = self.ledger, self.fleet.posts[entry.node], self.now()
        node = ledger.nodes[entry.node]
        self.recorder.node(node, post.name, now, entry.reading.fork_servers)
        self._deaths.read(node.id, entry.reading)
        self.narrator.node(node)
        all_read = len(ledger.nodes) == len(self.fleet.posts) or now - self._began > 10
        if post.sent_at and all_read and not self.narrator.opened:
            gpus = {ticket.demand.gpus for ticket in ledger.tickets.values()}
            self._tell_of(self._environment.for_sharing(min(gpus - {0}, default=0), post))
            self.narrator.open(ledger.nodes.values(), with_cards=any(gpus))
        self.watch.read(post, entry.reading)
        if node.workers:
            # The first estimate needs SciPy. While the first actors start, its import is free.
            import_module("scipy.special")
        return None

    def _tell_of(self, sharing: Mapping[str, str]) -> None:
        if sharing and {"tensorflow", "jax"} & sys.modules.keys():
            variables = " and ".join(f"{name}={value}" for name, value in sharing.items())
            self.narrator.aside("allocators", f"trials run with {variables}, to share cards.")

    # For the controller

    @property
    def longest_wait(self) -> float:
        """How long Tune's loop may sleep."""
        return _TICK_EVERY_S if self.runtime.is_busy else 0.1

    def tick(self) -> None:
        now = self.now()
        if self.runtime.has_news or now - self._ticked_at >= self.longest_wait / 2:
            self._ticked_at = now
            self.runtime.tick()
            self._deaths.pass_on(now)
            self.watch.look(now)

    def enqueue(self, trial: Trial, record: Record, iteration: int) -> Record:
        """Gives its record, which a change of its config alters."""
        trial_id, settings, request = trial.trial_id, flatten(trial.config), Request.of(trial)
        known, demand = self.ledger.tickets.get(trial_id), self.fleet.demand(request)
        self._ended_earlier.discard(trial_id)
        if self._identity is None:
            with self.contained("looking for an earlier sweep"):
                self._introduce(trial)
        if known is None or known.settings != settings:
            self.narrator.names[trial_id] = name = str(trial)
            resources = dict(demand.resources)
            self.recorder.journal.write(
                "queue",
                trial=trial_id,
                name=name,
                settings=settings,
                resources=resources,
                bundles=len(request.bundles),
            )
        hints, identity = self._hints(trial.config, settings), repr(trial.evaluated_params)
        self.runtime.handle(
            events.Queued(trial_id, settings, demand, hints, record, iteration, identity)
        )
        return self.ledger.tickets[trial_id].record

    def _hints(self, config: Mapping[str, Any], settings: Settings) -> dict[Kind, int]:
        hints: dict[Kind, int] = {}
        with self.contained("guessing from an earlier sweep"):
            hints = self._guesses.hints(settings) if self._guesses else {}
        for kind in KINDS:
            try:
                if hint := getattr(self.config, kind).hint_bytes(config):
                    hints[kind] = hint
            except Exception as error:
                self.narrator.once(
                    f"{kind}-hint", f"{kind}.hint failed ({error!r}); going on without that guess."
                )
        return hints

    def variables_for(
        self, attempt: Attempt, cpus: float, libraries: tuple[str, ...]
    ) -> dict[str, str]:
        post = self.fleet.posts.get(attempt.node.id)
        sharing = self._environment.for_sharing(attempt.ticket.demand.gpus, post)
        self._tell_of(sharing)
        return sharing | self._environment.for_actor(attempt, post, cpus, libraries)

    def reported(self, trial: str, figures: dict[str, Any], *, is_report: bool) -> None:
        if (attempt := self.ledger.attempt(trial)) is not None:
            peaks: dict[Kind, int] = {"host": figures["host_peak"], "gpu": figures["gpu_peak"]}
            self.runtime.handle(events.Reported(trial, figures.pop("worked_s"), peaks, is_report))
            self.watch.stalls.moved(self.now())
            self._observer.told[trial].update(figures.pop("cpu_s"), held=figures["held_s"])
            figures["waited_s"] = round(attempt.ticket.waited, 3)
            # Every figure costs each of Tune's loggers time at every report.
            if not _uses_gpu(attempt):
                del figures["gpu_peak"]

    def took_up(self, trial: str, kept: int, repeated: int, *, savable: bool) -> None:
        saves = self.ledger.tickets[trial].iteration > 0
        self.runtime.handle(events.TookUp(trial, kept))
        if repeated and not kept and not savable:
            is_class = self._experiment.has_class_trainable
            saves = saves or any(other.has_checkpoint() for other in self._trials())
            self.narrator.started_over(trial, repeated, is_class=is_class, saves=saves)

    def fail(self, attempt: Attempt, exception: Exception) -> Decision | None:
        """None leaves the failure to Tune. Otherwise the attempt is over."""
        error = failures.memory_failure(exception, used_gpu=_uses_gpu(attempt))
        vanished = failures.vanished(exception)
        if error is not None and error.certain:
            self._observer.told[attempt.ticket.trial]["out_of_memory"] = True
        return self.runtime.fail(
            attempt.ticket.trial, error, vanished=vanished, text=describe(exception)
        )

    def end(self, trial: str, outcome: Outcome) -> Attempt | None:
        """Ends the trial's attempt or its wait, whichever it has."""
        attempt = self.ledger.attempt(trial)
        self.runtime.handle(events.Ended(trial, outcome))
        return attempt

    def forget(self, trial: str, status: str) -> None:
        if trial in self.ledger.tickets:
            self._observer.finished(trial, status)
            self.runtime.handle(events.Forgotten(trial))

    @property
    def too_large(self) -> Mapping[str, Decision]:
        return self.narrator.too_large

    def capacities(self) -> dict[str, int]:
        return {kind: size for kind, size in self.ledger.largest().items() if size}

    def why_nothing_fits(self) -> str:
        trial, decision = min(self.too_large.items(), key=lambda item: item[1].action == "decline")
        return (
            f"No trial could run: {count(len(self.too_large), 'trial')} of "
            f"{len(self.too_large)} did not fit. {self.narrator.names[trial]}: "
            f"{decision.reason}."
        )

    def wind_down(self) -> None:
        """Lets go of every trial, so that each can answer when Tune stops it."""
        self.fleet.broadcast(Orders(issued=2**62))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._deaths.close()
            self.watch.close()
            self.fleet.close()
            with self.contained("writing the summary"):
                self._summarise()
            self.recorder.journal.close()

    def _summarise(self) -> None:
        """From the journal, so that it and the report cannot disagree."""
        book, lines = self.recorder.journal, []
        try:
            self._write_plan()
            records = [*self._past(book.location), *book.records()]
            if book.is_whole:
                lines = summarise(History([*records, {"t": time.time(), "event": "summary"}]))
        finally:
            book.write("summary", lines=lines)
        scheme = _SCHEMES.get(self._setting.filesystem.type_name, "")
        details = f"Details: tune-headroom report {shlex.quote(scheme + self._setting.folder)}"
        lines = lines or ["there is no summary, since the journal lacks records."]
        say("\n  ".join([*lines, details]), logging.INFO, "summary")


def _uses_gpu(attempt: Attempt) -> bool:
    return bool(attempt.cards or attempt.ticket.demand.gpus)
