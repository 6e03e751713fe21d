"""Keeps a trial that starts over from being judged twice on the same iterations."""

from typing import Any

from ray.air.constants import TRAINING_ITERATION
from ray.tune.experiment import Trial
from ray.tune.result import DONE, RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.schedulers import TrialScheduler

from tune_headroom.tune.internals.memo import Memo


def process_replayed(
    controller: Any, trial: Trial, memo: Memo, result: dict[str, Any]
) -> str | None:
    """Keeps the result and its checkpoint as the trial's own, and shows them to nobody."""
    result.update(trial_id=trial.trial_id)
    trial.update_last_result(result)
    controller._mark_trial_to_checkpoint(trial)
    at_end = result.get(DONE) or (memo.stop_at_seen and result[TRAINING_ITERATION] == memo.seen)
    result[DONE] = bool(at_end)
    controller._checkpoint_trial_if_needed(trial, force=result.get(SHOULD_CHECKPOINT, False))
    decision = TrialScheduler.STOP if at_end else TrialScheduler.CONTINUE
    if at_end:
        log_last_result(controller, trial)
    if trial.is_saving:
        controller._cached_trial_decisions[trial.trial_id] = decision
        return None
    controller._queue_decision(trial, decision)
    return decision


def is_replay(memo: Memo, result: dict[str, Any]) -> bool:
    if memo.seen is None or RESULT_DUPLICATE in result:
        return False
    return bool(result[TRAINING_ITERATION] <= memo.seen)


def log_last_result(controller: Any, trial: Trial) -> None:
    """A trial that ends while repeating itself must not end on another attempt's log line."""
    controller._callbacks.on_trial_result(
        iteration=controller._iteration,
        trials=controller._trials,
        trial=trial,
        result=trial.last_result,
    )


def forget_metrics(trial: Trial) -> None:
    """Tune picks the best trial from these."""
    trial.run_metadata.metric_analysis, trial.run_metadata.metric_n_steps = {}, {}


def forget_checkpoints(trial: Trial) -> None:
    """The files stay where they are."""
    manager: Any = trial.run_metadata.checkpoint_manager
    manager._checkpoint_results, manager._latest_checkpoint_result = [], None
    trial.run_metadata.invalidate_cache()


def last_iteration(trial: Trial) -> int:
    return int(trial.run_metadata.last_result.get(TRAINING_ITERATION, 0))


def saved_iteration(trial: Trial) -> int:
    saved = trial.latest_checkpoint_result
    return int(saved.metrics.get(TRAINING_ITERATION, 0)) if saved else 0


def mark_too_large(trial: Trial, figures: dict[str, Any], error: Exception | None) -> None:
    if error is not None:
        failures = trial.run_metadata.num_failures
        trial.handle_error(error)  # type: ignore[arg-type]
        trial.run_metadata.num_failures = failures
    last = trial.run_metadata.last_result or {"trial_id": trial.trial_id, "config": trial.config}
    headroom = {**last.get("headroom", {}), **figures}
    trial.run_metadata.last_result = {**last, DONE: True, "headroom": headroom}
    forget_metrics(trial)
