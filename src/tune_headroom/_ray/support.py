"""Checks that this Ray can be driven, and finds the controller of our own sweep."""

import dis
import inspect
import sys
from collections.abc import Iterator
from importlib import import_module
from types import FrameType, FunctionType
from typing import Any

import ray

from tune_headroom._ray.names import NEEDED, NEEDED_IF_IMPORTED
from tune_headroom.errors import UnsupportedRayError
from tune_headroom.probes.ray_monitor import COUNT_SWAP

SUPPORTED = "ray[tune] 2.50.1 to 2.61"

_CONTROLLER = "ray.tune.execution.tune_controller"


def _names_in(owner: Any) -> set[str]:
    """Of a class, also the attributes that its methods give to its instances."""
    members = (member for cls in getattr(owner, "__mro__", ()) for member in vars(cls).values())
    methods = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {*dir(owner), *(step.argval for step in steps if step.opname == "STORE_ATTR")}


def check_ray() -> None:
    missing = []
    in_use = {
        p: names for p, names in NEEDED_IF_IMPORTED.items() if p.partition(":")[0] in sys.modules
    }
    for place, names in (NEEDED | in_use).items():
        module, _, owner = place.partition(":")
        try:
            found = import_module(module)
            present = _names_in(getattr(found, owner) if owner else found)
        except (ImportError, AttributeError):
            missing.append(place)
        else:
            missing += [name for name in names.split() if name not in present]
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

    # An older Ray passes over the variable.
    knows_swap = hasattr(import_module("ray._common.utils"), "get_cgroup_aware_swap_memory")
    return {**state.get_system_config(), **({} if knows_swap else {COUNT_SWAP: False})}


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


def is_ours(controller: Any) -> bool:
    return "_headroom" in vars(controller)


def tune_config_of(tuner: Any) -> Any:
    """None behind Ray Client."""
    inner = None if tuner._is_ray_client else tuner._local_tuner
    return inner and inner._tune_config
