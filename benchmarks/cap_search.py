"""Find the fastest fixed cap in few runs."""

import math
from collections.abc import Callable
from dataclasses import replace

from benchmarks.runs import Result, Run
from benchmarks.scenarios import replay
from benchmarks.workloads import WORKLOADS
from simulator import FixedCap


def seconds(result: Result) -> float:
    return result.seconds if result.ending == "completed" and not result.lost else math.inf


def find_best_cap(run: Run, result_at: Callable[[int, float], Result]) -> int:
    """Walks down to a cap that suffers no kill, and up for as long as that is faster.

    `result_at(cap, give_up_after)` times a sweep.
    """
    workload = WORKLOADS[run.workload]
    # Real Ray kills a little earlier than the simulated one, and far more dearly.
    scenario = replay(
        replace(workload, room_mib=int(0.9 * workload.room_mib)), run.seed, run.trials
    )
    start = workload.safe_cap
    while start < workload.cpus and not FixedCap(scenario, start + 1).run().kills:
        start += 1
    results = {start: result_at(start, math.inf)}

    def best() -> int:
        return min(results, key=lambda cap: seconds(results[cap]))

    while (lowest := min(results)) > 1 and results[lowest].kills:
        results[lowest - 1] = result_at(lowest - 1, seconds(results[best()]))
    while (highest := max(results)) < workload.cpus and highest == best():
        results[highest + 1] = result_at(highest + 1, seconds(results[highest]))
    return best()
