"""Decide which runs a cell of the matrix needs, and make those that the file lacks."""

import math
from collections.abc import Callable
from dataclasses import replace

from benchmarks.cap_search import find_best_cap, seconds
from benchmarks.runs import CAP_SEARCH, Result, ResultsFile, Run
from benchmarks.workloads import START_SECONDS, WORKLOADS


class Matrix:
    def __init__(
        self, file: ResultsFile, measure: Callable[[Run, float], Result], caps: list[int]
    ) -> None:
        """With `caps`, the best cap is the best of those on each seed."""
        self._caps = caps
        self._file = file
        self._measure = measure

    def fill(self, run: Run) -> None:
        """`run` comes without a cap, since a policy's cap is worked out here."""
        if run.policy == "safe-cap":
            run = replace(run, cap=WORKLOADS[run.workload].safe_cap)
        elif run.policy == "best-cap":
            known = None if self._caps else self._known_best_cap(run)
            run = replace(run, cap=known or self._search_best_cap(run))
        self._result(run)

    def _result(self, run: Run, give_up_after: float = math.inf) -> Result:
        if run not in self._file.results:
            twin = self._completed_twin(run)
            limit = min(give_up_after, _time_limit(run))
            self._file.add(replace(twin, run=run) if twin else self._measure(run, limit))
        return self._file.results[run]

    def _completed_twin(self, run: Run) -> Result | None:
        """The same cap on the same configs is the same run, whichever policy asked for it."""
        for other, result in self._file.results.items():
            same = run.cap is not None and replace(other, policy=run.policy) == run
            if same and result.ending == "completed":
                return result
        return None

    def _known_best_cap(self, run: Run) -> int | None:
        for other in self._file.results:
            if replace(other, seed=run.seed, cap=None) == run:
                return other.cap
        return None

    def _search_best_cap(self, run: Run) -> int:
        def result_at(cap: int, give_up_after: float = math.inf) -> Result:
            return self._result(replace(run, policy=CAP_SEARCH, cap=cap), give_up_after)

        if not self._caps:
            return find_best_cap(run, result_at)
        times: dict[int, float] = {}
        for cap in self._caps:
            times[cap] = seconds(result_at(cap, min(times.values(), default=math.inf)))
        return min(times, key=times.__getitem__)


def _time_limit(run: Run) -> float:
    """Well over what the safe cap needs: a policy that is slower still has lost already."""
    workload = WORKLOADS[run.workload]
    start = 0.5 if workload.reuse_actors else 2 * START_SECONDS
    start *= 4 if workload.texts else 1  # PyTorch's imports.
    serial = sum(
        start + sum(step.seconds for step in workload.steps(config))
        for config in workload.configs(run.seed, run.trials)
    )
    return 90 + 1.25 * serial / min(workload.safe_cap, 4)
