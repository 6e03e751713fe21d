"""What happened in a sweep, trial by trial and pool by pool, replayed from its journals."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, Literal, NamedTuple

from tune_headroom.journal import files
from tune_headroom.journal.files import JournalError, Record
from tune_headroom.units import format_bytes, format_seconds

Location = str | PathLike[str]

ACTIVE = ("running", "held")
PENDING = ("waiting", "paused", "starting", "queued")
FINISHED = ("complete", "stopped early")

_DECISIONS = {
    "wait": "waits",
    "launch": "gets an actor",
    "admit": "admitted",
    "withdraw": "gives its actor back",
    "hold": "held",
    "release": "released",
    "pause": "paused",
    "evict": "evicted",
    "requeue": "back in the queue",
    "turn": "loses its turn",
    "rerun": "is to run again, undisturbed",
    "too_large": "too large",
    "crowded_out": "crowded out",
    "decline": "not run",
    "retire": "its actor is retired",
    "terminate": "its leftovers are ended",
    "leak": "leaks",
}
_BY_THE_NODE = ("hold", "release", "turn", "pause", "evict")
_STATE_AFTER = {
    "wait": "waiting",
    "admit": "running",
    "withdraw": "queued",
    "hold": "held",
    "too_large": "too large",
    "crowded_out": "crowded out",
    "decline": "not run",
}
# By the outcome of an attempt: the state that it leaves the trial in, and how it is told.
_OUTCOMES = {
    "complete": ("complete", "completed"),
    "stopped": ("stopped early", "stopped early by Tune"),
    "error": ("error", "failed, not for memory"),
    "memory": ("queued", "ran out of memory"),
    "disturbed": ("queued", "failed (perhaps our doing)"),
    "paused": ("paused", "let go of its memory"),
}
_SILENT_AFTER_S = 90.0
"""Three of the recorder's heartbeats."""


class Event(NamedTuple):
    time: float
    action: str
    text: str


class Span(NamedTuple):
    state: str
    start: float
    end: float


class Sample(NamedTuple):
    time: float
    room: int
    reserve: int
    ours: int
    peak: int
    """The most that `ours` was since the sample before."""
    trials: dict[str, int]
    outsiders: list[list[Any]]
    overhead: int
    """What Ray, the driver and the system hold."""


@dataclass
class Attempt:
    """One that began and has ended. Lengths are in seconds."""

    ended: float
    worked: float
    held: float
    unsaved: float
    out_of_memory: bool
    cpu: float
    cpu_wait: float
    cpu_start: float
    lost: float = 0.0
    """What was unsaved, once the trial has begun again."""


