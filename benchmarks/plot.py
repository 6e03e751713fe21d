"""Draw each workload's times as a panel of bars."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.runs import OURS
from benchmarks.summary import Cell, Summary

_OURS, _RIVAL, _UNFINISHED = "#1f77b4", "#a9b0b8", "#f0d5d5"
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def draw(summary: Summary, path: Path) -> None:
    columns = min(len(summary), 2)
    rows = math.ceil(len(summary) / columns)
    figure = Figure(figsize=(6 * columns, 0.5 + 2.1 * rows), layout="constrained")
    for index, (name, cells) in enumerate(summary.items(), start=1):
        _draw_panel(figure.add_subplot(rows, columns, index), name, cells)
    figure.supxlabel(
        "Seconds for the sweep. Bar: median. Dots: seeds. Dashes: memory x time / room.",
        fontsize=9,
    )
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, name: str, cells: dict[str, Cell]) -> None:
    longest = max(cell.worst("seconds") for cell in cells.values())
    for row, (policy, cell) in enumerate(cells.items()):
        seconds = cell.median("seconds")
        color, text = (_OURS if policy in OURS else _RIVAL), f"{seconds:.0f}"
        if cell.worst("lost"):
            color, text = _UNFINISHED, f"{text}, lost up to {cell.worst('lost'):.0f}"
        axes.barh(row, seconds, color=color)
        times = [result.seconds for result in cell.results]
        axes.plot(times, [row] * len(times), "k.", markersize=4)
        axes.text(max(times) + longest / 50, row, text, va="center", fontsize=9, bbox=_BACKING)
    bounds = [cell.median("bound_seconds") for cell in cells.values() if not cell.worst("lost")]
    if bounds:
        axes.axvline(min(bounds), color="black", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(cells)), [cell.label for cell in cells.values()])
    axes.set_xlim(0, longest * 1.35)
    axes.invert_yaxis()
    axes.set_title(name, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
