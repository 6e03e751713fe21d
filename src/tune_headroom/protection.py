"""Adds the plugin to a sweep that was begun without it."""

from ray.tune import Tuner

from tune_headroom._ray import support
from tune_headroom.config.source import ConfigLike, ConfigSource
from tune_headroom.errors import HeadroomError
from tune_headroom.scheduler import MemoryAwareScheduler


def protect(tuner: Tuner, config: ConfigLike = None) -> Tuner:
    """Adds tune-headroom to a `Tuner`, such as one restored from a sweep begun without it.

    Args:
        tuner: Changed in place, and returned. The experiment's `tuner.pkl` stays as it is.
        config: A YAML file's path, a mapping or a `HeadroomConfig`. If the tuner already has the
            plugin, this replaces its config.
    """
    if not isinstance(tuner, Tuner):
        raise TypeError(f"tuner must be a Tuner such as Tuner.restore(...) gives, not {tuner!r}")
    if (settings := support.tune_config_of(tuner)) is None:
        raise HeadroomError("protect() cannot reach a Tuner behind Ray Client; use `ray job`.")
    source = ConfigSource(config)
    if not isinstance(settings.scheduler, MemoryAwareScheduler):
        settings.scheduler = MemoryAwareScheduler(settings.scheduler)
    for user in (settings.scheduler, *support.searcher_chain(settings.search_alg)):
        if source.given and hasattr(user, "config_source"):
            user.config_source = source
    return tuner
