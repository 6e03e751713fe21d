"""Sum up each policy's runs on each workload."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from benchmarks.cap_search import seconds
from benchmarks.runs import POLICIES, Result
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Cell:
    """One policy on one workload, over its seeds."""

    results: list[Result]

    def median(self, figure: str) -> float:
        return float(median(getattr(result, figure) for result in self.results))

    def worst(self, figure: str) -> float:
        return float(max(getattr(result, figure) for result in self.results))

    def count(self, ending: str) -> int:
        return sum(result.ending == ending for result in self.results)

    @property
    def label(self) -> str:
        caps = sorted({result.run.cap for result in self.results if result.run.cap})
        policy = self.results[0].run.policy
        return f"{policy} ({', '.join(map(str, caps))})" if caps else policy


Summary = dict[str, dict[str, Cell]]


def summarise(results: Iterable[Result]) -> Summary:
    """Where a seed's best cap was sought more than once, the fastest counts."""
    by_seed: dict[tuple[str, str], dict[int, Result]] = {}
    for result in sorted(results, key=seconds):
        run = result.run
        by_seed.setdefault((run.workload, run.policy), {}).setdefault(run.seed, result)
    grouped = {key: list(seeds.values()) for key, seeds in by_seed.items()}
    rows = {
        name: {each: Cell(grouped[name, each]) for each in POLICIES if (name, each) in grouped}
        for name in WORKLOADS
    }
    return {name: cells for name, cells in rows.items() if cells}


def speedup(cells: dict[str, Cell], rival: str, policy: str = "headroom") -> float | None:
    """The rival's median time over ours, on the seeds that both ran.

    None where the times do not compare: a sweep that aborts or loses trials ends early.
    """
    if rival not in cells or policy not in cells:
        return None
    pair = cells[rival], cells[policy]
    seeds = set.intersection(*({result.run.seed for result in cell.results} for cell in pair))
    theirs, ours = (Cell([r for r in cell.results if r.run.seed in seeds]) for cell in pair)
    if not seeds or theirs.count("aborted") or ours.worst("lost"):
        return None
    return theirs.median("seconds") / ours.median("seconds")
