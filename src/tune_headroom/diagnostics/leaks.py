"""Spots a trial whose memory rises with every report."""

import itertools

from tune_headroom.core.state import Attempt
from tune_headroom.estimate.growth import Trace
from tune_headroom.units import GiB, MiB, format_bytes

_ENOUGH_REPORTS = 20


def on_leak(attempt: Attempt, name: str) -> str | None:
    for pool in attempt.pools if attempt.course.reports >= _ENOUGH_REPORTS else ():
        trace = attempt.course.traces.get(pool.kind)
        worth_saying = max(128 * MiB, min(GiB, pool.capacity // 10))
        if trace is not None and (rate := _steady_rise(trace, worth_saying)):
            left = max(pool.capacity - trace.peak, 0) // rate
            return (
                f"{name} seems to leak {pool.reading.label}: it has grown by {format_bytes(rate)} "
                f"a report to {format_bytes(trace.peak)}, and would fill all "
                f"{format_bytes(pool.capacity)} in {left:,} more reports. Look for something "
                "kept from every step, such as a list of losses without .item()."
            )
    return None


def _steady_rise(trace: Trace, least: int) -> int:
    """Bytes a report. Warming up does not count, nor a rise that comes in jumps or tails off."""
    last = trace.by_report[-1][0] if trace.by_report else 0
    points = [point for point in trace.by_report if point[0] >= last / 4]
    if len(points) < 5 or points[-1][1] - points[0][1] < least:
        return 0
    rate = (points[-1][1] - points[0][1]) / (last - points[0][0])
    # Over two intervals, since one can fall between two of the node's looks.
    spans = zip(points, itertools.islice(points, 2, None), strict=False)
    steady = all((b[1] - a[1]) / (b[0] - a[0]) >= 0.5 * rate for a, b in spans)
    return int(rate) if steady else 0


def on_kept(*, is_class: bool) -> str:
    if is_class:
        return (
            "Nothing needs doing if reset_config frees what the last trial held. Otherwise free it "
            "there, or drop reuse_actors."
        )
    return (
        "Something in the trainable outlives its trial, such as a global model, a cache or a child "
        "process. Free it as the trial ends, or drop reuse_actors."
    )
