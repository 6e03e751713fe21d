"""Estimates how a sweep's recorded trials would have fared in stock Tune, under a fixed cap."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from tune_headroom.journal.history import History, PoolHistory, TrialHistory

_LAUNCH_S = 0.3
"""Ray and Tune take this long to pass a slot from one actor to the next, apart from its imports."""
_RESET_S = 0.1
"""The same for an actor that is reused."""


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


def work_of(trial: TrialHistory) -> Work:
    """Without what it repeated, and what it waited for a core."""
    threads = max(1.0, *((a.cpu + a.cpu_wait) / a.worked for a in trial.attempts))
    waiting = computing = 0.0
    for attempt in trial.attempts:
        kept = 1 - attempt.lost / attempt.worked
        waiting += kept * max(attempt.worked - (attempt.cpu + attempt.cpu_wait) / threads, 0)
        computing += kept * attempt.cpu / threads
    return Work(waiting, computing, threads)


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
        if not trials[0].resources.get("GPU"):
            # Its workers' own requests, which are not recorded, may allow no more than there were.
            on_cards += [sum(card.most_at_once for card in cards)] if cards else []
        cap += min(fitting(host), slots(host, trials[0].resources), *on_cards)
    return max(min(cap, len(trials)), 1)


def seconds_under(history: History, cap: int) -> float:
    trials, cores = that_ran(history), history.cores
    recorded = [a.cpu_start for trial in trials for a in trial.attempts if a.cpu_start]
    imports = float(np.median(recorded or [0.0]))
    works, least = list(map(work_of, trials)), 0.0
    reset, launch = Work(_RESET_S, 0.0, 1.0), Work(_LAUNCH_S, imports, 1.0)
    cards = [pool for pool in history.latest_pools if pool.kind == "gpu"]
    if any(card.useful for card in cards):
        # Any more only take turns, and the recorded ones did so. Start-ups still overlap.
        useful = sum(card.useful or cap for card in cards)
        share = _share_of_own_turns(history, useful)
        works = [Work(w.waiting * share, w.computing * share, w.threads) for w in works]
        least = _LAUNCH_S + imports + sum(w.waiting + w.computing for w in works) / useful
    starts = (reset if history.reuse and place >= cap else launch for place in itertools.count())
    return max(_seconds_on(cores, cap, zip(starts, works, strict=False)), least)


def _seconds_on(cores: int, cap: int, jobs: Iterator[tuple[Work, Work]]) -> float:
    """Each starts up and then runs. Trials that begin together end together, so start-ups bunch."""
    present = [list(job) for job in itertools.islice(jobs, cap)]
    parts = np.array([job[0] for job in present])
    left, slowdown, now = np.ones(len(parts)), np.ones(len(parts)), 0.0
    while present:
        waiting, computing, threads = parts.T
        for _ in range(3):  # The longer each computes, the more of the others do so beside it.
            lengths = np.maximum(waiting + computing * slowdown, 1e-9)
            wanted = threads * computing * slowdown / lengths
            slowdown = np.maximum((wanted.sum() - wanted + threads) / cores, 1)
        first = int((left * lengths).argmin())
        step = left[first] * lengths[first]
        now, left = now + step, left - step / lengths
        present[first] = present[first][1:] or list(next(jobs, ()))
        if present[first]:
            parts[first], left[first] = present[first][0], 1
        else:
            del present[first]
            parts, left, slowdown = (np.delete(each, first, 0) for each in (parts, left, slowdown))
    return float(now)


def at_work(history: History) -> list[tuple[float, int]]:
    """For how many seconds so many trials ran, period by period."""
    spans = (span for trial in history.trials.values() for span in trial.timeline(history.last))
    running = (span for span in spans if span.state == "running")
    changes = sorted(change for span in running for change in ((span.start, 1), (span.end, -1)))
    counts = itertools.accumulate(step for _, step in changes)
    lengths = (end - start for (start, _), (end, _) in itertools.pairwise(changes))
    return list(zip(lengths, counts, strict=False))


def _share_of_own_turns(history: History, useful: int) -> float:
    periods = at_work(history)
    own = sum(seconds * min(count, useful) for seconds, count in periods)
    return own / max(sum(seconds * count for seconds, count in periods), 1e-9)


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
