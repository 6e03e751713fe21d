"""Patch Tune to retry a trial that Ray's memory monitor killed. Stock Tune aborts the sweep."""

from typing import Any

from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial


def survive_kills() -> None:
    actor_task_failed = RayActorManager._actor_task_failed
    trial_task_failure = TuneController._trial_task_failure
    default_result = Trial._get_default_result_or_future

    def treat_kill_as_actor_death(self: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, OutOfMemoryError):
            exception = RayActorError(error_msg=str(exception))
        actor_task_failed(self, tracked_actor_task, exception)

    def fail_once(self: Any, trial: Trial, exception: Exception) -> None:
        # A death during `reset` arrives twice, and the second would fail the requeued trial.
        self._resetting_trials.discard(trial)
        if trial.status == Trial.RUNNING or not isinstance(exception, RayActorError):
            trial_task_failure(self, trial, exception)

    def default_result_unless_killed(self: Any) -> Any:
        try:
            return default_result(self)
        except OutOfMemoryError:
            self._default_result_or_future = None
            return None

    RayActorManager._actor_task_failed = treat_kill_as_actor_death
    TuneController._trial_task_failure = fail_once
    Trial._get_default_result_or_future = default_result_unless_killed
