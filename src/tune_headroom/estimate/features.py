"""Turns any Tune config into a small, flat JSON object that is the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

Scalar: TypeAlias = float | int | bool | str | None
Settings: TypeAlias = dict[str, Scalar | list[Scalar]]

MAX_SETTINGS = 256
MAX_ITEMS = 64
MAX_TEXT = 120
_MAX_DEPTH = 8
_MAX_VISITS = 2048
_MAX_INT = 2**63


def flatten(config: Mapping[Any, Any]) -> Settings:
    """Map paths such as ``model/layers/0/width`` to scalars, or to short lists of scalars.

    Large containers and arrays are reduced to their length or shape, and other objects to their
    type and numeric attributes. If there are too many settings, the shallowest are kept.
    """
    if not isinstance(config, Mapping):
        raise TypeError(f"A config must be a mapping, got {type(config).__name__}.")
    settings: Settings = {}
    queue: deque[tuple[str, object, tuple[int, ...]]] = deque(
        (_label(name), value, (id(config),)) for name, value in islice(config.items(), _MAX_VISITS)
    )
    visits_left = _MAX_VISITS - len(queue)
    while queue and len(settings) < MAX_SETTINGS:
        path, value, ancestors = queue.popleft()
        if _is_scalar(value) or id(value) in ancestors or len(ancestors) > _MAX_DEPTH:
            settings[path] = _scalar(value)
            continue
        try:
            own, children = _open(value)
            children = list(islice(children, min(visits_left, MAX_SETTINGS)))
        except Exception:  # The user's own __len__, __iter__ or property: its type must do.
            own, children = type(value).__name__, []
        if own is not None:
            settings[path] = own
        visits_left -= len(children)
        lineage = (*ancestors, id(value))
        queue.extend((f"{path}/{_label(name)}", child, lineage) for name, child in children)
    return settings


def _open(value: Any) -> tuple[str | list[Scalar] | None, Iterable[tuple[object, object]]]:
    """What to record at a value's own path, if anything, and its named parts."""
    kind = type(value).__name__
    if isinstance(value, Mapping):
        return None, value.items() if len(value) <= MAX_SETTINGS else [("length", len(value))]
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= MAX_ITEMS:
        return _open(value.tolist())
    if isinstance(value, Sequence | Set):
        if len(value) > MAX_ITEMS or isinstance(value, bytes | bytearray):
            return None, [("length", len(value))]
        if isinstance(value, Set):
            return sorted(map(_scalar, value), key=repr), []
        if all(map(_is_scalar, value)):
            return [_scalar(item) for item in value], []
        return None, [("length", len(value)), *enumerate(value)]
    if isinstance(value, functools.partial):
        return str(_scalar(value.func)), [*enumerate(value.args), *value.keywords.items()]
    if dataclasses.is_dataclass(value):
        return kind, [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return kind, [("shape", shape)]
    return kind, _numeric_attributes(value)


def _numeric_attributes(value: object) -> Iterator[tuple[str, object]]:
    # Text is left out: an object's strings can be credentials, and settings are journalled.
    for name, attribute in islice(getattr(value, "__dict__", {}).items(), MAX_ITEMS):
        if not name.startswith("_") and isinstance(attribute, numbers.Real):
            yield name, attribute


def _is_scalar(value: object) -> bool:
    return (
        value is None
        or isinstance(value, str | np.generic | numbers.Number | enum.Enum | PurePath | type)
        or (isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype != object)
        or inspect.isroutine(value)
        or _is_dtype(value)
    )


def _is_dtype(value: object) -> bool:
    return isinstance(value, np.dtype) or type(value).__name__ in ("dtype", "DType")


def _scalar(value: object) -> Scalar:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, enum.Enum):
        return _shorten(f"{type(value).__name__}.{value.name}")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return max(-_MAX_INT, min(int(value), _MAX_INT))
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | PurePath | numbers.Number) or _is_dtype(value):
        return _shorten(str(value))
    named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    name = str(getattr(named, "__qualname__", type(named).__name__))
    if inspect.isfunction(value) and value.__name__ == "<lambda>":
        name += f":{value.__code__.co_firstlineno}"
    return _shorten(name)


def _label(name: object) -> str:
    if isinstance(name, tuple):
        return _shorten(",".join(str(_scalar(part)) for part in name[:MAX_ITEMS]))
    return str(_scalar(name))


def _shorten(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    sample = ascii((len(text), text[:4096], text[-4096:])).encode()
    return f"{text[: MAX_TEXT - 9]}#{hashlib.blake2s(sample, digest_size=4).hexdigest()}"
