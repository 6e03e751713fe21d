"""Memory-aware scheduling for Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_headroom.config import ConfigError, HeadroomConfig
    from tune_headroom.explain.table import trial_story, trial_table
    from tune_headroom.tune.captures import largest_captures
    from tune_headroom.tune.errors import (
        HeadroomError,
        NothingFitsError,
        StalledError,
        TooLargeToShipError,
    )
    from tune_headroom.tune.internals.limiter import MemoryAwareLimiter
    from tune_headroom.tune.internals.restore import protect
    from tune_headroom.tune.scheduler import MemoryAwareScheduler

# Imported on first use: the command line and the node's agent need no Ray Tune.
_HOMES = {
    "ConfigError": "config",
    "HeadroomConfig": "config",
    "HeadroomError": "tune.errors",
    "MemoryAwareLimiter": "tune.internals.limiter",
    "MemoryAwareScheduler": "tune.scheduler",
    "MemoryAwareVariants": "tune.internals.limiter",  # For pickles only.
    "NothingFitsError": "tune.errors",
    "StalledError": "tune.errors",
    "TooLargeToShipError": "tune.errors",
    "largest_captures": "tune.captures",
    "protect": "tune.internals.restore",
    "trial_story": "explain.table",
    "trial_table": "explain.table",
}

__all__ = [
    "ConfigError",
    "HeadroomConfig",
    "HeadroomError",
    "MemoryAwareLimiter",
    "MemoryAwareScheduler",
    "NothingFitsError",
    "StalledError",
    "TooLargeToShipError",
    "largest_captures",
    "protect",
    "trial_story",
    "trial_table",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
