"""What one run is, what came of it, and the file that keeps both."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from benchmarks.workloads import Workload

OURS = ("headroom", "unforked")
"""With default settings, and with `fork: false`."""
POLICIES = ("stock", "safe-cap", "best-cap", "retries", "oracle", *OURS)
CAP_SEARCH = "cap-search"
"""The policy of runs that only look for the best cap."""

Ending = Literal["completed", "aborted", "timed out"]


def policies_for(workload: Workload) -> tuple[str, ...]:
    if not workload.scarce:
        return ("stock", *OURS)
    if workload.pool == "gpu":
        return ("safe-cap", "best-cap", *OURS)
    return POLICIES


@dataclass(frozen=True)
class Run:
    workload: str
    policy: str
    seed: int
    trials: int
    cap: int | None = None

    def __str__(self) -> str:
        policy = self.policy if self.cap is None else f"{self.policy}-{self.cap}"
        return f"{self.workload}_{policy}_seed-{self.seed}"


@dataclass(frozen=True, kw_only=True)
class Result:
    run: Run
    ending: Ending
    error: str | None
    seconds: float
    finished: int
    kills: int
    restarts: int
    repeated: float
    """Work done more than once, as a share of the work that counted."""
    bound_seconds: float
    room_mib: float
    """As measured just before the sweep. Far from the workload's, it means a busy machine."""
    provenance: dict[str, str]
    failed_allocations: int | None = None
    """That a card refused, also those that the trial survived."""
    mean_result_seconds: float | None = None
    """From the sweep's start to a finished trial's last report."""

    @property
    def lost(self) -> int:
        return self.run.trials - self.finished


class ResultsFile:
    """JSON Lines, appended as results come, so that an interrupted matrix can go on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[Run, Result] = {}
        lines = path.read_text().splitlines() if path.exists() else []
        for number, line in enumerate(lines, start=1):
            try:
                fields = json.loads(line)
                result = Result(**{**fields, "run": Run(**fields["run"])})
            except (ValueError, TypeError, KeyError) as error:
                raise ValueError(f"{path}, line {number}, is not a result: {error}") from error
            self.results[result.run] = result

    def add(self, result: Result) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")
        self.results[result.run] = result
