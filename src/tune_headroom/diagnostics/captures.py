"""Finds the largest objects that a trainable, or anything else, holds on to."""

import functools
import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tune_headroom._ray import references
from tune_headroom.terminal import plain
from tune_headroom.units import KiB, MiB, format_bytes

_WORTH_NAMING = MiB
_MOST_NAMED = 5
_MOST_KEPT = 32
_REMEMBERED_SMALL = 100_000
_VARIABLE = re.compile(r"(?:global|closure|default|keyword) (\w+)")


@dataclass(frozen=True)
class Capture:
    """One large object. `steps` lead to it from `root`."""

    root: str
    steps: tuple[str, ...]
    bytes: int

    @property
    def path(self) -> str:
        path, inside = self.root, False
        for step in self.steps:
            is_part = step[0] in ".["
            path += step if is_part and inside else f" -> {step}"
            inside = is_part
        return plain(path)

    def __str__(self) -> str:
        return f"{self.path}: {format_bytes(self.bytes)}"

    @property
    def argument(self) -> str:
        """As it would be passed to `tune.with_parameters`."""
        for step in reversed(self.steps):
            if variable := _VARIABLE.fullmatch(step):
                return f"{variable[1]}={variable[1]}"
        words = re.findall(r"[A-Za-z_]\w*", "".join(s for s in self.steps if s[0] in ".["))
        return f"{words[0] if words else 'data'}=..."


@dataclass(frozen=True)
class Captures(Sequence[Capture]):
    """Largest first. Prints as one line for each, and the call that fixes it."""

    trainable: str
    found: tuple[Capture, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.found[index]

    def __len__(self) -> int:
        return len(self.found)

    def __str__(self) -> str:
        if not self.found:
            return f"{self.trainable} captures nothing of {format_bytes(_WORTH_NAMING)} or more."
        arguments = ", ".join(dict.fromkeys(capture.argument for capture in self.found))
        fix = (
            "Take them as arguments in place of those references, and pass "
            f"tune.with_parameters({self.trainable}, {arguments}) to Tune."
        )
        return "\n".join([*(f"  {capture}" for capture in self.found), plain(fix)])

    __repr__ = __str__


def largest_captures(trainable: Any, param_space: Mapping[str, Any] | None = None) -> Captures:
    """The largest objects that Ray would ship with `trainable`, or with each trial's config.

    Sizes are close to the pickled ones. Nothing is pickled, and Ray need not be running.
    """
    if not callable(trainable):
        raise TypeError(f"trainable must be a function or a Trainable class, not {trainable!r:.80}")
    if param_space is not None and not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict, not {param_space!r:.80}")
    named = getattr(trainable, "func", trainable)
    name = getattr(named, "__name__", type(named).__name__)
    scale = Scale(shipped=True)
    found = [*scale.weigh(name, trainable)[1], *scale.weigh("param_space", param_space)[1]]
    return Captures(name, largest(found))


def largest(found: Iterable[Capture]) -> tuple[Capture, ...]:
    ranked = sorted(found, key=lambda capture: -capture.bytes)[:_MOST_NAMED]
    return tuple(capture for capture in ranked if capture.bytes >= ranked[0].bytes / 100)


@dataclass
class _Visit:
    label: Any
    thing: object
    links: Iterator[references.Link]
    stride: int
    size: int = 8
    parts: list[tuple[tuple[str, ...], int]] = field(default_factory=list)


class Scale:
    """Weighs objects, and counts what several of them share once."""

    def __init__(
        self, *, shipped: bool, sample: int | None = None, skip: tuple[type, ...] = ()
    ) -> None:
        """With `sample`, a longer container is judged by about that many of its items."""
        self._shipped = shipped
        self._sample = sample
        self._skip = skip
        self._seen: dict[int, object] = {}

    def weigh(self, root: str, thing: object) -> tuple[int, list[Capture]]:
        """The bytes in all, and the largest parts."""
        top = _Visit("", None, iter([("", thing)]), 1)
        stack = [top]
        while stack:
            visit = stack[-1]
            for label, child in visit.links:
                if id(child) in self._seen or isinstance(child, self._skip):
                    visit.size += 2 * visit.stride
                elif (size := references.flat_size(child)) is not None:
                    self._add(visit, label, child, size, [])
                else:
                    stack.append(self._enter(label, child))
                    break
            else:
                stack.pop()
                if stack:
                    del self._seen[id(visit.thing)]
                    self._add(stack[-1], visit.label, visit.thing, visit.size, visit.parts)
        return top.size, [Capture(root, steps, size) for steps, size in top.parts]

    def _enter(self, label: Any, thing: object) -> _Visit:
        self._seen[id(thing)] = thing
        stride = max(references.length(thing) // self._sample, 1) if self._sample else 1
        links = references.links(thing, shipped=self._shipped)
        return _Visit(label, thing, itertools.islice(links, 0, None, stride), stride)

    def _add(
        self,
        parent: _Visit,
        label: Any,
        thing: object,
        size: int,
        parts: list[tuple[tuple[str, ...], int]],
    ) -> None:
        # Remembering millions of small objects would take more memory than they do.
        if size >= KiB or (size > 16 and len(self._seen) < _REMEMBERED_SMALL):
            self._seen[id(thing)] = thing
        parent.size += size * parent.stride
        if size < _WORTH_NAMING:
            return
        parts = sorted(parts, key=lambda part: -part[1])[:_MOST_NAMED]
        is_code = inspect.isroutine(thing) or isinstance(thing, type | functools.partial)
        # Many parts of a size are better named as the whole that they make up.
        if not parts or (not is_code and sum(count for _, count in parts) < 0.8 * size):
            parts = [((), size)]
        step = (_index(label[0]),) if isinstance(label, tuple) else (label,) if label else ()
        parent.parts += [((*step, *steps), count) for steps, count in parts]
        if len(parent.parts) > _MOST_KEPT:
            parent.parts = sorted(parent.parts, key=lambda part: -part[1])[:_MOST_NAMED]


def _index(key: object) -> str:
    text = json.dumps(key[:60], ensure_ascii=False) if isinstance(key, str) else repr(key)[:60]
    return f"[{text}]"
