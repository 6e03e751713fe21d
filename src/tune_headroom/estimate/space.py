"""The search space as trials reveal it, and the regression columns that describe it."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.features import Scalar, Settings

GUESS = "(hint)"

Name: TypeAlias = tuple[str, str]
"""A setting, and the aspect of it that is meant: "" for a scalar, "sum" for a list's sum."""
Facts: TypeAlias = dict[Name, float | str]

_MAX_NAMES = 1024
_MAX_COLUMNS = 96
_MAX_LEVELS = 24
_MAX_WORDS = 8
_LISTED_ITEMS = 4
_LARGEST = 1e100
_EXPECTED_DRIVERS = 4.0
_SELDOM_A_SIZE = re.compile(r"(^|[/_.])(seed|random_state|fold|port|id|index)$", re.IGNORECASE)


def facts_of(settings: Settings, guess: float | None) -> Facts:
    """Numbers and category labels, with each list replaced by its summaries."""
    facts: Facts = {}
    for setting, value in settings.items():
        if isinstance(value, list):
            facts.update(((setting, aspect), fact) for aspect, fact in _summaries(value))
        elif value is not None:
            facts[setting, ""] = _fact(value)
    if guess:
        facts[GUESS, ""] = float(guess)
    return facts


def _fact(value: Scalar) -> float | str:
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST:
        return float(value)
    return str(value)


def _summaries(values: list[Scalar]) -> Iterator[tuple[str, float | str]]:
    items = [_fact(value) for value in values]
    sizes = [item for item in items if isinstance(item, float)]
    yield "length", float(len(items))
    if len(sizes) < len(items):
        yield "items", repr(items)
    elif sizes:
        yield "sum", sum(sizes)
        yield "max", max(sizes)
        yield "links", sum(a * b for a, b in pairwise(sizes)) if sizes[1:] else sizes[0]
        if len(sizes) <= _LISTED_ITEMS:
            yield "product", _fact(math.prod(sizes))
    for position, item in enumerate(items[:_LISTED_ITEMS]):
        yield str(position), item


Kind: TypeAlias = Literal["guess", "count", "ratio", "linear", "level", "word", "present"]


class Column(NamedTuple):
    """One regressor. The first three kinds are logarithms, so their coefficients are exponents."""

    name: Name
    kind: Kind
    chance: float
    """The prior probability that it matters."""
    low: float = 0.0
    high: float = 1.0
    level: str = ""

    def read(self, facts: Facts) -> float:
        fact = facts.get(self.name)
        if self.kind == "level":
            return float(fact == self.level)
        if self.kind == "word":
            return float(isinstance(fact, str) and self.level in _words(fact))
        if self.kind == "present":
            return float(isinstance(fact, float))
        if not isinstance(fact, float):
            return (self._scale(self.low) + self._scale(self.high)) / 2
        return self._scale(fact)

    def _scale(self, number: float) -> float:
        if self.kind == "linear":
            return min(max(2 * (number - self.low) / (self.high - self.low), -20.0), 20.0)
        if self.low == 0:
            return math.log1p(max(number, 0.0))
        return math.log(number if number > 0 else self.low)


def encode(columns: Sequence[Column], trials: Sequence[Facts]) -> Floats:
    rows = [[column.read(facts) for column in columns] for facts in trials]
    return np.array(rows, dtype=float).reshape(len(trials), len(columns))


@dataclass(slots=True)
class _Range:
    numbers: int = 0
    labelled: int = 0
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    labels: set[str] = field(default_factory=set)


