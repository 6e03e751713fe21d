"""Turns what happens in a sweep into journal records, and records back into lessons."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Recalled
from tune_headroom.core.knowledge import Lesson
from tune_headroom.core.pool import Pool
from tune_headroom.core.state import Attempt, Node
from tune_headroom.estimate import Settings
from tune_headroom.estimate.growth import Curve
from tune_headroom.journal.files import FORMAT, Journal, Record
from tune_headroom.units import MiB

_SAMPLE_EVERY_S = 0.25
_SAMPLES_PER_DOUBLING = 1000
"""Samples thin out as a sweep goes on, so that a week's journal stays small."""
_HEARTBEAT_S = 30.0


class Recorder:
    def __init__(self, book: Journal, now: float, **about: Any) -> None:
        self.journal = book
        self._began = now
        self._limits: dict[str, tuple[int, int | None]] = {}
        self._sampled: dict[str, tuple[float, object]] = {}
        self._peaks: dict[str, int] = {}
        try:
            release = version("tune-headroom")
        except PackageNotFoundError:
            release = None
        book.write("start", format=FORMAT, release=release, **about)

    def decision(self, decision: Decision, **more: Any) -> None:
        self.journal.write(
            decision.action if decision.action != "start" else "launch",
            trial=decision.trial,
            reason=decision.reason,
            bytes=decision.bytes,
            pool=decision.pool,
            **more,
        )

    def ended(self, attempt: Attempt, outcome: str, lesson: Lesson, **more: Any) -> None:
        course, worker = attempt.course, attempt.node.workers.get(attempt.worker)
        unsaved = worker.unsaved if worker and worker.lease == attempt.lease else course.worked
        self.journal.write(
            "end",
            trial=attempt.ticket.trial,
            outcome=outcome,
            peaks={kind: attempt.course.peak(kind) for kind in attempt.course.traces},
            reports=attempt.course.reports,
            worked=round(attempt.course.worked, 3),
            waited=round(attempt.ticket.waited, 3),
            unsaved=0 if outcome == "paused" else round(min(unsaved, course.worked), 3),
            lesson=asdict(lesson),
            **more,
        )

    def node(self, node: Node, name: str, now: float, fork_servers: int = 0) -> None:
        for pool in node.pools:
            reading = pool.reading
            if self._limits.get(pool.id) != (reading.limit, reading.cap):
                self._limits[pool.id] = (reading.limit, reading.cap)
                self.journal.write(
                    "pool",
                    pool=pool.id,
                    kind=pool.kind,
                    label=reading.label,
                    node=name,
                    limit=reading.limit,
                    source=reading.source,
                    cap=reading.cap,
                    resources=dict(node.resources),
                    cores=node.cores,
                )
            self._sample(node, pool, now, fork_servers if pool is node.host else 0)

    def _sample(self, node: Node, pool: Pool, now: float, shared: int) -> None:
        self._peaks[pool.id] = max(self._peaks.get(pool.id, 0), pool.reading.ours)
        then, last = self._sampled.get(pool.id, (-_HEARTBEAT_S, None))
        if now - then < max(_SAMPLE_EVERY_S, (now - self._began) / _SAMPLES_PER_DOUBLING):
            return
        used = {
            attempt.ticket.trial: count
            for attempt in node.attempts.values()
            if (count := node.used_by(attempt.worker, pool))
        }
        grain = max(pool.capacity // 200, MiB)
        gist = (pool.room // grain, pool.reading.ours // grain, tuple(used))
        if gist != last or now - then >= _HEARTBEAT_S:
            self._sampled[pool.id] = (now, gist)
            reading = pool.reading
            others = sum(holder.used for holder in reading.outsiders)
            self.journal.write(
                "sample",
                pool=pool.id,
                room=pool.room,
                reserve=pool.reading.reserve,
                ours=pool.reading.ours,
                peak=self._peaks.pop(pool.id),
                trials=used,
                shared=shared,
                useful=reading.useful,
                overhead=max(reading.limit - reading.free - reading.ours - others, 0),
                outsiders=[[holder.name, holder.pid, holder.used] for holder in pool.neighbours],
            )


def lessons(records: Iterable[Record], source: str) -> Iterator[Recalled]:
    settings: dict[str, Settings] = {}
    for record in records:
        if record["event"] == "queue":
            settings[record["trial"]] = record["settings"]
        elif record["event"] == "end" and record["trial"] in settings:
            saved = record["lesson"]
            curves = {kind: curve and _curve(**curve) for kind, curve in saved["curves"].items()}
            sizes = {kind: (size, exact) for kind, (size, exact) in saved["sizes"].items()}
            lesson = Lesson(sizes, curves, saved["duration"], saved["length"])
            yield Recalled(f"{source}/{record['trial']}", settings[record["trial"]], lesson)


def _curve(by_time: list[float], by_report: list[Any], usual: Any = None, **_: Any) -> Curve:
    return Curve(by_time, list(map(tuple, by_report)), usual)
