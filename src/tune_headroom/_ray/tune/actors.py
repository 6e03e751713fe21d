"""Starts, reuses and ends trials' actors where the machine says."""

import os
import time
from contextlib import suppress
from typing import Any

import ray
from ray.actor import ActorClass
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.tune.execution.class_cache import DEFAULT_ENV_VARS, ENV_VARS_TO_PROPAGATE
from ray.tune.experiment import Trial

from tune_headroom._ray.failures import as_death
from tune_headroom._ray.tune.trainable import gated
from tune_headroom.forkserver.libraries import worth_preloading


class ActorManager(RayActorManager):
    longest_wait = 0.1

    def next(self, timeout: float | None = None) -> bool:
        timeout = min(timeout or 0, self.longest_wait) or timeout
        began = time.monotonic()
        if super().next(timeout):
            return True
        # With nothing to wait on, Ray returns at once, and Tune's loop would spin.
        time.sleep(max((timeout or 0) - (time.monotonic() - began), 0))
        return False

    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        super()._actor_task_failed(tracked_actor_task, as_death(exception))


class _WithEnvironment(ActorClass):  # type: ignore[type-arg]
    """An actor class with one actor's own variables. A new class would be exported anew."""

    _base: Any
    _runtime_env: dict[str, Any]

    def options(self, **options: Any) -> Any:
        return self._base.options(runtime_env=self._runtime_env, **options)


class ActorClasses:
    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}
        self._libraries: dict[str, tuple[str, ...]] = {}

    def libraries(self, trial: Trial) -> tuple[str, ...]:
        if trial.trainable_name not in self._libraries:
            self._libraries[trial.trainable_name] = ()
            # It looks into the user's objects, and no sweep should end for want of speed.
            with suppress(Exception):
                self._libraries[trial.trainable_name] = worth_preloading(trial.get_trainable_cls())
        return self._libraries[trial.trainable_name]

    def get(self, trial: Trial, variables: dict[str, str]) -> Any:
        if trial.trainable_name not in self._classes:
            self._classes[trial.trainable_name] = ray.remote(gated(trial.get_trainable_cls()))
        passed_on = {name: os.environ[name] for name in ENV_VARS_TO_PROPAGATE if name in os.environ}
        actor_class = object.__new__(_WithEnvironment)
        actor_class._base = self._classes[trial.trainable_name]
        actor_class._runtime_env = {"env_vars": {**DEFAULT_ENV_VARS, **passed_on, **variables}}
        return actor_class