@dataclass
class TrialHistory:
    id: str
    name: str
    since: float
    state: str = "queued"
    reason: str = ""
    """Why it is in that state."""
    settings: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, float] = field(default_factory=dict)
    bundles: int = 1
    attempts: list[Attempt] = field(default_factory=list)
    reruns: int = 0
    """How often it was sent back after it had begun."""
    events: list[Event] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    peaks: dict[str, int] = field(default_factory=dict)
    """By kind of pool, as are the next three."""
    expected: dict[str, int] = field(default_factory=dict)
    reserved: dict[str, int] = field(default_factory=dict)
    refused_at: dict[str, int] = field(default_factory=dict)
    """The least that it was known to need when it was found too large."""

    @property
    def is_live(self) -> bool:
        return self.state in ACTIVE or self.state in PENDING

    def move(self, state: str, time: float, reason: str = "") -> None:
        if self.is_live:
            self.spans.append(Span(self.state, self.since, time))
        self.state, self.since, self.reason = state, time, reason

    def note_attempt(self, end: Record) -> None:
        time, sent_back = end["t"], end["outcome"] in ("memory", "disturbed", "interrupted")
        # The trial's own clock is exact, but tells of a hold only with the next result.
        held = self.held(time) - sum(attempt.held for attempt in self.attempts)
        held = end["held"] if "held" in end and not sent_back and self.state != "held" else held
        if self.attempts:
            self.attempts[-1].lost = self.attempts[-1].unsaved
        unsaved = end["unsaved" if "unsaved" in end else "worked"] if sent_back else 0.0
        told = (end.get(name, 0) for name in ("out_of_memory", "cpu", "cpu_wait", "cpu_start"))
        self.attempts.append(Attempt(time, end["worked"], held, unsaved, *told))

    def allow_for_start(self, worked: float) -> None:
        """A trial is admitted before its actor is up. Only its end tells how long that took."""
        first = len(self.spans)
        while first and self.spans[first - 1].state in ACTIVE:
            first -= 1
        running = [span for span in self.spans[first:] if span.state == "running"]
        idle = sum(span.end - span.start for span in running) - worked
        if idle > 0:
            state, start, end = self.spans[first]
            began = min(start + idle, end)
            self.spans[first : first + 1] = [
                Span("starting", start, began),
                Span(state, began, end),
            ]

    def timeline(self, now: float) -> list[Span]:
        return [*self.spans, Span(self.state, self.since, now)] if self.is_live else self.spans

    def seconds(self, states: tuple[str, ...], now: float) -> float:
        return sum(span.end - span.start for span in self.timeline(now) if span.state in states)

    def held(self, now: float) -> float:
        since = self.attempts[-1].ended if self.attempts else 0.0
        spans = (span for span in self.timeline(now) if span.state == "held" and span.end > since)
        return sum(a.held for a in self.attempts) + sum(span.end - span.start for span in spans)

    @property
    def repeated(self) -> float:
        return sum(attempt.lost for attempt in self.attempts)

    def tell(self, event: Event) -> None:
        """The node's word of a remedy may come after the end of the attempt that it is about."""
        late = event.action in _BY_THE_NODE and self.state not in ACTIVE
        if late and (ends := [n for n, told in enumerate(self.events) if told.action == "end"]):
            self.events.insert(ends[-1], event._replace(time=self.events[ends[-1]].time))
        else:
            self.events.append(event)

    def count(self, action: str) -> int:
        return sum(event.action == action for event in self.events)

    def reach(self, kind: str, size: int) -> None:
        if size > self.peaks.get(kind, 0):
            self.peaks[kind] = size


@dataclass
class PoolHistory:
    kind: str
    label: str
    node: str
    source: str = ""
    cap: int | None = None
    """The user's limit."""
    libraries: int = 0
    """The part of it that the libraries take which forks share. Samples include it."""
    shared: int = 0
    """The most that fork servers held."""
    cores: int = 1
    useful: int | None = None
    """Of a card: more trials than this got no more done."""
    resources: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    @property
    def place(self) -> tuple[str, str]:
        """A node's name is that of its machine, then its id in brackets."""
        return self.node.partition(" (")[0], self.label

    def fullest(self) -> Sample:
        return max(self.samples, key=lambda sample: sample.peak)

    @property
    def usual_room(self) -> int:
        """Less the reserve, and with what a sweep without forks would have on top."""
        room, reserve = statistics.median_low((s.room, s.reserve) for s in self.samples)
        return room - reserve + (0 if room == self.cap else self.shared)

    @property
    def most_at_once(self) -> int:
        return max(len(sample.trials) for sample in self.samples)

    @property
    def overhead(self) -> int:
        return statistics.median_high(sample.overhead for sample in self.samples)

    def source_of(self, sample: Sample) -> str:
        """What set the sweep's room at that time."""
        return f"{self.kind}.limit" if sample.room == self.cap else self.source


