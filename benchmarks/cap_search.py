"""Find the fastest fixed cap in few runs."""

import math
from collections.abc import Callable

_CLEARLY_SLOWER = 1.05


def find_best_cap(
    seconds_at: Callable[[int, float], float], *, start: int, lowest: int, highest: int
) -> int:
    """Walk from `start` to the better neighbour, in strides that shrink to one.

    `seconds_at(cap, give_up_after)` times a sweep, and returns infinity for one that was given
    up or lost a trial.
    """
    best = min(max(start, lowest), highest)
    seconds = {best: seconds_at(best, math.inf)}
    stride = max(1, best // 4)
    while stride:
        # Downwards first: a cap that overflows can take long to give up.
        untried = [
            cap
            for cap in (best - stride, best + stride)
            if lowest <= cap <= highest and cap not in seconds
        ]
        if not untried:
            stride //= 2
            continue
        cap = untried[0]
        seconds[cap] = seconds_at(cap, seconds[best] * _CLEARLY_SLOWER)
        # While no cap has worked at all, lower is the way to one that does.
        if seconds[cap] < seconds[best] or (math.isinf(seconds[best]) and cap < best):
            best = cap
    return best
