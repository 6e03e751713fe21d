"""Memory-aware scheduling for Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_headroom._ray.tune.limiter import MemoryAwareLimiter
    from tune_headroom.config import ConfigError, HeadroomConfig
    from tune_headroom.diagnostics.captures import largest_captures
    from tune_headroom.errors import (
        HeadroomError,
        NothingFitsError,
        StalledError,
        TooLargeToShipError,
    )
    from tune_headroom.protection import protect
    from tune_headroom.report.table import trial_story, trial_table
    from tune_headroom.scheduler import MemoryAwareScheduler

# Imported on first use: the command line and the node's agent need no Ray Tune.
_HOMES = {
    "ConfigError": "config",
    "HeadroomConfig": "config",
    "HeadroomError": "errors",
    "MemoryAwareLimiter": "_ray.tune.limiter",
    "MemoryAwareScheduler": "scheduler",
    "MemoryAwareVariants": "_ray.tune.limiter",  # For pickles only.
    "NothingFitsError": "errors",
    "StalledError": "errors",
    "TooLargeToShipError": "errors",
    "largest_captures": "diagnostics.captures",
    "protect": "protection",
    "trial_story": "report.table",
    "trial_table": "report.table",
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
