"""Estimates how a sweep's recorded trials would have fared in stock Tune, under a fixed cap."""

import heapq
import itertools
import statistics
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from tune_headroom.journal.history import History, PoolHistory, TrialHistory

_FULL_LOAD = 0.85
"""Of the cores. Ray, the driver and actors that start take the rest."""


class Work(NamedTuple):
    """A trial as it would run with the machine to itself."""

    waiting: float
    """Seconds in which it needs no core, as while a card works."""
    computing: float
    threads: float

    @property
    def cores(self) -> float:
        return self.threads * self.computing / max(self.waiting + self.computing, 1e-9)


def that_ran(history: History) -> list[TrialHistory]:
    """No cap would have helped a trial that does not fit alone."""
    return [t for t in history.trials.values() if t.attempts and not t.refused_at]


def works(history: History) -> list[Work]:
    """Takes out of each trial's time what it repeated, and what it waited for a shared core."""
    attempts = [attempt for trial in history.trials.values() for attempt in trial.attempts]
    edges = np.array([(a.ended - a.worked - a.held, a.ended) for a in attempts]).reshape(-1, 2)
    times, places = np.unique(edges, return_inverse=True)
    first, last = places.reshape(-1, 2).T
    lengths = np.maximum(edges[:, 1] - edges[:, 0], 1e-9)

    def mean_during_each(amounts: Sequence[float]) -> list[float]:
        steps = np.bincount(first, amounts, len(times)) - np.bincount(last, amounts, len(times))
        area = np.append(0, np.cumsum(np.cumsum(steps)[:-1] * np.diff(times)))
        return list((area[last] - area[first]) / lengths)

    cores = history.cores
    company = mean_during_each([a.worked / n for a, n in zip(attempts, lengths, strict=True)])
    busy = mean_during_each([a.cpu / n for a, n in zip(attempts, lengths, strict=True)])
    beside = dict(zip(attempts, zip(company, busy, strict=True), strict=True))

    def alone(trial: TrialHistory) -> Work:
        threads = max(1.0, *(attempt.cpu / attempt.worked for attempt in trial.attempts))
        waiting = computing = 0.0
        for attempt in trial.attempts:
            trials, used = beside[attempt]
            # The fuller the cores were, the more of the other trials wanted one at any moment.
            load = min(used / cores / _FULL_LOAD, 1)
            wanting = threads / (1 - load * (1 - 1 / max(trials, 1)))
            kept, own = 1 - attempt.lost / attempt.worked, attempt.cpu / threads
            waiting += kept * max(attempt.worked - own * max(wanting / cores, 1), 0)
            computing += kept * own
        return Work(waiting, computing, threads)

    return [alone(trial) for trial in that_ran(history)]


def slots(pool: PoolHistory, resources: Mapping[str, float]) -> int:
    """How many trials that ask for `resources` Ray's own bookkeeping lets onto the pool's node."""
    asked = {name: share for name, share in resources.items() if share}
    counts = (int(pool.resources.get(name, 0) / share + 1e-6) for name, share in asked.items())
    return min(counts, default=0)


def all_slots(history: History) -> int:
    asked = next(trial.resources for trial in history.trials.values() if trial.attempts)
    return sum(slots(pool, asked) for pool in history.latest_pools if pool.kind == "host")


def safe_cap(history: History) -> int:
    """The most trials at once that fit in whatever order they come."""
    trials, pools, cap = that_ran(history), history.latest_pools, 0

    def fitting(pool: PoolHistory) -> int:
        # A stock actor has its own copy of what forks share.
        peaks = sorted((t.peaks.get(pool.kind, 0) + pool.shared for t in trials), reverse=True)
        room = pool.usual_room
        return max(sum(total <= room for total in itertools.accumulate(peaks)), 1)

    cards_each = max(trials[0].resources.get("GPU", 0), 1)
    for host in (pool for pool in pools if pool.kind == "host"):
        cards = [p for p in pools if p.kind == "gpu" and p.node == host.node and p.fullest().peak]
        on_cards = [int(min(map(fitting, cards)) * len(cards) / cards_each)] if cards else []
        cap += min(fitting(host), slots(host, trials[0].resources), *on_cards)
    return max(min(cap, len(trials)), 1)


def _start_ups(history: History) -> tuple[float, float]:
    """The seconds that a new stock actor takes with a core to itself, and those of a reused one."""
    starts = [a.startup for t in history.trials.values() for a in t.attempts if a.startup]
    if not starts or not history.launches:
        return 0.0, 0.0
    began, trial = history.launches[0]
    first = next((a.startup for a in history.trials[trial].attempts if a.startup), starts[0])
    # The first forks all wait for the imports that each stock actor makes. The agent starts too.
    importing = 1 if history.forks else sum(at < began + first / 2 for at, _ in history.launches)
    new = first / max((importing + 1) / history.cores, 1)
    return (new if history.forks or history.reuse else min(new, *starts)), min(starts)


def seconds_under(history: History, cap: int) -> float:
    cores, (new, reused) = history.cores, _start_ups(history)
    if useful := [p.useful or cap for p in history.latest_pools if p.kind == "gpu"]:
        cap = min(cap, sum(useful))  # Any more only take turns.
    jobs = [
        job._replace(computing=job.computing + (reused if history.reuse and n >= cap else new))
        for n, job in enumerate(works(history))
    ]
    waiting, computing = sum(job.waiting for job in jobs), sum(job.computing for job in jobs)
    threads, slowdown = statistics.fmean(job.threads for job in jobs), 1.0
    for _ in range(20):
        wanting = computing * slowdown / max(computing * slowdown + waiting, 1e-9)
        slowdown = max(threads * (1 + (cap - 1) * wanting) / cores, 1)
    return max(ends_in_order([(job.waiting + job.computing * slowdown, 0) for job in jobs], cap))


def ends_in_order(jobs: Sequence[tuple[float, int]], cap: int, room: float = inf) -> list[float]:
    """When each job of so many seconds and bytes would end."""
    running: list[tuple[float, int]] = []
    now, used, ends = 0.0, 0, []
    for seconds, size in jobs:
        while running and (len(running) >= cap or used + size > room):
            now, freed = heapq.heappop(running)
            used -= freed
        heapq.heappush(running, (now + seconds, size))
        used += size
        ends.append(now + seconds)
    return ends
