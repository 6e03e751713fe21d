"""Carries out the Replay rule on Tune's record of a trial: its numbering, logs and checkpoints."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.air._internal.json import SafeFallbackEncoder
from ray.air.constants import TIME_THIS_ITER_S, TRAINING_ITERATION
from ray.train._internal.storage import _delete_fs_path
from ray.tune.experiment import Trial
from ray.tune.result import (
    AUTO_RESULT_KEYS,
    DEBUG_METRICS,
    DONE,
    RESULT_DUPLICATE,
    SHOULD_CHECKPOINT,
    TIME_TOTAL_S,
)
from ray.tune.schedulers import TrialScheduler
from ray.tune.utils import flatten_dict

from tune_headroom._ray.tune import results
from tune_headroom._ray.tune.logs import Logs, Row
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.trainable import Origin, figures_key
from tune_headroom.core import replay

_TUNES_OWN = {*AUTO_RESULT_KEYS, *DEBUG_METRICS, DONE, SHOULD_CHECKPOINT, "experiment_tag"}


class Proof(NamedTuple):
    """How many of a trial's earlier reports stand, and how many it makes again."""

    kept: int
    repeated: int


@dataclass(frozen=True)
class _Shift:
    """Brings an attempt's own counts in line with those of the reports that stand."""

    iterations: int
    seconds: float

    def apply(self, result: Row) -> None:
        if TRAINING_ITERATION in result and TIME_TOTAL_S in result:
            result[TRAINING_ITERATION] += self.iterations
            result[TIME_TOTAL_S] += self.seconds


class Replays:
    def __init__(self, controller: Any) -> None:
        self.logs = Logs(controller)
        self._controller = controller
        self._shifts: dict[str, _Shift] = {}

    def take_up(self, trial: Trial, memo: Memo, first: Row, origin: Origin) -> Proof | None:
        """At the first result of an attempt that we started. None if its place is in doubt."""
        rows = self.logs.rows(trial)
        run = rows[_last_run(rows) :]
        saved = results.saved_iteration(trial) if origin.loaded else None
        kept: int | None = len(run)
        if RESULT_DUPLICATE not in first:
            own = [_own(row, origin) for row in (*run, _as_logged(first))]
            made = None if saved is None else sum(row[TRAINING_ITERATION] <= saved for row in run)
            kept = replay.standing(own[:-1], own[-1], made)
        repeated = 0 if kept is None else len(run) - kept
        self.logs.cut_back(trial, rows, len(rows) - repeated)
        if repeated:
            _abandon_checkpoints(trial, memo, run[-repeated][TRAINING_ITERATION])
        if rows:
            _recount(trial, rows[: len(rows) - repeated], over=RESULT_DUPLICATE in first)
        if kept is not None and run and not (origin.numbers_itself or RESULT_DUPLICATE in first):
            self._shifts[trial.trial_id] = _shift_to_follow(run, kept, first)
        return None if kept is None else Proof(kept, repeated)

    def renumber(self, trial: Trial, result: Row) -> None:
        if shift := self._shifts.get(trial.trial_id):
            shift.apply(result)

    def forget(self, trial: Trial) -> None:
        self._shifts.pop(trial.trial_id, None)

    def process_repeat(self, trial: Trial, memo: Memo, result: Row) -> str | None:
        """As Tune processes a result, but past the stoppers, the scheduler and the searcher."""
        controller = self._controller
        stopped = memo.stop_at_seen and result[TRAINING_ITERATION] >= memo.seen
        result.update({"trial_id": trial.trial_id, DONE: bool(result.get(DONE) or stopped)})
        controller._callbacks.on_trial_result(
            iteration=controller._iteration, trials=controller._trials, trial=trial, result=result
        )
        trial.update_last_result(result)
        controller._mark_trial_to_checkpoint(trial)
        controller._checkpoint_trial_if_needed(trial, force=result.get(SHOULD_CHECKPOINT, False))
        decision = TrialScheduler.STOP if result[DONE] else TrialScheduler.CONTINUE
        if trial.is_saving:
            controller._cached_trial_decisions[trial.trial_id] = decision
            return None
        controller._queue_decision(trial, decision)
        return decision


