"""The form in which the scheduler and the limiter lie in an experiment's `tuner.pkl`.

Later releases must load it, so it holds plain data and names no inner module of ours.
"""

from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from tune_headroom.config.sizes import Size
from tune_headroom.config.source import ConfigSource
from tune_headroom.errors import HeadroomError

FORMAT = 1


def check_format(found: int, what: str, newest: int) -> None:
    if found > newest:
        raise HeadroomError(
            f"{what} was saved by a newer tune-headroom, in format {found}; this release reads "
            f"up to format {newest}. Upgrade tune-headroom to restore this experiment."
        )


def packed(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(attributes)
    source: ConfigSource = attributes.pop("config_source")
    return {
        "format": FORMAT,
        "settings": _plain(source.config) if source.given else None,
        "path": source.path,
        "attributes": attributes,
    }


def unpacked(state: dict[str, Any], what: str) -> dict[str, Any]:
    check_format(state["format"], what, FORMAT)
    source = ConfigSource(state["settings"])
    source.path = state["path"]
    return {**state["attributes"], "config_source": source}


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {name: _plain(setting) for name, setting in value}
    if isinstance(value, Size):
        return f"{value.count}B" if value.share is None else f"{Decimal(str(value.share)) * 100}%"
    return value
