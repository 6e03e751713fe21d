"""The scheduler that users pass to Tune."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler, create_scheduler

from tune_headroom import pickling
from tune_headroom._ray import support
from tune_headroom._ray.tune.relay import Relay
from tune_headroom.config.source import ConfigLike, ConfigSource


class MemoryAwareScheduler(Relay):
    """Starts trials as memory allows, and requeues those that run out of it.

    Args:
        scheduler: The scheduler whose decisions are passed on. FIFO if none.
        config: A YAML file's path, a mapping or a `HeadroomConfig`.
    """

    __module__ = "tune_headroom"  # The name in pickles.

    def __init__(
        self, scheduler: TrialScheduler | str | None = None, *, config: ConfigLike = None
    ) -> None:
        support.check_ray()
        scheduler = create_scheduler(scheduler) if isinstance(scheduler, str) else scheduler
        if scheduler is not None and not isinstance(scheduler, TrialScheduler):
            raise TypeError(
                f"scheduler must be a TrialScheduler such as ASHAScheduler(), not {scheduler!r}"
            )
        super().__init__(scheduler or FIFOScheduler())
        self.config_source = ConfigSource(config)

    @property
    def config(self) -> Any:
        return self.config_source.config

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed({k: v for k, v in vars(self).items() if k != "cut_short"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.unpacked(state, "MemoryAwareScheduler"))

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        from tune_headroom._ray.tune.controller import take_over

        take_over(support.unwrap(tune_controller))
        super().on_trial_add(tune_controller, trial)
