"""One run of one sweep: carries readings to the planner, and its decisions to Tune and the user."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, TypeVar

import ray
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from tune_headroom.config import HeadroomConfig
from tune_headroom.core.decisions import Decision
from tune_headroom.core.evidence import Fate
from tune_headroom.core.ledger import Lease, Record
from tune_headroom.core.planner import Planner
from tune_headroom.core.readings import KINDS, Kind, NodeReading, Orders
from tune_headroom.estimate import flatten
from tune_headroom.explain import journal, recorder
from tune_headroom.explain.narrator import Narrator, count
from tune_headroom.explain.recorder import Recorder
from tune_headroom.faults import describe
from tune_headroom.forking import request as forking
from tune_headroom.forking.folders import WORKER_VARIABLE
from tune_headroom.node.warden import Brief
from tune_headroom.probes.frameworks import sharing_environment
from tune_headroom.tune import failures
from tune_headroom.tune.containment import Faults
from tune_headroom.tune.fleet import Fleet, Post
from tune_headroom.tune.internals import cluster, libraries, support
from tune_headroom.tune.internals.actors import Request
from tune_headroom.tune.internals.insides import Insides
from tune_headroom.tune.watch import Watch

_TICK_EVERY_S = 0.02
_STALL_S = 2.0
_CARRIED_OUT = ("start", "withdraw", "retire", "decline")

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    """What Tune was asked to do, as far as it matters here."""

    filesystem: Any
    folder: str
    staging: str
    restored: bool
    reorder: bool
    reuse: bool
    system_config: Mapping[str, object]


class Sweep:
    def __init__(self, config: HeadroomConfig, setting: Setting, insides: Insides) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.config = config
        self.enforce = config.mode == "enforce"
        self.planner = Planner(reorder=setting.reorder, reuse=setting.reuse, enforce=self.enforce)
        self._began = self._ticked_at = time.monotonic()
        if config.warm_start is not None:
            self._learn_from("earlier/", journal.read(config.warm_start))
        if setting.restored and journal.find(setting.folder, setting.filesystem)[1]:
            self._learn_from("", journal.read(setting.folder, setting.filesystem))
        book = journal.Journal(setting.filesystem, setting.folder, setting.staging)
        self.recorder = Recorder(book, self._began, mode=config.mode, restored=setting.restored)
        self.narrator = Narrator(book, enforce=self.enforce)
        brief = Brief(self.id, config.host.rule, config.gpu.rule, self.enforce)
        self.faults = Faults(self.narrator)
        self.fleet = Fleet(brief, setting.system_config, self.narrator)
        self.watch = Watch(self.planner, self.fleet, self.narrator, self.faults, config, insides)
        self._forks = self.enforce and config.fork and support.ray_forks()
        self._job = dict(ray.get_runtime_context().runtime_env)
        self._folders = forking.job_folders(cluster.job_path()) if self._forks else []
        self._changed: set[str] = set()
        self._woke_at = -math.inf
        self._urgent = True
        self._busy = True
        self._closed = False
        self._cut_short: set[str] = set()
        self._scores: dict[str, float] = {}
        self._waited: set[str] = set()

    def _learn_from(self, prefix: str, records: Iterable[journal.Record]) -> None:
        for trial, settings, lesson in recorder.lessons(records):
            self.planner.knowledge.recall(f"{prefix}past/{trial}", settings, lesson)

    def _safely(self, action: Callable[[], T]) -> T:
        """A fault in our estimates must not end a sweep: try again without them."""
        try:
            return action()
        except Exception as error:
            if self.planner.cautious:
                raise
            self.planner.cautious = True
            then = "From here on one trial runs on each node at a time."
            self.faults.note("planning by sizes", error, then)
            return action()

    # The loop

    @property
    def longest_wait(self) -> float:
        """How long Tune's loop may sleep."""
        return _TICK_EVERY_S if self._busy else 0.1

    def tick(self) -> list[Decision]:
        """Gives the decisions that Tune must carry out."""
        now = time.monotonic()
        if not self._urgent and now - self._ticked_at < _TICK_EVERY_S:
            return []
        self._note_time(now)
        self._ticked_at, self._urgent = now, False
        decisions: list[Decision] = []
        with self.faults.contained("reading the nodes"):
            self._read_nodes(now)
        with self.faults.contained("planning"):
            decisions = self._safely(lambda: self.planner.plan(now))
        for decision in decisions:
            self._tell(decision)
        self.narrator.running(sum(lease.phase == "running" for lease in self.planner.leases()))
        self._busy = not self.planner.nodes or self.planner.in_flux(now)
        with self.faults.contained("sending orders to the nodes"):
            self.fleet.send(now, self.planner.orders, changed=self._changed, busy=self._busy)
        self.watch.look(now)
        return [decision for decision in decisions if decision.action in _CARRIED_OUT]

    def _read_nodes(self, now: float) -> None:
        for node in self.fleet.follow_nodes(now):
            self.planner.lose_node(node, now)
        for post, reading in self.fleet.preview():
            self.planner.read(post.node, post.resources, reading, now)
        for post, reading in self.fleet.collect(now):
            self._read(post, reading, now)

    def _note_time(self, now: float) -> None:
        if now - self._ticked_at > _STALL_S:
            self._woke_at = now

    def _read(self, post: Post, reading: NodeReading, now: float) -> None:
        self._safely(lambda: self.planner.read(post.node, post.resources, reading, now))
        node = self.planner.nodes[post.node]
        # A reply that lay unread while the driver was busy is old news.
        node.read_at = post.sent_at
        self.recorder.node(node, post.name, now)
        self.narrator.node(node)
        all_read = len(self.planner.nodes) == len(self.fleet.posts) or now - self._began > 10
        if all_read and not self.narrator.opened:
            gpus = {ticket.demand.gpus for ticket in self.planner.tickets.values()}
            self._sharing_variables(min(gpus - {0}, default=0), post)
            self.narrator.open(self.planner.nodes.values(), with_cards=any(gpus))
        self.watch.read(post, reading)
        if node.workers:
            # The first estimate needs SciPy. While the first actors start, its import is free.
            import_module("scipy.special")

    def _tell(self, decision: Decision) -> None:
        if (lease := self.lease(decision.trial)) is not None:
            self._changed.add(lease.node.id)
        with self.faults.contained("recording a decision"):
            self._record(decision, lease)

    def _record(self, decision: Decision, lease: Lease | None) -> None:
        more = {}
        if decision.action == "admit" and lease is not None and not self.planner.cautious:
            kind = next(pool.kind for pool in lease.pools if pool.id == decision.pool)
            size = self.planner.knowledge.sizers[kind].size(lease.ticket)
            more["expected"] = size.expected if size else None
        if decision.action == "wait":
            self._waited.update(self.planner.waiting())
        self.recorder.decision(decision, **more)
        self.narrator.decision(decision)
        self.watch.decision(decision)

    # Trials

    def lease(self, trial: str) -> Lease | None:
        ticket = self.planner.tickets.get(trial)
        return ticket.lease if ticket else None

    def enqueue(self, trial: Trial, request: Request, record: Record, iteration: int) -> None:
        trial_id, settings = trial.trial_id, flatten(trial.config)
        known = self.planner.tickets.get(trial_id)
        demand, hints = self.fleet.demand(request), self._hints(trial.config)
        if known is None or known.settings != settings:
            self.narrator.names[trial_id] = str(trial)
            self.recorder.journal.write(
                "queue",
                trial=trial_id,
                name=str(trial),
                settings=settings,
                resources=dict(demand.resources),
            )
        self._safely(
            lambda: self.planner.enqueue(
                trial_id,
                settings,
                demand,
                time.monotonic(),
                hints=hints,
                record=record,
                iteration=iteration,
                identity=repr(trial.evaluated_params),
            )
        )
        self._urgent = True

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

    def variables_for(self, lease: Lease, cpus: float, libraries: Sequence[str]) -> dict[str, str]:
        """`cpus` are those of the trial's own actor."""
        post = self.fleet.posts.get(lease.node.id)
        variables = self._sharing_variables(lease.ticket.demand.gpus, post)
        if self._forks and post and (hook := post.setup.fork_hook):
            libraries = () if forking.has_accelerators(post.resources) else libraries
            request = forking.variables(hook, post.node, cpus, libraries, self._folders, self._job)
            variables = variables | request
        return {WORKER_VARIABLE: f"{self.id}/{lease.worker}", **variables}

    def _sharing_variables(self, gpus: float, post: Post | None) -> dict[str, str]:
        if not self.enforce or not 0 < gpus < 1 or post is None:
            return {}
        on_node = dict.fromkeys(post.setup.allocator_variables, "")
        sharing = sharing_environment({**os.environ, **on_node})
        self.watch.sharing(sharing)
        return sharing

    def has_choice(self, lease: Lease) -> bool:
        """Whether some other node could take the trial."""
        others = (node for node in self.planner.nodes.values() if node is not lease.node)
        demand = lease.ticket.demand
        return self.enforce and not demand.elsewhere and any(n.could_run(demand) for n in others)

    def uses_gpu(self, trial: str) -> bool:
        lease = self.lease(trial)
        return lease is not None and bool(lease.cards or lease.ticket.demand.gpus)

    def reported(self, trial: str, figures: dict[str, Any], *, is_report: bool) -> None:
        lease = self.lease(trial)
        if lease is not None:
            peaks: dict[Kind, int] = {"host": figures["host_peak"], "gpu": figures["gpu_peak"]}
            worked, now = figures.pop("worked_s"), time.monotonic()
            self.planner.progressed(lease, worked, peaks, now, is_report=is_report)
            self.watch.stalls.moved(now)
            figures["waited_s"] = round(lease.ticket.waited, 3)
            # Every figure costs each of Tune's loggers time at every report.
            if not self.uses_gpu(trial):
                del figures["gpu_peak"]

    def judged(
        self, trial: str, scheduler: TrialScheduler, result: dict[str, Any], decision: str
    ) -> None:
        """The wrapped scheduler has seen a result."""
        if decision == TrialScheduler.STOP and not libraries.reached_last_rung(scheduler, result):
            self._cut_short.add(trial)
        objective, ticket = libraries.objective(scheduler), self.planner.tickets.get(trial)
        score = result.get(objective[0]) if objective else None
        if objective and ticket and isinstance(score, float | int) and math.isfinite(score):
            # A trial that the scheduler is about to stop anyway is cheaper to evict.
            self._scores[trial] = score = score * objective[1]
            beaten = sum(other < score for other in self._scores.values())
            ticket.worth = 0.5 + (beaten + 0.5) / len(self._scores)

    def was_cut_short(self, trial: str) -> bool:
        return trial in self._cut_short

    def took_up(self, trial: str, kept: int, repeated: int, *, savable: bool) -> None:
        """A trial that runs again has shown how many of its earlier reports stand."""
        self.planner.tickets[trial].iteration = kept
        if repeated and not kept and not savable:
            self.narrator.started_over(trial, repeated)

    def judge(self, trial: str, exception: Exception) -> Decision | None:
        """None leaves the failure to Tune. Otherwise the trial's lease has been ended."""
        lease = self.lease(trial)
        if lease is None or not self.enforce:
            return None
        error = failures.memory_failure(exception, used_gpu=self.uses_gpu(trial))
        died = failures.vanished(exception)
        asked_at = time.monotonic()
        with self.faults.contained("reading the nodes"):
            orders = self.planner.orders(lease.node.id)
            for post, reading in self.fleet.ask_now(lease.node.id, orders):
                self._read(post, reading, time.monotonic())
        fate: Fate = "vanished" if died else "raised"
        if died and not self.fleet.answers(lease.node.id, asked_at):
            self._note_time(asked_at)
            fate = "unseen" if self._woke_at > lease.node.read_at else "node lost"
        verdict = self.planner.judge(lease, error, fate=fate, now=time.monotonic())
        if verdict is None:
            return None
        outcome = "paused" if lease.paused else "memory"
        if verdict.action == "rerun":
            outcome = "disturbed"
            verdict = replace(verdict, reason=f"{verdict.reason} ({describe(exception)})")
        self.end(trial, outcome)
        self._tell(verdict)
        if verdict.action in ("requeue", "rerun"):
            self.narrator.requeued(lease, verdict)
        else:
            self.watch.too_large(lease)
        return verdict

    def end(self, trial: str, outcome: str) -> Lease | None:
        """Ends the trial's lease or its wait, whichever it has."""
        lease = self.lease(trial)
        self.planner.dequeue(trial)
        self._cut_short.discard(trial)
        self._scores.pop(trial, None)
        if lease is not None:
            complete, failed = outcome == "complete", outcome in ("memory", "disturbed", "error")
            self.planner.end(lease, time.monotonic())
            with self.faults.contained("learning from an attempt"):
                lesson = self._safely(
                    lambda: self.planner.conclude(lease, complete=complete, failed=failed)
                )
                self.recorder.ended(lease, outcome, lesson)
            self._changed.add(lease.node.id)
            self._urgent = True
        return lease

    def forget(self, trial: str, status: str) -> None:
        if trial in self.planner.tickets:
            self.recorder.journal.write("finish", trial=trial, status=status)
            self.narrator.forget(trial, status, waited=trial in self._waited)
            self._waited.discard(trial)
            self._safely(lambda: self.planner.forget(trial))

    # The whole sweep

    @property
    def too_large(self) -> Mapping[str, Decision]:
        return self.narrator.too_large

    def capacities(self) -> dict[str, int]:
        return {kind: size for kind, size in self.planner.largest().items() if size}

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