class History:
    """All times are the driver's, in seconds since the epoch."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.trials: dict[str, TrialHistory] = {}
        self.notes: list[Event] = []
        self.starts: list[float] = []
        """When each run of the driver began: a restore is a further run."""
        self.last = 0.0
        self.seconds = 0.0
        """Without the time between runs."""
        self.ended = self.reuse = False
        self.enforced = True
        self.planned: int | None = None
        """Trials in all, unless there is no end to them."""
        self.ended_earlier = 0
        """Trials that ended before the sweep had a journal."""
        self.deadline: float | None = None
        self.current: dict[str, PoolHistory] = {}
        """The pools of the latest run, by id."""
        self._pools: list[PoolHistory] = []
        self._touched: dict[str, TrialHistory] = {}
        """The trials with a record since the latest wait."""
        for record in records:
            try:
                self._replay(record)
                if self.starts and record["event"] != "start":
                    self.seconds += max(record["t"] - self.last, 0)
                self.last = max(self.last, record["t"])
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise JournalError(f"the journal has a damaged record: {record!r:.200}") from error

    @classmethod
    def read(cls, location: Location) -> "History":
        history = cls(files.last_sweep(files.read(fspath(location))))
        if not history.starts:
            raise JournalError(f"{fspath(location)} holds no tune-headroom records")
        return history

    @property
    def began(self) -> float:
        return self.starts[0]

    @property
    def pools(self) -> list[PoolHistory]:
        return [pool for pool in self._pools if pool.samples]

    @property
    def latest_pools(self) -> list[PoolHistory]:
        return [pool for pool in self.current.values() if pool.samples]

    @property
    def cores(self) -> int:
        return sum(pool.cores for pool in self.latest_pools if pool.kind == "host") or 1

    @property
    def undrawn(self) -> int:
        return max((self.planned or 0) - len(self.trials) - self.ended_earlier, 0)

    def condition(self, now: float) -> Literal["ended", "running", "silent"]:
        if self.ended:
            return "ended"
        # Samples thin out as a run goes on.
        patience = max(_SILENT_AFTER_S, (self.last - self.starts[-1]) / 300)
        return "running" if now - self.last <= patience else "silent"

    def describe(self, now: float) -> str:
        took = format_seconds(self.last - self.began)
        text = {
            "ended": f"ended after {took}",
            "running": f"running for {took}",
            "silent": f"silent for {format_seconds(now - self.last)}, after running for {took}: "
            "the driver has died or is stuck, or its journal is yet to be uploaded",
        }[self.condition(now)]
        return f"{text} (run {len(self.starts)}, restored)" if self.starts[1:] else text

    def _replay(self, record: Record) -> None:
        """Records that a later release has added are passed over."""
        event, time = record["event"], record["t"]
        if event == "start":
            self._interrupt(self.last)
            self.starts.append(time)
            self.ended, self.current = False, {}
            self.enforced = record.get("mode") != "observe"
            self.reuse = bool(record.get("reuse"))
        elif event == "plan":
            self.planned, self.ended_earlier = record["trials"], int(record["earlier"])
            self.deadline = record["budget"] and self.starts[-1] + record["budget"]
        elif event == "summary":
            self._interrupt(time)
            self.ended = True
        elif event == "note":
            self.notes.append(Event(time, record["code"], record["message"]))
        elif event == "pool":
            self._describe_pool(record)
        elif event == "sample" and record["pool"] in self.current:
            self._sample(self.current[record["pool"]], record)
        elif event == "queue":
            self._queue(self._trial(record), record)
        elif event == "end":
            self._end(self._trial(record), record)
        elif event == "finish":
            self._finish(self._trial(record), record)
        elif event in _DECISIONS:
            self._decide(self._trial(record), record)

    def _trial(self, record: Record) -> TrialHistory:
        """A full disk may have lost the record that introduced it."""
        trial = record["trial"]
        if trial not in self.trials:
            self.trials[trial] = TrialHistory(trial, trial, record["t"])
        self._touched[trial] = self.trials[trial]
        return self.trials[trial]

    def _interrupt(self, time: float) -> None:
        for trial in self.trials.values():
            if trial.is_live:
                trial.move("interrupted", time)
                trial.events.append(Event(time, "interrupt", "the sweep stopped before it ended"))
        for pool in self.current.values():
            if pool.samples and pool.samples[-1].ours:
                pool.samples.append(pool.samples[-1]._replace(time=time, ours=0, trials={}))

    def _describe_pool(self, record: Record) -> None:
        if record["pool"] not in self.current:
            # A restored sweep finds the same machines under new ids.
            new = PoolHistory(record["kind"], record["label"], record["node"])
            taken = set(map(id, self.current.values()))
            same = (pool for pool in self._pools if pool.place == new.place)
            pool = self.current[record["pool"]] = next((p for p in same if id(p) not in taken), new)
            if pool is new:
                self._pools.append(new)
            pool.cap = record["cap"]
        pool = self.current[record["pool"]]
        pool.node, pool.resources = record["node"], record["resources"]
        pool.source, pool.cap = (
            record["source"],
            record["cap"] and max(record["cap"], pool.cap or 0),
        )
        pool.libraries = (pool.cap or 0) - (record["cap"] or 0)
        pool.cores = int(record.get("cores") or pool.resources.get("CPU") or 1)

    def _sample(self, pool: PoolHistory, record: Record) -> None:
        room, reserve, ours = (int(record[name]) for name in ("room", "reserve", "ours"))
        peak, held = record.get("peak", ours), record["trials"]
        if room + pool.libraries == pool.cap:
            room, ours, peak = (size + pool.libraries for size in (room, ours, peak))
        others = record["outsiders"], int(record.get("overhead", 0))
        pool.samples.append(Sample(record["t"], room, reserve, ours, peak, held, *others))
        pool.shared = max(pool.shared, record.get("shared", 0))
        pool.useful = record.get("useful") or pool.useful
        for trial_id, size in held.items():
            trial = self.trials.get(trial_id)
            if trial is not None and trial.state in ACTIVE:
                trial.reach(pool.kind, size)

    def _queue(self, trial: TrialHistory, record: Record) -> None:
        changed = trial.events and trial.settings != record["settings"]
        trial.name, trial.resources = record["name"], record["resources"]
        trial.settings, trial.bundles = dict(record["settings"]), record.get("bundles", 1)
        trial.refused_at = {}
        text = "queued with a new config" if changed else "queued"
        trial.events.append(Event(record["t"], "queue", text))
        trial.move("queued", record["t"])

    def _decide(self, trial: TrialHistory, record: Record) -> None:
        action, time, reason = record["event"], record["t"], record["reason"]
        verb = _DECISIONS[action]
        trial.tell(Event(time, action, f"{verb}: {reason}" if reason else verb))
        pool = self.current.get(record["pool"])
        kind = pool.kind if pool else "host"
        if action == "admit":
            trial.reserved[kind] = record["bytes"]
            # A later attempt's estimate has seen the answer.
            if record.get("expected") and not trial.count("end"):
                trial.expected[kind] = record["expected"]
        elif action == "too_large":
            trial.refused_at[kind] = record["bytes"]

        if action in _STATE_AFTER and (action != "hold" or trial.state in ACTIVE):
            trial.move(_STATE_AFTER[action], time, reason)
        elif action == "launch" and record["pool"] is None:  # Nothing admits it: it just runs.
            trial.move("running", time, reason)
        elif action == "launch" and trial.state != "waiting":
            trial.move("starting", time)
        elif action == "release" and trial.state == "held":
            trial.move("running", time)
        elif action in ("requeue", "rerun"):
            trial.reason = reason
            had_begun = bool(trial.attempts) and trial.attempts[-1].ended >= trial.since
            trial.reruns += had_begun or trial.state != "paused"
        if action == "wait":
            self._queue_behind(trial, time)

    def _queue_behind(self, first: TrialHistory, time: float) -> None:
        """Only the first in line gets a record, but all the others wait with it."""
        reason = f"it is in line behind {first.id}"
        for trial in self._touched.values():
            if trial.state in ("queued", "starting"):
                trial.events.append(Event(time, "wait", f"waits: {reason}"))
                trial.move("waiting", time, reason)
        self._touched.clear()

    def _end(self, trial: TrialHistory, record: Record) -> None:
        if record["worked"] > 0:
            trial.note_attempt(record)
        if record["outcome"] not in _OUTCOMES:
            return
        state, told = _OUTCOMES[record["outcome"]]
        parts = [f"{told} after {format_seconds(record['worked'])} of work"]
        for kind, size in record["peaks"].items():
            trial.reach(kind, size)
            parts.append(f"{kind} peak {format_bytes(size)}")
        trial.events.append(Event(record["t"], "end", ", ".join(parts)))
        trial.move(state, record["t"])
        trial.allow_for_start(record["worked"])

    def _finish(self, trial: TrialHistory, record: Record) -> None:
        outcome = {"TERMINATED": "stopped", "ERROR": "error"}.get(record["status"])
        if outcome and trial.is_live:
            state, told = _OUTCOMES[outcome]
            trial.events.append(Event(record["t"], "finish", told))
            trial.move(state, record["t"])
