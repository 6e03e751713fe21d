"""Find the fastest fixed cap in few runs."""

import math
from collections.abc import Callable

from benchmarks.runs import Result, Run
from benchmarks.scenarios import replay
from benchmarks.workloads import WORKLOADS
from tune_headroom.sim import FixedCap


def seconds(result: Result) -> float:
    return result.seconds if result.ending == "completed" and not result.lost else math.inf


def find_best_cap(run: Run, result_at: Callable[[int, float], Result]) -> int:
    """Walks up while that is faster, or else down, from the highest cap that is simulated safe.

    `result_at(cap, give_up_after)` times a sweep.
    """
    workload = WORKLOADS[run.workload]
    scenario = replay(workload, run.seed, run.trials)
    start = workload.safe_cap
    while start < workload.cpus and not FixedCap(scenario, start + 1).run().kills:
        start += 1
    results = {start: result_at(start, math.inf)}
    best = start
    for step in (1, -1):
        # Below a cap that suffered no kill there is nothing to gain.
        while 0 < (cap := best + step) <= workload.cpus and (step > 0 or results[best].kills):
            results[cap] = results.get(cap) or result_at(cap, seconds(results[best]))
            if seconds(results[cap]) >= seconds(results[best]) and results[best].lost == 0:
                break
            if results[cap].lost and step > 0:
                break
            best = cap
    return best
