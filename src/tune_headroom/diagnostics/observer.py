"""Passes what happens in a sweep on to its journal, and to its user."""

from collections import defaultdict
from typing import Any

from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Conclusion, Fault
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.machine import Instruction
from tune_headroom.diagnostics.faults import Faults
from tune_headroom.diagnostics.narrator import Narrator
from tune_headroom.diagnostics.watch import Watch
from tune_headroom.journal.recorder import Recorder


class Observer:
    def __init__(
        self, ledger: Ledger, recorder: Recorder, narrator: Narrator, watch: Watch, faults: Faults
    ) -> None:
        self._ledger = ledger
        self._recorder = recorder
        self._narrator = narrator
        self._watch = watch
        self._faults = faults
        self.told: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """By trial, what the record of its attempt's end is to hold beyond the ledger's facts."""
        self._last_end: Conclusion | None = None

    def record(self, entry: Instruction) -> None:
        if isinstance(entry, Fault):
            then = "From here on one trial runs on each node at a time."
            self._faults.note("planning by sizes", entry.error, then)
        elif isinstance(entry, Conclusion):
            self._last_end = entry
            told = self.told.pop(entry.attempt.ticket.trial, {})
            self._recorder.ended(entry.attempt, entry.outcome, entry.lesson, **told)
        else:
            self._decision(entry)

    def _decision(self, decision: Decision) -> None:
        self._recorder.decision(decision, **self._details(decision))
        self._narrator.decision(decision)
        self._watch.decision(decision)
        # A verdict comes straight after the end of the attempt that it is on.
        if (end := self._last_end) is not None:
            if decision.action in ("requeue", "rerun") and end.outcome != "paused":
                self._narrator.requeued(decision)
            elif decision.action in ("too_large", "crowded_out"):
                self._watch.too_large(end.attempt)

    def _details(self, decision: Decision) -> dict[str, Any]:
        attempt = self._ledger.attempt(decision.trial)
        if decision.action != "admit" or attempt is None or self._ledger.cautious:
            return {}
        kind = next(pool.kind for pool in attempt.pools if pool.id == decision.pool)
        fitted = self._ledger.knowledge.sizes[kind].fitted(attempt.ticket)
        return {"expected": fitted.median if fitted else None}

    def finished(self, trial: str, status: str) -> None:
        self._recorder.journal.write("finish", trial=trial, status=status)
        self._narrator.forget(trial)
