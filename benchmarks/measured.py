"""Simulator families from others' measurements, which are not part of this repository.

`docs/simulator.md` says where to get the two files.
"""

import csv
import itertools
import json
import random
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.scenarios import drawn
from simulator import Scenario

_NOTICEABLE = 1.005
_LOADING = 0.01
"""The share of a run before its first logged step, which the logs leave out."""


@cache
def _curves(logs: Path) -> list[list[tuple[float, float, bool]]]:
    """For each run its steps: share of its time, share of its peak, and whether it reports."""
    runs = defaultdict(list)
    with logs.open(newline="") as file:
        for row in csv.DictReader(file):
            runs[row["run"]].append(row)
    curves = []
    for rows in runs.values():
        total, top = float(rows[-1]["train_seconds"]), float(rows[-1]["peak_allocated_mib"])
        steps, since, level = [(_LOADING, 0.15, False)], 0.0, 0.0
        for row, after in itertools.pairwise([*rows, None]):
            level = level or float(row["peak_allocated_mib"])
            reports = after is None or after["validated_before"] == "1"
            if reports or float(after["peak_allocated_mib"]) > level * _NOTICEABLE:
                at = float(row["train_seconds"]) / total
                steps.append(((at - since) * (1 - _LOADING), level / top, reports))
                since, level = at, 0.0
        curves.append(steps)
    return curves


def logged(logs: Path, seed: int, *, on_card: bool = False) -> tuple[Scenario, bool]:
    """Each trial follows the curve of a real run, drawn from those of one task."""
    rng = random.Random(seed)
    reports = sum(step[2] for step in rng.choice(_curves(logs)))
    alike = [curve for curve in _curves(logs) if sum(step[2] for step in curve) == reports]

    def shape(seconds: float, count: int) -> list[tuple[float, float, bool]]:
        return [(seconds * time, share, reports) for time, share, reports in rng.choice(alike)]

    return drawn("logged", seed, on_card=on_card, shape=shape)


@cache
def _slowdowns(pairs: Path) -> dict[tuple[str, str], float]:
    """Of the one-card jobs on a V100 that ran beside each other."""
    rates = {
        job: row
        for job, row in json.loads(pairs.read_text())["v100"].items()
        if job.endswith(", 1)")
    }
    models = [job for job, row in rates.items() if all(row.get(job, [0]))]
    while lame := [(a, b) for a in models for b in models if not all(rates[a].get(b, [0]))]:
        models.remove(max(models, key=lambda model: sum(model in pair for pair in lame)))
    return {(a, b): max(rates[a]["null"] / rates[a][b][0] - 1, 0) for a in models for b in models}


def paired(logs: Path, pairs: Path, seed: int, *, hooked: bool) -> tuple[Scenario, bool]:
    """The same on a card, where trials slow each other down as measured pairs of one model did."""
    (scenario, explained), rng, slowdowns = (
        logged(logs, seed, on_card=True),
        random.Random(seed),
        _slowdowns(pairs),
    )
    models = sorted({model for model, _ in slowdowns})
    network = rng.choice(models).partition(" (")[0]
    sizes = [model for model in models if model.partition(" (")[0] == network]
    jobs = [replace(job, model=rng.choice(sizes)) for job in scenario.jobs]
    return replace(scenario, jobs=jobs, slowdowns=slowdowns, hooked=hooked), explained
