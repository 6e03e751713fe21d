"""The Replay rule: where a trial that we started again has taken up. When in doubt, it is new.

A trainable may start over, load a Tune checkpoint, or resume from a file of its own, and Tune's
iteration cannot tell which. So its first report is compared with those that it made before.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from numbers import Real

Report = Mapping[str, object]
"""The trainable's own metrics, flattened."""

_COUNTS = re.compile(r"(^|[/_])(epoch|step|iter|iteration|round)s?$", re.IGNORECASE)
_EVEN_RISES = 2
"""Equal rises after which a whole number of any name is taken to count something."""


def standing(earlier: Sequence[Report], first: Report, saved: int | None) -> int | None:
    """How many of the `earlier` reports stand. It repeats the rest. None if that is in doubt.

    `saved` is the number that were made up to the Tune checkpoint which it loaded, if any.
    """
    counters = [name for name in first if _is_counter(name, earlier)]
    places = [tuple(report.get(name) for name in counters) for report in earlier]
    place = tuple(first[name] for name in counters)
    if counters and place in places:
        if saved is not None and places[saved : saved + 1] == [place]:
            return saved
        # A count that goes round, like a batch number, does not tell which round this is.
        goes_round = len(list(itertools.groupby(places))) > len(set(places))
        # An epoch may have many reports, and the trial may be going on with the last one.
        several = len(set(places)) < len(places) or _differ_in_a_count(earlier, first)
        if not goes_round and (place != places[-1] or not several):
            return places.index(place)
    elif any(_has_moved_on(first[name], _values(name, earlier)) for name in counters):
        return len(earlier)
    if saved is not None:
        return saved
    # The same figures again, which are not merely where it had levelled off.
    anew = bool(earlier) and _same(first, earlier[0])
    return 0 if anew and (len(earlier) == 1 or not _same(first, earlier[-1])) else None


def _values(name: str, reports: Sequence[Report]) -> list[float]:
    values = (report.get(name) for report in reports)
    return [float(v) for v in values if isinstance(v, Real) and not isinstance(v, bool)]


def _is_counter(name: str, reports: Sequence[Report]) -> bool:
    values = _values(name, reports)
    rises = [after - before for before, after in itertools.pairwise(values) if after > before]
    whole = bool(values) and all(value.is_integer() for value in values)
    if _COUNTS.search(name) and "per_" not in name:
        return whole or (name.lower() == "epoch" and values == sorted(values) != [])
    # One that is reset, like a batch number, falls to where it began.
    falls = {after for before, after in itertools.pairwise(values) if after < before}
    return whole and len(rises) >= _EVEN_RISES and len(set(rises)) == 1 and falls <= {min(values)}


def _differ_in_a_count(earlier: Sequence[Report], first: Report) -> bool:
    """After one report, any whole number may be a count."""
    return len(earlier) == 1 and any(
        type(value) is int and value != earlier[0].get(name) for name, value in first.items()
    )


def _has_moved_on(value: object, earlier: Sequence[float]) -> bool:
    return isinstance(value, Real) and float(value) > max(earlier)


def _same(one: Report, other: Report) -> bool:
    return bool(one) and repr(sorted(one.items())) == repr(sorted(other.items()))
