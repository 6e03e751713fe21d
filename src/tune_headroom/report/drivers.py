"""Which settings explain the peaks of a sweep's trials, by stepwise regression in log space."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import orth
from scipy.special import fdtrc

from tune_headroom.report.table import describe_value

_MOST_DRIVERS = 6
_MOST_LEVELS = 12
_LEAST_SHARE = 0.01
_FALSE_ALARMS = 0.05
"""The chance of naming a setting where none matters."""


@dataclass(frozen=True)
class Driver:
    setting: str
    share: float
    """Of the variance in log peak, beyond what the drivers before it explain."""
    values: list[float] | list[str]


def find_drivers(configs: Sequence[Mapping[str, Any]], peaks: Sequence[int]) -> list[Driver]:
    if len(set(peaks)) < 2:
        return []
    names = dict.fromkeys(name for config in configs for name in config)
    values = {name: _values([config.get(name) for config in configs]) for name in names}
    blocks = {name: _columns(seen) for name, seen in values.items() if len(set(seen)) > 1}
    residual = np.log(peaks) - np.log(peaks).mean()
    total, freedom = residual @ residual, len(peaks) - 1
    drivers: list[Driver] = []
    proven = 0
    # Each of two factors can hide the other, so one step is taken on trust.
    while blocks and len(drivers) < min(proven + 2, _MOST_DRIVERS):
        left = residual @ residual
        tests = []
        for name, block in blocks.items():
            basis = orth(block) if np.abs(block).max() > 1e-9 else block[:, :0]
            rank, gain = basis.shape[1], float(np.sum((residual @ basis) ** 2))
            if 0 < rank < freedom and gain >= _LEAST_SHARE * total:
                ratio = gain / rank / max((left - gain) / (freedom - rank), 1e-12)
                tests.append((fdtrc(rank, freedom - rank, ratio), -gain, name, basis))
        if not tests:
            break
        chance, loss, name, basis = min(tests, key=lambda test: test[:3])
        drivers.append(Driver(name, float(-loss / total), values[name]))
        if chance <= _FALSE_ALARMS / len(blocks) ** (len(drivers) - proven):
            proven = len(drivers)
        del blocks[name]
        residual = residual - basis @ (basis.T @ residual)
        blocks = {other: block - basis @ (basis.T @ block) for other, block in blocks.items()}
        freedom -= basis.shape[1]
    return drivers[:proven]


def _values(raw: list[Any]) -> list[float] | list[str]:
    if all(type(value) in (int, float) and math.isfinite(value) for value in raw):
        return [float(value) for value in raw]
    labels = [describe_value(value) for value in raw]
    common = dict(Counter(labels).most_common(_MOST_LEVELS))
    return [label if label in common else "(other)" for label in labels]


def _columns(values: list[float] | list[str]) -> NDArray[np.float64]:
    """Centred: one column for a number, or one for each category."""
    array = np.array(values)[:, None]
    if isinstance(values[0], str):
        columns = (array == np.unique(array)).astype(float)
    else:
        columns = np.log(array) if array.min() > 0 else array / np.abs(array).max()
    return np.asarray(columns - columns.mean(axis=0), dtype=np.float64)
