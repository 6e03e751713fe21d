"""Spots a range of numbers that was written as a long `tune.choice`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

import numpy as np

_LONG = 100
# Tune passes no step on to these, and warns of one.
_WITHOUT_STEPS = ("NevergradSearch", "HEBOSearch", "AxSearch", "BayesOptSearch")


def on_choices(choices: Mapping[str, Sequence[object]], searcher: str) -> str | None:
    """`searcher` is the class name of one that learns from results."""
    lines = [
        f"  {name} ({len(values):,} values): {domain}"
        for name, values in choices.items()
        if (domain := _as_range(values, steps=searcher not in _WITHOUT_STEPS))
    ]
    if not lines:
        return None
    return "\n".join(
        [
            f"{searcher} takes each value of a tune.choice as unrelated to the others, so long "
            "lists make it slow, large and blind to their order. Use a range in place of:",
            *lines,
        ]
    )


def _as_range(values: Sequence[object], *, steps: bool) -> str | None:
    if len(values) < _LONG or not all(isinstance(value, Real) for value in values):
        return None
    ordered = np.sort(np.array(values, dtype=float))
    if not np.isfinite(ordered).all():
        return None
    low, high = ordered[0], ordered[-1]
    if not _evenly_spaced(ordered):
        by_ratio = low > 0 and _evenly_spaced(np.log(ordered))
        return f"tune.loguniform({low:.10g}, {high:.10g})" if by_ratio else None
    step = (high - low) / (len(ordered) - 1)
    # Tune's steps count from zero, not from the lower bound.
    stepped = steps and math.isclose(low / step, round(low / step), abs_tol=1e-6)
    if all(isinstance(value, Integral) for value in values):
        if stepped and step > 1:
            return f"tune.qrandint({low:.0f}, {high:.0f}, {step:.0f})"
        return f"tune.randint({low:.0f}, {high + 1:.0f})"
    if stepped and _is_short(step):
        return f"tune.quniform({low:.10g}, {high:.10g}, {step:.10g})"
    return f"tune.uniform({low:.10g}, {high:.10g})"


def _is_short(number: float) -> bool:
    """Whether it survives being printed."""
    return math.isclose(number, float(f"{number:.6g}"), rel_tol=1e-10)


def _evenly_spaced(ordered: "np.typing.NDArray[np.float64]") -> bool:
    gaps = np.diff(ordered)
    return bool(gaps.min() > 0 and gaps.max() < 1.02 * gaps.min())