def is_repeat(memo: Memo, result: Row) -> bool:
    """Whether the scheduler has judged this iteration, or has stopped the trial, already."""
    if memo.seen is None or RESULT_DUPLICATE in result:
        return False
    return memo.stop_at_seen or bool(result[TRAINING_ITERATION] <= memo.seen)


def trim_checkpoints(trial: Trial, memo: Memo) -> None:
    """Abandoned checkpoints count towards `num_to_keep`, and are the first to go."""
    manager: Any = trial.run_metadata.checkpoint_manager
    storage: Any = trial.storage
    most, live = manager.checkpoint_config.num_to_keep, manager._checkpoint_results
    while most and memo.abandoned and len(memo.abandoned) + len(live) > most:
        name = memo.abandoned.pop(0)
        if not any(saved.checkpoint.path.endswith(f"/{name}") for saved in live):
            _delete_fs_path(storage.storage_filesystem, f"{storage.trial_fs_path}/{name}")
        memo.save(trial)


def _last_run(rows: list[Row]) -> int:
    """Where the numbering last went back, as when PBT took another trial's checkpoint."""
    for index in range(len(rows) - 1, 0, -1):
        row, before = rows[index], rows[index - 1]
        restarted = row.get("iterations_since_restore") == 1
        if restarted and row[TRAINING_ITERATION] <= before[TRAINING_ITERATION]:
            return index
    return 0


def _as_logged(result: Row) -> Row:
    logged: Row = json.loads(json.dumps(result, cls=SafeFallbackEncoder))
    return logged


def _own(row: Row, origin: Origin) -> replay.Report:
    others = {*_TUNES_OWN, figures_key(row)} - (
        {TRAINING_ITERATION} if origin.numbers_itself else set()
    )
    own: Row = flatten_dict({name: value for name, value in row.items() if name not in others})
    return own


def _shift_to_follow(run: list[Row], kept: int, first: Row) -> _Shift:
    if kept < len(run):
        iteration, seconds = run[kept][TRAINING_ITERATION], _time_before(run[kept])
    else:
        iteration, seconds = run[-1][TRAINING_ITERATION] + 1, run[-1][TIME_TOTAL_S]
    return _Shift(iteration - first[TRAINING_ITERATION], seconds - _time_before(first))


def _time_before(row: Row) -> float:
    return float(row[TIME_TOTAL_S] - row[TIME_THIS_ITER_S])


def _abandon_checkpoints(trial: Trial, memo: Memo, since: int) -> None:
    manager: Any = trial.run_metadata.checkpoint_manager
    standing = []
    for saved in manager._checkpoint_results:
        if saved.metrics.get(TRAINING_ITERATION, since - 1) < since:
            standing.append(saved)
        elif manager.checkpoint_config.num_to_keep:
            memo.abandoned.append(saved.checkpoint.path.rpartition("/")[2])
    if len(standing) < len(manager._checkpoint_results):
        manager._checkpoint_results = standing
        latest = max(standing, key=lambda saved: saved.checkpoint.path, default=None)
        manager._latest_checkpoint_result = latest
        trial.run_metadata.invalidate_cache()


def _recount(trial: Trial, rows: list[Row], *, over: bool) -> None:
    """Tune picks the best trial from these figures. `over` tells that no report will follow."""
    last = trial.run_metadata.last_result
    results.forget_metrics(trial)
    for row in rows:
        trial.update_last_result({**row, "config": trial.config})
    # Loading a checkpoint winds the last result back.
    current = last.get(TRAINING_ITERATION) == results.last_iteration(trial)
    if not over or current:
        trial.run_metadata.last_result = last
