"""Runs trials again that had ended: after a restore, or once there is the room that they lacked."""

import time
from collections.abc import Mapping
from typing import Any

from ray.tune import ResumeConfig
from ray.tune.experiment import Trial
from ray.tune.result import DONE
from ray.tune.schedulers import TrialScheduler

from tune_headroom._ray import support
from tune_headroom._ray.tune import reopening, results
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.sweep import Sweep
from tune_headroom.core.decisions import Action, Decision
from tune_headroom.core.pool import LARGER
from tune_headroom.core.state import Record
from tune_headroom.units import format_seconds

_WAIT_FOR_NODES_S = 15.0
_WAIT_FOR_ROOM_S = 60.0
"""What has stood in a pool since before the sweep may be there for good."""
_REVIEW_EVERY_S = 1.0


class Revivals:
    def __init__(self, controller: Any, sweep: Sweep) -> None:
        self._controller = controller
        self._sweep = sweep
        self._began = self._reviewed_at = time.monotonic()
        self._unfit: dict[Trial, Memo] = {}
        self._most_had: dict[Trial, dict[str, int]] = {}
        """So that room which comes and goes does not revive a trial again and again."""
        self._reviewed = True
        self._idle_since: float | None = None
        self._patience = min(_WAIT_FOR_ROOM_S, sweep.config.wait_timeout or _WAIT_FOR_ROOM_S)
        resume = support.argument_of_run("resume_config")
        self.may_revive = resume is None or resume.unfinished != ResumeConfig.ResumeType.SKIP

    def add(self, trial: Trial, *, restored: bool = False) -> None:
        """A trial has ended for want of room."""
        self._unfit[trial] = memo = Memo.of(trial)
        had = self._most_had.setdefault(trial, {})
        had |= {kind: max(size, had.get(kind, 0)) for kind, size in (memo.too_large or {}).items()}
        memo.too_large = had
        if restored:
            self._reviewed = False
            self._list_in_summary(trial, memo)

    @property
    def are_awaited(self) -> bool:
        """Whether a sweep that is otherwise over should go on, in case one can run after all."""
        since = self._idle_since
        patient = since is None or time.monotonic() - since < self._patience
        return not self._reviewed or (patient and any(map(_was_crowded_out, self._unfit)))

    def review(self) -> None:
        sweep, now = self._sweep, time.monotonic()
        all_read = 0 < len(sweep.fleet.posts) <= len(sweep.ledger.nodes)
        due = not self._reviewed or now - self._reviewed_at >= _REVIEW_EVERY_S
        if not (self._unfit and due and (all_read or now - self._began > _WAIT_FOR_NODES_S)):
            return
        self._reviewed, self._reviewed_at = True, now
        capacities = sweep.capacities()
        for trial, memo in list(self._unfit.items()):
            if self.may_revive and might_fit_now(memo, capacities):
                self._give_another_go(trial, memo)
        self._note_idleness(now)

    def _note_idleness(self, now: float) -> None:
        waiting = next(filter(_was_crowded_out, self._unfit), None)
        over = self._controller._search_alg.is_finished() and not self._sweep.ledger.tickets
        if waiting is not None and over and self._idle_since is None:
            self._idle_since = now
            self._sweep.narrator.note(
                "stall",
                f"nothing else is left to run. {waiting} waits {format_seconds(self._patience)} "
                f"for more room: {results.figures_of(waiting)['reason']}.",
            )

    def _give_another_go(self, trial: Trial, was: Memo) -> None:
        del self._unfit[trial]
        self._idle_since = None
        memo = self._controller._memo(trial)
        memo.too_large, memo.record = None, Record(floors=was.record.floors, disturbed=True)
        results.unmark(trial)
        self.revive(trial)
        self._sweep.narrator.revived(trial.trial_id)

    def _list_in_summary(self, trial: Trial, memo: Memo) -> None:
        action: Action = "too_large" if memo.record.failures else "decline"
        narrator = self._sweep.narrator
        narrator.names[trial.trial_id] = str(trial)
        narrator.too_large[trial.trial_id] = Decision(
            "crowded_out" if _was_crowded_out(trial) else action,
            trial.trial_id,
            results.figures_of(trial)["reason"],
            max(memo.record.floors.values(), default=0),
        )

    def revive(self, trial: Trial) -> None:
        controller, metadata = self._controller, trial.run_metadata
        metadata.error_filename = metadata.pickled_error_filename = None
        metadata.last_result = {**metadata.last_result, DONE: False}
        controller._set_trial_status(trial, Trial.PENDING)
        controller._live_trials.add(trial)
        self.run_again(trial, trial.trial_id)

    def run_again(self, trial: Trial, old_id: str | None) -> None:
        """The scheduler and the searcher have heard that this trial ended."""
        controller = self._controller
        memo = controller._memo(trial)
        memo.told_as = memo.told_as or old_id or trial.trial_id
        controller._scheduler_alg.scheduler.on_trial_add(controller._wrapped(), trial)
        self.go_on(trial, Trial.PENDING, None)

    def go_on(self, trial: Trial, status: str, decided: str | None) -> None:
        """`decided` is what was to happen once the trial had been saved."""
        controller = self._controller
        memo = controller._memo(trial)
        if memo.told_as is not None:
            closed = reopening.Closed(memo.told_as, trial.evaluated_params, memo.searchers_notes)
            reopening.already_told(
                controller._search_alg, trial.trial_id, closed, self._sweep.narrator.once
            )
        if status != Trial.PAUSED:
            memo.stop_at_seen |= decided == TrialScheduler.STOP
            controller._will_replay(trial)
        if status == Trial.PAUSED or decided == TrialScheduler.PAUSE:
            controller._set_trial_status(trial, Trial.PAUSED)


def _was_crowded_out(trial: Trial) -> bool:
    return "crowded_out" in results.figures_of(trial)


def might_fit_now(memo: Memo, capacities: Mapping[str, int]) -> bool:
    """Whether a kind of pool that the trial lacked has grown past what it is known to need."""
    before = memo.too_large or {}
    needs: Mapping[Any, int] = memo.record.floors or dict.fromkeys(before, 0)
    return any(
        capacities.get(kind, 0) > max(LARGER * before.get(kind, 0), need)
        for kind, need in needs.items()
    )
