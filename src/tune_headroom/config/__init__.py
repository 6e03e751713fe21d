"""Settings. The models load on first use, so that nodes can import `sizes` without pydantic."""

from importlib import import_module
from typing import TYPE_CHECKING

from tune_headroom.config.errors import ConfigError
from tune_headroom.config.sizes import PoolRule, Size

if TYPE_CHECKING:
    from tune_headroom.config.model import HeadroomConfig, PoolSettings

__all__ = ["ConfigError", "HeadroomConfig", "PoolRule", "PoolSettings", "Size"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module("tune_headroom.config.model"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
