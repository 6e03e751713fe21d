"""The limiter that users pass to Tune. It builds on the private state of Ray's own."""

import copy
import sys
from typing import Any

from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher

from tune_headroom import pickling
from tune_headroom._ray import support
from tune_headroom._ray.libraries import NoCap
from tune_headroom.config.source import ConfigLike, ConfigSource

_NO_CAP = NoCap(1)


def _join_sweep(searcher: Any) -> None:
    from tune_headroom._ray.tune.controller import take_over

    if (controller := support.controller_of(searcher)) is not None:
        take_over(controller)


def _checked(max_concurrent: int | None, batch: bool) -> int | None:
    if max_concurrent is not None and (type(max_concurrent) is not int or max_concurrent < 1):
        raise ValueError(f"max_concurrent must be a positive int or None, not {max_concurrent!r}")
    if batch and max_concurrent is None:
        raise ValueError("batch=True needs max_concurrent, which is the size of a batch")
    return max_concurrent


class MemoryAwareLimiter(ConcurrencyLimiter):
    """Starts a searcher's trials as memory allows, and requeues those that run out of it.

    Args:
        searcher: Any `Searcher`. None or a `BasicVariantGenerator` means random and grid search.
        max_concurrent: The most trials at once, whatever the memory.
        batch: Wait for all of `max_concurrent` trials to end before suggesting more.
        config: A YAML file's path, a mapping or a `HeadroomConfig`.
    """

    __module__ = "tune_headroom"  # The name in pickles.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *([kwargs["searcher"]] if "searcher" in kwargs else [])]
        if given and (given[0] is None or isinstance(given[0], BasicVariantGenerator)):
            return MemoryAwareVariants(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        searcher: Searcher,
        max_concurrent: int | None = None,
        batch: bool = False,
        *,
        config: ConfigLike = None,
    ) -> None:
        support.check_ray()
        if not isinstance(searcher, Searcher):
            raise TypeError(f"searcher must be a Searcher such as OptunaSearch(), not {searcher!r}")
        self.config_source = ConfigSource(config)
        cap = _checked(max_concurrent, batch)
        if isinstance(searcher, ConcurrencyLimiter):
            cap = min(cap or searcher.max_concurrent, searcher.max_concurrent)
            batch = batch or searcher.batch
        # Some Rays accept only a plain int here.
        super().__init__(searcher, cap or sys.maxsize, batch)

    @property
    def config(self) -> Any:
        return self.config_source.config

    def __getstate__(self) -> dict[str, Any]:
        cap = None if isinstance(self.max_concurrent, NoCap) else self.max_concurrent
        return pickling.packed({**vars(self), "max_concurrent": cap})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.unpacked(state, "MemoryAwareLimiter"))
        self.max_concurrent = self.max_concurrent or _NO_CAP

    def _set_searcher_max_concurrency(self) -> None:
        if isinstance(self.max_concurrent, NoCap) or self.max_concurrent == sys.maxsize:
            self.max_concurrent = support.argument_of_run("max_concurrent_trials") or _NO_CAP
        if isinstance(self.max_concurrent, NoCap):
            self._limit_concurrency = False
        elif self.batch and isinstance(self.searcher, ConcurrencyLimiter):
            self._limit_concurrency = True
        else:
            super()._set_searcher_max_concurrency()

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """A limiter around this one keeps its own count, and its own `batch`."""
        return False

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        _join_sweep(self)
        if isinstance(self.max_concurrent, NoCap):
            self._set_searcher_max_concurrency()
        return super().suggest(trial_id)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        del state["config_source"]
        if isinstance(self.max_concurrent, NoCap):
            del state["max_concurrent"]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        _join_sweep(self)


class MemoryAwareVariants(BasicVariantGenerator):
    """The limiter around random and grid search.

    As a `Searcher` it would lose the grid's size, and PBT would reject it.
    """

    __module__ = "tune_headroom"  # The name in pickles.

    def __init__(
        self,
        searcher: BasicVariantGenerator | None,
        max_concurrent: int | None = None,
        batch: bool = False,
        *,
        config: ConfigLike = None,
    ) -> None:
        support.check_ray()
        vars(self).update(copy.deepcopy(vars(searcher or BasicVariantGenerator())))
        self.config_source = ConfigSource(config)
        self._cap(_checked(max_concurrent, batch))
        self._batch = batch
        self._left_in_batch = self.max_concurrent

    @property
    def config(self) -> Any:
        return self.config_source.config

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.unpacked(state, "MemoryAwareLimiter"))

    def _cap(self, most: int | None) -> None:
        self.max_concurrent: int = min(filter(None, (self.max_concurrent, most)), default=0)

    def add_configurations(self, experiments: Any) -> None:
        self._cap(support.argument_of_run("max_concurrent_trials"))
        super().add_configurations(experiments)

    def next_trial(self) -> Any:
        _join_sweep(self)
        if self._batch and not self._live_trials:
            self._left_in_batch = self.max_concurrent
        if self._batch and not self._left_in_batch:
            return None
        trial = super().next_trial()
        self._left_in_batch -= trial is not None
        return trial

    def get_state(self) -> Any:
        state = super().get_state()
        if state:
            del state["config_source"]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        _join_sweep(self)
