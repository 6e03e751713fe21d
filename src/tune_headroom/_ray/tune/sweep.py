"""One run of one sweep on Tune: the `Backend` of the driver's loop, and all that is tied to it."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from ray.tune.experiment import Trial

from tune_headroom import journal
from tune_headroom._ray import failures
from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.fleet import Fleet, Post
from tune_headroom._ray.request import Request
from tune_headroom._ray.scaling import Scaling
from tune_headroom._ray.tune.environment import Environment
from tune_headroom.config import HeadroomConfig
from tune_headroom.core import events
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Event, NodeRead, Outcome
from tune_headroom.core.machine import Instruction, Machine
from tune_headroom.core.readings import KINDS, Kind, NodeReading, Orders
from tune_headroom.core.state import Attempt, Record
from tune_headroom.diagnostics.faults import Faults
from tune_headroom.diagnostics.narrator import Narrator, count
from tune_headroom.diagnostics.observer import Observer
from tune_headroom.diagnostics.watch import Watch
from tune_headroom.estimate import flatten
from tune_headroom.faults import describe
from tune_headroom.journal.recorder import Recorder, lessons
from tune_headroom.node.platform import Brief
from tune_headroom.runtime import Runtime

_TICK_EVERY_S = 0.02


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
        past = [*self._lessons(setting)]
        book = journal.Journal(setting.filesystem, setting.folder, setting.staging)
        self.recorder = Recorder(book, self._began, mode=config.mode, restored=setting.restored)
        self.narrator = Narrator(book, enforce=self.enforce)
        self.faults = Faults(self.narrator)
        self.runtime = Runtime(self, Machine(reuse=setting.reuse, enforce=self.enforce))
        self.ledger = self.runtime.ledger
        brief = Brief(self.id, config.host.rule, config.gpu.rule, self.enforce)
        self.fleet = Fleet(brief, setting.system_config, self.narrator.once)
        scaling = Scaling(self.runtime, self.fleet, experiment, config.host.rule)
        self.watch = Watch(
            self.runtime, self.fleet, scaling, self.narrator, self.faults, config, experiment
        )
        self._observer = Observer(
            self.ledger, self.recorder, self.narrator, self.watch, self.faults
        )
        self._environment = Environment(self.id, config)
        self._closed = False
        for lesson in past:
            self.runtime.handle(lesson)

    def _lessons(self, setting: Setting) -> Iterator[events.Recalled]:
        sources = {}
        if self.config.warm_start is not None:
            sources["earlier"] = journal.read(self.config.warm_start)
        if setting.restored and journal.find(setting.folder, setting.filesystem)[1]:
            sources["past"] = journal.read(setting.folder, setting.filesystem)
        for source, records in sources.items():
            for trial, settings, lesson in lessons(records):
                yield events.Recalled(f"{source}/{trial}", settings, lesson)

    # The backend

    def now(self) -> float:
        return time.monotonic()

    def news(self) -> Iterator[Event]:
        now = self.now()
        yield from map(events.NodeLost, self.fleet.follow_nodes(now))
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
        self.recorder.node(node, post.name, now)
        self.narrator.node(node)
        self.narrator.running(sum(attempt.course.began for attempt in ledger.attempts()))
        all_read = len(ledger.nodes) == len(self.fleet.posts) or now - self._began > 10
        if post.sent_at and all_read and not self.narrator.opened:
            gpus = {ticket.demand.gpus for ticket in ledger.tickets.values()}
            self.watch.sharing(self._environment.for_sharing(min(gpus - {0}, default=0), post))
            self.narrator.open(ledger.nodes.values(), with_cards=any(gpus))
        self.watch.read(post, entry.reading)
        if node.workers:
            # The first estimate needs SciPy. While the first actors start, its import is free.
            import_module("scipy.special")
        return None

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
            self.watch.look(now)

    def enqueue(self, trial: Trial, record: Record, iteration: int) -> Record:
        """Gives its record, which a change of its config alters."""
        trial_id, settings = trial.trial_id, flatten(trial.config)
        known, demand = self.ledger.tickets.get(trial_id), self.fleet.demand(Request.of(trial))
        if known is None or known.settings != settings:
            self.narrator.names[trial_id] = name = str(trial)
            resources = dict(demand.resources)
            self.recorder.journal.write(
                "queue", trial=trial_id, name=name, settings=settings, resources=resources
            )
        hints, identity = self._hints(trial.config), repr(trial.evaluated_params)
        self.runtime.handle(
            events.Queued(trial_id, settings, demand, hints, record, iteration, identity)
        )
        return self.ledger.tickets[trial_id].record

    def _hints(self, config: Mapping[str, Any]) -> dict[Kind, int]:
        hints: dict[Kind, int] = {}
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
        self.watch.sharing(sharing)
        return sharing | self._environment.for_actor(attempt, post, cpus, libraries)

    def reported(self, trial: str, figures: dict[str, Any], *, is_report: bool) -> None:
        if (attempt := self.ledger.attempt(trial)) is not None:
            peaks: dict[Kind, int] = {"host": figures["host_peak"], "gpu": figures["gpu_peak"]}
            self.runtime.handle(events.Reported(trial, figures.pop("worked_s"), peaks, is_report))
            self.watch.stalls.moved(self.now())
            figures.pop("cpu_s", None)
            figures["waited_s"] = round(attempt.ticket.waited, 3)
            # Every figure costs each of Tune's loggers time at every report.
            if not _uses_gpu(attempt):
                del figures["gpu_peak"]

    def took_up(self, trial: str, kept: int, repeated: int, *, savable: bool) -> None:
        self.runtime.handle(events.TookUp(trial, kept))
        if repeated and not kept and not savable:
            self.narrator.started_over(trial, repeated)

    def fail(self, attempt: Attempt, exception: Exception) -> Decision | None:
        """None leaves the failure to Tune. Otherwise the attempt is over."""
        error = failures.memory_failure(exception, used_gpu=_uses_gpu(attempt))
        vanished = failures.vanished(exception)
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
            self.watch.close()
            self.fleet.close()
            self.narrator.summarise(time.monotonic() - self._began)
            self.recorder.journal.close()


def _uses_gpu(attempt: Attempt) -> bool:
    return bool(attempt.cards or attempt.ticket.demand.gpus)
