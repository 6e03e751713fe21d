"""When a running sweep is likely to end, at the pace that it has kept so far."""

import statistics
import time

from tune_headroom.journal.history import FINISHED, History
from tune_headroom.units import format_seconds


def expected_end(history: History, now: float) -> float | None:
    """None unless it runs, and has a time budget or a number of trials of which one has ended."""
    if history.condition(now) != "running":
        return None
    ends = [history.deadline, _by_pace(history, now)]
    return min((max(end, now) for end in ends if end is not None), default=None)


def _by_pace(history: History, now: float) -> float | None:
    ran = [(trial, trial.seconds(("running",), now)) for trial in history.trials.values()]
    lengths = [seconds for trial, seconds in ran if trial.state in FINISHED]
    if history.planned is None or not any(lengths):
        return None
    # Short trials end first, so those that have already run for longer count too.
    so_far, shortest = (
        [seconds for trial, seconds in ran if trial.is_live],
        statistics.fmean(lengths),
    )
    usual = statistics.fmean(lengths + [seconds for seconds in so_far if seconds > shortest])
    left = [max(usual - seconds, usual / 10) for seconds in so_far] + [usual] * history.undrawn
    at_once = sum(seconds for _, seconds in ran) / (history.seconds + now - history.last)
    return now + max(sum(left) / at_once, *left, 0.0)


def describe(history: History, now: float) -> str:
    """The sweep's condition, with its end if that can be told."""
    if (end := expected_end(history, now)) is None:
        return history.describe(now)
    clock = time.strftime("%a %H:%M %Z", time.localtime(end))
    return f"{history.describe(now)}; expected to end in about {format_seconds(end - now)}, {clock}"