class Space:
    """The range of every setting over all trials so far, measured or not."""

    def __init__(self) -> None:
        self._ranges: dict[Name, _Range] = {}
        self._trials = 0

    def include(self, facts: Facts) -> bool:
        """Take in one trial. True if it calls for other columns."""
        self._trials += 1
        changed = False
        for name, fact in facts.items():
            if (seen := self._ranges.get(name)) is None:
                if len(self._ranges) >= _MAX_NAMES:
                    continue
                seen = self._ranges[name] = _Range()
                changed = True
            if isinstance(fact, str):
                seen.labelled += 1
                if len(seen.labels) < 2 and fact not in seen.labels:
                    seen.labels.add(fact)
                    changed = True
                continue
            seen.numbers += 1
            seen.whole = seen.whole and fact.is_integer()
            if not seen.low <= fact <= seen.high:
                changed |= seen.low >= seen.high or fact <= 0 <= seen.low
                seen.low, seen.high = min(seen.low, fact), max(seen.high, fact)
        return changed

    def columns(self, measured: Sequence[Facts]) -> list[Column]:
        """Columns for all that varies. Categories get one for each level in `measured`."""
        columns: list[Column] = []
        for name, seen in self._ranges.items():
            if seen.low < seen.high:
                columns += _number_columns(name, seen)
            if 0 < seen.numbers < self._trials:
                columns.append(Column(name, "present", 0.05 if name[1] else 0.2))
            if len(seen.labels) > 1 or 0 < seen.labelled < self._trials:
                columns += self._level_columns(name, seen, measured)
        columns = sorted(columns, key=lambda column: -column.chance)[:_MAX_COLUMNS]
        # However many settings there are, few matter; fewer still beside a hint.
        expected = 0.25 if columns and columns[0].kind == "guess" else _EXPECTED_DRIVERS
        total = sum(column.chance for column in columns if column.kind != "guess")
        thinning = expected / max(total, expected)
        return [c if c.kind == "guess" else c._replace(chance=c.chance * thinning) for c in columns]

    def _level_columns(self, name: Name, seen: _Range, measured: Sequence[Facts]) -> list[Column]:
        counts: dict[str, int] = {}
        for facts in measured:
            if isinstance(label := facts.get(name), str):
                counts[label] = counts.get(label, 0) + 1
        levels = sorted(counts, key=lambda label: -counts[label]) or [min(seen.labels)]
        if len(levels) > 8 and counts[levels[0]] == 1:  # Names, not categories.
            return []
        chance = (0.1 if name[1] else 0.3) * min(1.0, 3 / len(levels))
        if len(levels) == 2 and sum(counts.values()) == len(measured):
            levels = levels[:1]
        levels = levels[:_MAX_LEVELS]
        return [
            *(Column(name, "level", chance, level=label) for label in levels),
            *(Column(name, "word", 0.25, level=word) for word in _shared_words(levels)),
        ]


@functools.lru_cache(maxsize=1024)
def _words(label: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"[a-z]+|\d+", label.lower())))


def _shared_words(levels: list[str]) -> list[str]:
    """One word for each way in which words group the levels, as "large" does model names."""
    groups: dict[frozenset[str], str] = {}
    for word in dict.fromkeys(word for label in levels for word in _words(label)):
        group = frozenset(label for label in levels if word in _words(label))
        if 1 < len(group) < len(levels) and frozenset(levels) - group not in groups:
            groups.setdefault(group, word)
    return list(groups.values())[:_MAX_WORDS]


def _number_columns(name: Name, seen: _Range) -> list[Column]:
    setting, aspect = name
    options: list[tuple[Kind, float]]
    if setting == GUESS:
        options = [("guess", 0.95)]
    elif seen.low < 0 or (seen.low == 0 and not seen.whole):
        options = [("linear", 0.05)]
    elif _SELDOM_A_SIZE.search(setting):
        options = [("count", 0.02)]
    elif seen.whole:
        # A small count may be an exponent, as a tree's depth is.
        options = [("count", 0.6), ("linear", 0.06)] if seen.high <= 32 else [("count", 0.6)]
    elif seen.high > 1:
        options = [("count", 0.3)]
    else:
        options = [("ratio", 0.01 if seen.low < 0.01 else 0.1)]
    rarity = 1.0 if not aspect else 0.15 if aspect.isdigit() else 0.4
    return [Column(name, kind, chance * rarity, seen.low, seen.high) for kind, chance in options]
