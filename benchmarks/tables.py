"""The results, and the targets that they meet or miss, as Markdown."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.runs import OURS
from benchmarks.summary import Cell, Summary, speedup
from benchmarks.workloads import WORKLOADS, Workload

_MOST_REPEATED = 0.03
_MOST_REPEATED_WITH_PYTORCH = 0.01


class SpeedTarget(NamedTuple):
    rival: str
    must: float
    aim: float | None = None


def speed_targets(workload: Workload, policy: str) -> list[SpeedTarget]:
    forked = policy == "headroom"
    if workload.name == "rapid":
        return [SpeedTarget("stock", 1 / 1.1)]
    if not workload.scarce:
        return [SpeedTarget("stock", 1 / 1.05, aim=1 / 1.02)]
    if workload.name == "saturating":
        return [SpeedTarget("safe-cap", 0.95, aim=1)]
    if workload.texts:
        return [SpeedTarget("best-cap", 1.3 if workload.texts.evaluated else 1.25, aim=2)]
    if workload.pool == "gpu":
        return [SpeedTarget("safe-cap", 2.5), SpeedTarget("best-cap", 1)]
    if workload.name == "mixed":
        return [SpeedTarget("best-cap", 1.8 if forked else 1.4, aim=2)]
    return [SpeedTarget("best-cap", 1.4 if forked else 1.15, aim=2)]


def results_table(summary: Summary) -> str:
    header = ("Workload", "Policy", "Seeds", "Seconds", "Range", "Headroom's speed-up")
    header += ("Mean result", "Finished", "Kills", "Failed allocations")
    header += ("Restarts", "Repeated", "Bound")
    rows = [
        (
            name,
            cell.label,
            str(len(cell.results)),
            _seconds(cell),
            f"{min(result.seconds for result in cell.results):.0f} to {cell.worst('seconds'):.0f}",
            "" if policy == "headroom" else _ratio(speedup(cells, policy)),
            _if_known(cell, "mean_result_seconds"),
            f"{cell.median('finished'):g} of {cell.results[0].run.trials}",
            f"{cell.median('kills'):g}",
            _if_known(cell, "failed_allocations"),
            f"{cell.median('restarts'):g}",
            f"{cell.median('repeated'):.1%}",
            "" if cell.worst("lost") else f"{cell.median('bound_seconds'):.0f}",
        )
        for name, cells in summary.items()
        for policy, cell in cells.items()
    ]
    return _markdown(header, rows)


def targets_table(summary: Summary) -> str:
    rows = [
        (name, policy, *row)
        for name, cells in summary.items()
        for policy in OURS
        if policy in cells
        for row in _target_rows(WORKLOADS[name], cells, policy)
    ]
    header = ("Workload", "Policy", "Target", "Measured", "Must reach", "Aim")
    return _markdown(header, rows) if rows else ""


def _target_rows(
    workload: Workload, cells: dict[str, Cell], policy: str
) -> Iterator[tuple[str, ...]]:
    for rival, must, aim in speed_targets(workload, policy):
        if rival in cells:
            ratio = speedup(cells, rival, policy)
            verdicts = [
                _verdict(_ratio(goal), ratio is not None and ratio >= goal) if goal else ""
                for goal in (must, aim)
            ]
            yield (f"speed-up over {rival}", _ratio(ratio) or "no comparison", *verdicts)
    lost, repeated, kills = map(cells[policy].worst, ("lost", "repeated", "kills"))
    most = _MOST_REPEATED_WITH_PYTORCH if workload.texts else _MOST_REPEATED
    yield "trials lost, worst seed", f"{lost:g}", _verdict("0", not lost), ""
    yield (
        "work repeated, worst seed",
        f"{repeated:.1%}",
        _verdict(f"under {most:.0%}", repeated < most),
        "",
    )
    yield "kills, worst seed", f"{kills:g}", "", _verdict("0", not kills)
    if workload.texts and _if_known(cells[policy], "failed_allocations"):
        failed = cells[policy].worst("failed_allocations")
        yield "failed allocations, worst seed", f"{failed:g}", "", _verdict("0", not failed)


def _if_known(cell: Cell, figure: str) -> str:
    known = all(getattr(result, figure) is not None for result in cell.results)
    return f"{cell.median(figure):.0f}" if known else ""


def _seconds(cell: Cell) -> str:
    endings = [f"{cell.count(end)} {end}" for end in ("aborted", "timed out") if cell.count(end)]
    return f"{cell.median('seconds'):.1f}" + (f" ({', '.join(endings)})" if endings else "")


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**missed**'}"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
