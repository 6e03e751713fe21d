"""The kinds of value that settings take: how each is read, and its JSON Schema.

A reader's ValueError continues a sentence that begins with the value.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from tune_headroom.config.sizes import LEAST_BARE_BYTES, Size

FORMAT_VERSION = 1

HintFunction = Callable[[Mapping[str, Any]], float | str | None]

_MODES = ("enforce", "observe")
_SWITCHES = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_DURATION_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def _read_version(value: object) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(value))
    if not match:
        raise ValueError(f"is not a format version; write {FORMAT_VERSION}, or leave it out")
    if int(match[1]) > FORMAT_VERSION:
        raise ValueError(
            f"is a newer format than this release reads ({FORMAT_VERSION}); upgrade tune-headroom"
        )
    return int(match[1])


def _read_mode(value: object) -> str:
    if not isinstance(value, str) or value.lower() not in _MODES:
        raise ValueError(f"is not a mode; write {' or '.join(_MODES)}")
    return value.lower()


def _read_switch(value: object) -> bool:
    if (switch := switch_of(value)) is None:
        raise ValueError("is neither on nor off; write true or false")
    return switch


def _read_limit(value: object) -> Size:
    size = Size.parse(value)
    if size == Size():
        raise ValueError("lets no trial run; for no limit, leave the setting out")
    return size


def _read_reserve(value: object) -> Size:
    size = Size.parse(value)
    if size.share == 1:
        raise ValueError("leaves no room for trials; write a smaller share, such as 5%")
    return size


def read_absolute_size(value: object) -> Size:
    size = Size.parse(value)
    if size.share is not None:
        raise ValueError("is a share, but a trial's peak is absolute; write it like 2GiB")
    return size


def _read_hint(value: object) -> object:
    return value if callable(value) else read_absolute_size(value)


def locate(location: str, base: Path) -> str:
    """A URI or a switch as it is, or a path taken from `base`."""
    if "://" in location or not location.strip() or switch_of(location) is not None:
        return location
    # Unlike Path.expanduser, this leaves a folder such as "~old" alone and does not raise.
    return str(base / os.path.expanduser(location))  # noqa: PTH111


def switch_of(value: object) -> bool | None:
    # YAML 1.2 reads `off` and `no` as text.
    return _SWITCHES.get(str(value).strip().lower())


def _read_warm_start(value: object) -> str | bool:
    if isinstance(value, bool | str) and (switch := switch_of(value)) is not None:
        return switch
    location = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(location, str) or not location.strip() or "\0" in location:
        raise ValueError(
            "is not a path or URI; name an earlier experiment's folder or journal, or write false"
        )
    # Absolute, so that it still holds when the config is restored from another directory.
    return location if "://" in location else os.path.realpath(locate(location, Path()))


def _read_duration(value: object) -> float:
    text = value.strip().lower() if isinstance(value, str) else ""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise ValueError(
            "is not a positive length of time; write it like 90s, 30m or 2h, "
            "or leave it out to wait without end"
        )
    return seconds


def _any_case(*words: str) -> str:
    """JSON Schema patterns have no flag for letter case."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", "|".join(words))


def _text(pattern: str) -> dict[str, object]:
    return {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"}


def _one_of(*forms: dict[str, object]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(forms)})


_ABSOLUTE: tuple[dict[str, object], ...] = (
    _text(rf"{_NUMBER}\s*(?:[KkMmGgTt][Ii]?[Bb]?|[Bb])|[1-9][0-9]{{6,}}"),
    {"type": "number", "minimum": LEAST_BARE_BYTES},
)
_PART: tuple[dict[str, object], ...] = (
    _text(r"(?:[0-9]{1,2}(?:\.[0-9]*)?|\.[0-9]+)\s*%|0?\.[0-9]+"),
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
)
_WHOLE = _text(r"100(?:\.0*)?\s*%")
_ZERO: dict[str, object] = {"const": 0}
_AS_TEXT = PlainSerializer(lambda value: str(value) if isinstance(value, Size) else value)

Version = Annotated[int, PlainValidator(_read_version), _one_of({"const": FORMAT_VERSION})]
Mode = Annotated[
    Literal["enforce", "observe"],
    PlainValidator(_read_mode),
    _one_of({"enum": list(_MODES)}, {"type": "string", "pattern": f"^(?:{_any_case(*_MODES)})$"}),
]
Switch = Annotated[
    bool, PlainValidator(_read_switch), _one_of({"type": "boolean"}, _text(_any_case(*_SWITCHES)))
]
Limit = Annotated[Size, PlainValidator(_read_limit), _AS_TEXT, _one_of(*_ABSOLUTE, *_PART, _WHOLE)]
Reserve = Annotated[
    Size, PlainValidator(_read_reserve), _AS_TEXT, _one_of(*_ABSOLUTE, *_PART, _ZERO)
]
Hint = Annotated[
    Size | HintFunction, PlainValidator(_read_hint), _AS_TEXT, _one_of(*_ABSOLUTE, _ZERO)
]
WarmStart = Annotated[
    str | bool,
    PlainValidator(_read_warm_start),
    _one_of({"type": "boolean"}, {"type": "string", "pattern": r"\S"}),
]
Duration = Annotated[
    float,
    PlainValidator(_read_duration),
    _one_of(
        _text(rf"{_NUMBER}|(?:{_NUMBER}\s*(?:{_any_case(*_SECONDS)})\s*)+"),
        {"type": "number", "exclusiveMinimum": 0},
    ),
]
