"""What an object takes along when Ray's cloudpickle ships it, found without pickling it."""

import array
import copyreg
import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.cloudpickle.cloudpickle import _extract_code_globals, _should_pickle_by_reference
from ray.experimental import get_local_object_locations
from ray.tune.registry import _ParameterRegistry

Link = tuple[Any, object]
"""A label such as `global model` or `.cache`, or a 1-tuple with a key; and what it leads to."""

_SEQUENCES = (list, tuple, set, frozenset, deque)
_CODE = (type, types.FunctionType, functools.partial)
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")


@dataclass(frozen=True)
class _Copy:
    """Stands for bytes that an object made of itself, so that they can be freed at once."""

    size: int


def flat_size(thing: Any) -> int | None:
    """The bytes of something with no parts worth naming. None if it has parts."""
    if thing is None or isinstance(thing, int | float | complex):
        return 8
    if isinstance(thing, str | bytes | bytearray):
        return len(thing) + 2
    if isinstance(thing, _Copy):
        return thing.size
    if isinstance(thing, array.array):
        return len(thing) * thing.itemsize
    if isinstance(thing, type | types.FunctionType):
        return 8 if _should_pickle_by_reference(thing) else None
    if isinstance(thing, types.ModuleType | _ParameterRegistry):
        return 8
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(thing, pandas.DataFrame | pandas.Series):
        return int(pandas.Series(thing.memory_usage(deep=True)).sum())
    if hasattr(type(thing), "nbytes") and not _holds_objects(thing):
        with suppress(Exception):
            return int(thing.nbytes)
    return None


def _holds_objects(thing: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(thing, numpy.ndarray) and thing.dtype == object


def length(thing: Any) -> int:
    """How many items `links` gives for a container."""
    return len(thing) if type(thing) in (dict, *_SEQUENCES) else 0


def links(thing: Any, *, shipped: bool) -> Iterator[Link]:
    """With `shipped`, an object has its own say in what it takes along. Otherwise all counts."""
    if isinstance(thing, types.FunctionType):
        yield from _hiding_ray(thing, _of_function(thing))
    elif isinstance(thing, type):
        yield from (("", base) for base in thing.__bases__)
        yield from _hiding_ray(thing, _of_class(thing))
    elif isinstance(thing, types.MethodType):
        yield from (("self", thing.__self__), ("", thing.__func__))
    elif isinstance(thing, functools.partial):
        yield "", thing.func
        yield from ((f"argument {index}", value) for index, value in enumerate(thing.args))
        yield from ((f"keyword {name}", value) for name, value in thing.keywords.items())
    elif isinstance(thing, staticmethod | classmethod):
        yield "", thing.__func__
    elif isinstance(thing, property):
        yield from (("", accessor) for accessor in (thing.fget, thing.fset))
    elif isinstance(thing, dict):
        yield from (((key,), value) for key, value in dict.items(thing))
    elif isinstance(thing, _SEQUENCES) or _holds_objects(thing):
        items = thing if isinstance(thing, _SEQUENCES) else thing.flat
        yield from (((index,), item) for index, item in enumerate(items))
    else:
        yield from _of_state(thing) if shipped and _has_a_say(thing) else _attributes(thing)
        yield "", type(thing)


def parameter_bytes(trainable: Any) -> int:
    """The size of what `tune.with_parameters` has put in the object store for it."""
    wrappers, references = [trainable], set()
    for wrapper in wrappers:
        if isinstance(wrapper, _ParameterRegistry):
            references |= set(wrapper.references.values())
        elif isinstance(wrapper, _CODE) and flat_size(wrapper) is None:
            for _, part in links(wrapper, shipped=True):
                is_new = isinstance(part, (*_CODE, _ParameterRegistry)) and part not in wrappers
                wrappers += [part] if is_new else []
    places = get_local_object_locations(list(references)) if references else {}
    return sum(place["object_size"] or 0 for place in places.values())


def _from_ray(thing: Any) -> bool:
    return str(thing.__module__).startswith("ray.")


def _hiding_ray(owner: Any, found: Iterable[Link]) -> Iterator[Link]:
    """Tune's wrappers are no part of a path that the user would know."""
    return (("" if _from_ray(owner) else label, value) for label, value in found)


def _of_function(function: types.FunctionType) -> Iterator[Link]:
    code = function.__code__
    for name in _extract_code_globals(code):
        if name in function.__globals__:
            yield f"global {name}", function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield f"closure {name}", cell.cell_contents
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield f"default {name}", value
    yield from _attributes(function)


def _of_class(cls: type) -> Iterator[Link]:
    for name, value in vars(cls).items():
        is_method = isinstance(value, types.FunctionType | staticmethod | classmethod | property)
        yield f"method {name}" if is_method else f".{name}", value


def _attributes(thing: Any) -> Iterator[Link]:
    with suppress(AttributeError):
        for name, value in list(object.__getattribute__(thing, "__dict__").items()):
            yield f".{name}", value
    for name in copyreg._slotnames(type(thing)):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            yield f".{name}", object.__getattribute__(thing, name)


def _has_a_say(thing: Any) -> bool:
    # Reducing one of Ray's handles would pin what it refers to.
    cls = type(thing)
    own = any(getattr(cls, hook, None) is not getattr(object, hook, None) for hook in _HOOKS)
    return own and not _from_ray(cls)


def _of_state(thing: Any) -> list[Link]:
    try:
        reduced: list[Any] = [*thing.__reduce_ex__(4), None]
        arguments, state = list(reduced[1]), reduced[2]
    except Exception:
        return list(_attributes(thing))
    found: list[Link] = [("", argument) for argument in arguments]
    if isinstance(state, dict):
        found += [(f".{name}", value) for name, value in state.items()]
    else:
        found += [("", part) for part in (state if isinstance(state, tuple) else [state])]
    own = {id(value) for _, value in _attributes(thing)}
    return [
        (label, _Copy(len(value)))
        if isinstance(value, bytes | bytearray) and id(value) not in own
        else (label, value)
        for label, value in found
    ]
