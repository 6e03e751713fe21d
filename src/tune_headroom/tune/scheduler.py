"""The scheduler that users pass to Tune."""

from typing import TYPE_CHECKING, Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler, create_scheduler

from tune_headroom.tune import pickling
from tune_headroom.tune.internals import support
from tune_headroom.tune.source import ConfigLike, ConfigSource

if TYPE_CHECKING:
    from tune_headroom.tune.sweep import Sweep


class MemoryAwareScheduler(TrialScheduler):
    """Starts trials as memory allows, and requeues those that run out of it.

    Args:
        scheduler: The scheduler whose decisions are passed on. FIFO if none.
        config: A YAML file's path, a mapping or a `HeadroomConfig`.
    """

    __module__ = "tune_headroom"  # The name in pickles.
    _sweep: "Sweep | None" = None

    def __init__(
        self, scheduler: TrialScheduler | str | None = None, *, config: ConfigLike = None
    ) -> None:
        support.check_ray()
        super().__init__()
        scheduler = create_scheduler(scheduler) if isinstance(scheduler, str) else scheduler
        if scheduler is not None and not isinstance(scheduler, TrialScheduler):
            raise TypeError(
                f"scheduler must be a TrialScheduler such as ASHAScheduler(), not {scheduler!r}"
            )
        self.scheduler: TrialScheduler = scheduler or FIFOScheduler()
        self.config_source = ConfigSource(config)

    @property
    def config(self) -> Any:
        return self.config_source.config

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed({k: v for k, v in vars(self).items() if k != "_sweep"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.unpacked(state, "MemoryAwareScheduler"))

    def follow(self, sweep: "Sweep") -> None:
        self._sweep = sweep

    @property
    def metric(self) -> Any:
        return self.scheduler.metric

    @property
    def supports_buffered_results(self) -> Any:
        return self.scheduler.supports_buffered_results

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return support.set_scheduler_properties(self.scheduler, metric, mode, **spec)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        from tune_headroom.tune.internals.controller import HeadroomController, take_over

        controller = support.unwrap(tune_controller)
        take_over(controller)
        # Restored trials are passed on later, once the scheduler has its state back.
        if not (isinstance(controller, HeadroomController) and support.is_resuming()):
            self.scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = self.scheduler.on_trial_result(tune_controller, trial, result)
        if self._sweep is not None:
            self._sweep.judged(trial.trial_id, self.scheduler, result, decision)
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
