"""Passes on all that Tune asks of a scheduler, and notes which trials it stops early."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from tune_headroom._ray import libraries, support


class Relay(TrialScheduler):
    cut_short: set[str] | None = None
    """Set while a sweep of ours runs."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    @property
    def metric(self) -> Any:
        return self.scheduler.metric

    @property
    def supports_buffered_results(self) -> Any:
        return self.scheduler.supports_buffered_results

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return support.set_scheduler_properties(self.scheduler, metric, mode, **spec)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        # Restored trials are passed on later, once the scheduler has its state back.
        if not (support.is_ours(support.unwrap(tune_controller)) and support.is_resuming()):
            self.scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = self.scheduler.on_trial_result(tune_controller, trial, result)
        stopped = decision == self.STOP and not libraries.reached_last_rung(self.scheduler, result)
        if stopped and self.cut_short is not None:
            self.cut_short.add(trial.trial_id)
        return decision

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self.scheduler.on_trial_error(tune_controller, trial)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        self.scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self.scheduler.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        return self.scheduler.choose_trial_to_run(tune_controller)

    def debug_string(self) -> str:
        return self.scheduler.debug_string()

    def save(self, checkpoint_path: str) -> None:
        self.scheduler.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self.scheduler.restore(checkpoint_path)
