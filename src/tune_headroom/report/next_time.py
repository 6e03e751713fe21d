"""What to ask for the next time that a sweep runs."""

import math
import statistics
from collections.abc import Iterator, Sequence

from tune_headroom.journal.history import FINISHED, History, PoolHistory, TrialHistory
from tune_headroom.units import format_bytes

_MARGIN = 1.1


def measured(history: History, kind: str) -> list[TrialHistory]:
    """The trials that ran until they, or Tune, chose to stop."""
    return [
        trial
        for trial in history.trials.values()
        if trial.state in FINISHED and trial.peaks.get(kind)
    ]


def advise(history: History, kind: str) -> Iterator[str]:
    """Sizes are for the trials alone: Ray and the driver come on top."""
    pools = [pool for pool in history.pools if pool.kind == kind]
    trials = measured(history, kind)
    place = "node" if kind == "host" else "card"
    refused = [t.refused_at[kind] for t in history.trials.values() if kind in t.refused_at]
    if refused and pools:
        room = max(sample.room for pool in pools for sample in pool.samples)
        yield (
            f"Too large: {len(refused)}. To run them, ask for more than "
            f"{format_bytes(max(*refused, room))} on one {place}."
        )
    if not pools or not trials:
        return
    peaks = [trial.peaks[kind] for trial in trials]
    yield (
        f"{format_bytes(max(peaks) * _MARGIN)} per {place} runs every trial that was measured, the "
        f"largest alone. It peaked at {format_bytes(max(peaks))}, and the median trial at "
        f"{format_bytes(statistics.median(peaks))}."
    )
    pool = max(pools, key=lambda pool: pool.fullest().peak)
    fullest = pool.fullest()
    if not any(t.count("wait") or t.count("hold") for t in history.trials.values()):
        yield (
            f"No trial waited for memory. {format_bytes(max(fullest.peak, *peaks) * _MARGIN)} per "
            f"{place} would have held the same sweep, which had {format_bytes(fullest.room)}."
        )
    elif (slots := min(_slots(pool, trials[0]), len(history.trials))) > 1:
        yield (
            f"About {format_bytes(_together(peaks, slots) * _MARGIN)} per {place} runs {slots} at "
            f"once, the most that this sweep could use. It had {format_bytes(fullest.room)}."
        )
    if kind == "gpu" and (fitting := min(int(fullest.room / statistics.fmean(peaks)), 100)) > 1:
        share = math.floor(1000 / fitting) / 1000
        yield f'{fitting} average trials fit on a card: ask Ray for {{"gpu": {share:g}}} each.'


def _slots(pool: PoolHistory, trial: TrialHistory) -> int:
    """How many such trials Ray's own bookkeeping lets into the pool."""
    supply = pool.resources if pool.kind == "host" else {"GPU": 1.0}
    asked = {name: share for name, share in trial.resources.items() if share and name in supply}
    return min((int(supply[name] / share + 1e-6) for name, share in asked.items()), default=0)


def _together(peaks: Sequence[int], count: int) -> float:
    """What `count` trials drawn at random seldom exceed: two deviations above their mean."""
    likely = count * statistics.fmean(peaks) + 2 * math.sqrt(count) * statistics.pstdev(peaks)
    return min(max(likely, *peaks), count * max(peaks))
