"""Checks that this Ray can be driven, and finds the controller of our own sweep."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import ray

from tune_headroom.tune.errors import UnsupportedRayError

SUPPORTED = "ray[tune] 2.50.1 to 2.61"

_CONTROLLER = "ray.tune.execution.tune_controller"
_NEEDED = {
    "ray.tune.execution.tune_controller:TuneController": """
        _actor_failed _actor_started _actor_stopped _checkpoint_trial_if_needed
        _cleanup_cached_actors _maybe_add_actors _maybe_cache_trial_actor
        _maybe_update_trial_queue _process_trial_result _process_trial_save _remove_actor
        _schedule_trial_reset _schedule_trial_save _schedule_trial_stop _schedule_trial_task
        _set_trial_status _trial_task_failure _unstage_trial_with_resources _update_trial_queue
        _used_resources_string _wrapped resume save_to_dir""",
    "ray.air.execution._internal.actor_manager:RayActorManager": """
        _actor_task_failed add_actor clear_actor_task_futures is_actor_started remove_actor""",
    "ray.tune.execution.class_cache": "DEFAULT_ENV_VARS ENV_VARS_TO_PROPAGATE",
    "ray.tune.experiment.trial": "_get_trainable_kwargs _Location",
    "ray.tune.execution.experiment_state": "_find_newest_experiment_checkpoint",
    "ray.train._internal.session": "_FutureTrainingResult _TrainSession get_session",
    "ray._private.state": "state",
}


def check_ray() -> None:
    missing = []
    for place, names in _NEEDED.items():
        module, _, owner = place.partition(":")
        try:
            found = __import__(module, fromlist=["*"])
            found = getattr(found, owner) if owner else found
        except (ImportError, AttributeError):
            missing.append(place)
        else:
            missing += [name for name in names.split() if not hasattr(found, name)]
    if "bundle_label_selector" not in inspect.signature(ray.util.placement_group).parameters:
        missing.append("bundle_label_selector")
    if missing:
        raise UnsupportedRayError(
            f"tune-headroom cannot drive Ray {ray.__version__}, which lacks "
            f"{', '.join(missing)}. It works with {SUPPORTED}."
        )


def ray_forks() -> bool:
    """Before 2.61, forks of one process draw the same ids."""
    return tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)


def system_config() -> dict[str, object]:
    from ray._private.state import state

    return dict(state.get_system_config())


def searcher_chain(search: Any) -> Iterator[Any]:
    """A search algorithm or searcher, and all that it wraps."""
    while search is not None:
        yield search
        search = getattr(search, "searcher", None)


def unwrap(handed_to_scheduler: Any) -> Any:
    return vars(handed_to_scheduler).get("_tune_controller", handed_to_scheduler)


def controller_of(searcher: object) -> Any:
    """The controller, somewhere up the stack, that is asking `searcher`. None outside Tune."""
    from ray.tune.execution.tune_controller import TuneController

    for frame in _frames_in(_CONTROLLER):
        candidate = frame.f_locals.get("self")
        chain = searcher_chain(getattr(candidate, "_search_alg", None))
        if isinstance(candidate, TuneController) and any(s is searcher for s in chain):
            return candidate
    return None


def is_resuming() -> bool:
    """Whether Tune, somewhere up the stack, is reading an experiment back."""
    return any(frame.f_code.co_name == "resume" for frame in _frames_in(_CONTROLLER))


def _frames_in(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def set_scheduler_properties(scheduler: Any, *args: Any, **spec: Any) -> bool:
    """As Tune does it, since a user's scheduler may not take the newer arguments."""
    from ray.tune.schedulers.util import _set_search_properties_backwards_compatible as call

    return bool(call(scheduler.set_search_properties, *args, **spec))


def argument_of_run(name: str) -> Any:
    """An argument of the `tune.run` up the stack, which `Tuner.fit` calls too."""
    runs = (frame for frame in _frames_in("ray.tune.tune") if frame.f_code.co_name == "run")
    return next((frame.f_locals.get(name) for frame in runs), None)
