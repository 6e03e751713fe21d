"""Count what happened in a run from the logs of the trials and of the raylet."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from benchmarks.workloads import Step, Workload

_RAY_KILL = re.compile(r"^\[.*?\] \(raylet\) \S+ Killing (\d+) worker\(s\)", re.MULTILINE)


def tally(
    workload: Workload, trial_log: Iterable[str], raylet_log: str, *, began: float, clean_end: bool
) -> dict[str, Any]:
    """A trial that ends at a rung was pruned if the sweep ended cleanly, and is lost if not."""
    plans: dict[str, list[Step]] = {}
    progress: dict[str, int] = {}
    times_done: Counter[tuple[str, int]] = Counter()
    into_step: dict[str, float] = {}
    reported_at: dict[str, float] = {}
    starts = card_overflows = 0
    cut_short = 0.0
    for entry in map(json.loads, trial_log):
        trial = entry["trial"]
        if entry["event"] == "start":
            starts += 1
            if trial in plans and workload.texts:
                cut_short += into_step.pop(trial, 0.0)
            elif trial in plans:
                # A killed trial cannot say how far into its step it was: count half.
                cut_short += sum(step.seconds for step in plans[trial][progress[trial] :][:1]) / 2
            plans[trial] = workload.steps(entry["config"])
            progress[trial] = 0
        elif entry["event"] == "work":
            into_step[trial] = into_step.get(trial, 0.0) + entry["seconds"]
        elif entry["event"] == "step":
            into_step[trial], reported_at[trial] = 0.0, entry["time"]
            progress[trial] = entry["step"] + 1
            times_done[trial, entry["step"]] += 1
        else:
            card_overflows += "out of memory" in entry["message"]

    done = [(plans[trial][index], times) for (trial, index), times in times_done.items()]
    useful = sum(step.seconds for step, _ in done)
    repeated = cut_short + sum(step.seconds * (times - 1) for step, times in done)
    mib_seconds = sum(step.seconds * (workload.process_mib + step.mib) for step, _ in done)
    rungs = workload.rungs if clean_end else ()
    finished = [trial for trial, steps in progress.items() if steps in (*rungs, len(plans[trial]))]
    waits = [reported_at[trial] - began for trial in finished]
    return {
        "finished": len(finished),
        "mean_result_seconds": fmean(waits) if waits else None,
        "kills": card_overflows + sum(map(int, _RAY_KILL.findall(raylet_log))),
        "restarts": starts - len(plans),
        "repeated": repeated / useful if useful else 0.0,
        "bound_seconds": mib_seconds / workload.room_mib,
    }
