"""What the diagnoses read of Tune's controller."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray._private import ray_constants
from ray.experimental.internal_kv import _internal_kv_get
from ray.tune import JupyterNotebookReporter, registry
from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.sample import Categorical
from ray.tune.trainable import FunctionTrainable

from tune_headroom._ray import libraries
from tune_headroom._ray.request import Request
from tune_headroom._ray.support import argument_of_run, searcher_chain

SHIPPING_WARNS_AT: int = ray_constants.FUNCTION_SIZE_WARN_THRESHOLD
SHIPPING_FAILS_AT: int = ray_constants.FUNCTION_SIZE_ERROR_THRESHOLD

_BLIND_SAMPLERS = ("RandomSampler", "GridSampler", "BruteForceSampler")


class Experiment:
    def __init__(
        self,
        controller: Any,
        trials: Callable[[], Mapping[str, Trial]],
        unplaced: Callable[[], Collection[str]],
    ) -> None:
        self._controller = controller
        self._trials = trials
        self.unplaced = unplaced
        """The trials that have an attempt, but no resources from Ray yet."""
        self.not_parts = (Trial, type(controller))
        """Searchers and callbacks refer to these, and do not own them."""

    @property
    def experiment(self) -> str:
        return str(self._controller._storage.experiment_dir_name)

    @property
    def shows_html(self) -> bool:
        return isinstance(argument_of_run("progress_reporter"), JupyterNotebookReporter)

    def request(self, trial: str) -> Request:
        return Request.of(self._trials()[trial])

    @property
    def actors_are_stopping(self) -> bool:
        return bool(self._controller._stopping_actors)

    @property
    def trial_count(self) -> int:
        return len(self._controller._trials)

    @property
    def undrawn(self) -> int:
        search = self._controller._search_alg
        return (
            0 if search.is_finished() else int(min(search.total_samples - self.trial_count, 2**31))
        )

    @property
    def max_concurrent(self) -> int | None:
        caps = [
            link.max_concurrent
            for link in searcher_chain(self._controller._search_alg)
            if isinstance(link, ConcurrencyLimiter | BasicVariantGenerator)
        ]
        return min(
            (cap for cap in caps if cap and not isinstance(cap, libraries.NoCap)), default=None
        )

    # What is shipped to trials

    @property
    def trainable_name(self) -> str:
        return str(next(iter(self._trials().values())).trainable_name)

    def pickled_size(self) -> int:
        name = self.trainable_name
        key = registry._make_key(registry._global_registry.prefix, registry.TRAINABLE_CLASS, name)
        return len(_internal_kv_get(key) or b"")

    def trainable(self) -> Any:
        """The user's own object where there is one, since Tune's is unpickled as a full copy."""
        given = argument_of_run("run_or_experiment")
        return given if callable(given) else next(iter(self._trials().values())).get_trainable_cls()

    @property
    def has_class_trainable(self) -> bool:
        given = self.trainable()
        return isinstance(given, type) and not issubclass(given, FunctionTrainable)

    def space_values(self) -> dict[str, Any]:
        """Tune has swapped the objects in `param_space` for placeholders by now."""
        values = dict(_leaves(argument_of_run("config") or {}))
        for path, resolvers in (self._controller._placeholder_resolvers or {}).items():
            objects = [vars(resolver).get("_value") for resolver in resolvers]
            values["/".join(map(str, path))] = objects[0] if len(objects) == 1 else objects
        return values

    def choices(self) -> dict[str, list[Any]]:
        leaves = _leaves(argument_of_run("config") or {})
        return {name: leaf.categories for name, leaf in leaves if isinstance(leaf, Categorical)}

    @property
    def learning_searcher(self) -> str | None:
        *_, searcher = searcher_chain(self._controller._search_alg)
        sampler = type(vars(searcher).get("_sampler")).__name__
        blind = libraries.ignores_results(searcher) or sampler in _BLIND_SAMPLERS
        return None if blind else type(searcher).__name__

    # What the driver holds

    def parts(self) -> dict[str, object]:
        """Tune's results come first, so that whatever shares them is not blamed for them."""
        controller = self._controller
        *_, searcher = searcher_chain(controller._search_alg)
        *_, scheduler = libraries.scheduler_chain(controller._scheduler_alg)
        parts: dict[str, object] = {
            "stored results": [trial.run_metadata for trial in controller._trials],
            "trial configs": [trial.config for trial in controller._trials],
            f"searcher {type(searcher).__name__}": searcher,
            f"scheduler {type(scheduler).__name__}": scheduler,
        }
        for callback in controller._callbacks._callbacks:
            parts.setdefault(f"callback {type(callback).__name__}", callback)
        return parts

    def checkpoint_sizes(self) -> dict[str, int]:
        controller = self._controller
        folder, session = (
            controller._storage.experiment_driver_staging_path,
            controller._session_str,
        )
        sizes = {}
        for part, name in {
            "stored results": controller.experiment_state_file_name,
            "searcher": f"searcher-state-{session}.pkl",
            "callback": f"callback-states-{session}.pkl",
        }.items():
            with suppress(OSError):
                sizes[part] = Path(folder, name).stat().st_size
        return sizes


def _leaves(space: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
