"""A sweep as one HTML page that needs no network. assets/report.js draws what is prepared here."""

import math
import posixpath
import time
from importlib.resources import files
from os import fspath
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from tune_headroom.journal import files as journal_files
from tune_headroom.journal.history import History, Location, PoolHistory, Sample, TrialHistory
from tune_headroom.report import expected_end, next_time, table
from tune_headroom.report.drivers import find_drivers
from tune_headroom.report.summary import summarise
from tune_headroom.terminal import plain
from tune_headroom.units import format_seconds

FILE_NAME = "headroom-report.html"
_MOST_SAMPLES = 1000
_MOST_POINTS = 2000
_UNFIT = ("too large", "crowded out", "not run")
_KINDS = {"host": "host memory", "gpu": "GPU memory"}


def write_report(location: Location, output: Path | None = None) -> str:
    """Writes the page to `output`, or else beside the journal. Gives where it is."""
    location = fspath(location)
    history = History.read(location)
    filesystem, journals = journal_files.find(location)
    folder = posixpath.dirname(journals[0])
    page = render(history, posixpath.basename(folder), time.time()).encode()
    if output is not None:
        output.write_bytes(page)
        return str(output.absolute())
    path = posixpath.join(folder, FILE_NAME)
    with filesystem.open_output_stream(path) as stream:
        stream.write(page)
    if "://" not in location:
        return path
    # A filesystem's own paths have no scheme.
    return f"{location.partition('://')[0]}://{path}"


def render(history: History, title: str, now: float) -> str:
    assets = files(__package__) / "assets"
    places = {trial: place for place, trial in enumerate(history.trials)}
    # A card that no trial touched has nothing to show.
    pools = [pool for pool in history.pools if pool.kind == "host" or pool.fullest().peak]
    pools.sort(key=lambda pool: (pool.kind != "host", -pool.fullest().peak))
    kinds = [_kind(history, kind, places) for kind in _KINDS if any(p.kind == kind for p in pools)]
    several_nodes = len({pool.node for pool in pools}) > 1
    data = {
        "seconds": history.last - history.began,
        "restores": [start - history.began for start in history.starts[1:]],
        "trials": [_trial(trial, history) for trial in history.trials.values()],
        "pools": [_pool(pool, history, places, with_node=several_nodes) for pool in pools],
        "kinds": kinds,
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"plain": plain, "seconds": format_seconds}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((assets / "report.html").read_text("utf-8")).render(
        title=title,
        condition=expected_end.describe(history, now),
        summary=summarise(history),
        unfit=[(t.name, t.state, t.reason) for t in history.trials.values() if t.state in _UNFIT],
        notes=[(note.time - history.began, note.text) for note in history.notes],
        data=data,
        plotly=get_plotlyjs(),
        script=(assets / "report.js").read_text("utf-8"),
        style=(assets / "report.css").read_text("utf-8"),
    )


def _trial(trial: TrialHistory, history: History) -> dict[str, Any]:
    def since(moment: float) -> float:
        return round(moment - history.began, 2)

    return {
        **table.row(trial, history.last),
        "name": plain(trial.name),
        "config": plain(table.describe_settings(trial)),
        "spans": [
            (span.state, since(span.start), since(span.end))
            for span in trial.timeline(history.last)
            if span.end > span.start
        ],
        "events": [(since(event.time), event.action, plain(event.text)) for event in trial.events],
    }


def _pool(
    pool: PoolHistory, history: History, places: dict[str, int], *, with_node: bool
) -> dict[str, Any]:
    return {
        "title": pool.label + (f" on {pool.node}" if with_node else ""),
        "source": pool.source_of(pool.fullest()),
        "samples": [
            {
                "time": round(sample.time - history.began, 2),
                "room": sample.room,
                "reserve": sample.reserve,
                "ours": sample.ours,
                "trials": [(places[t], n) for t, n in sample.trials.items() if t in places],
                "outsiders": [(plain(name), used) for name, _, used in sample.outsiders],
            }
            for sample in _thinned(pool.samples)
        ],
    }


def _thinned(samples: list[Sample]) -> list[Sample]:
    """The fullest sample of each stretch stands for it, so that no peak is lost."""
    size = math.ceil(len(samples) / _MOST_SAMPLES)
    *body, last = samples
    stretches = (body[start : start + size] for start in range(0, len(body), size))
    return [*(max(stretch, key=lambda sample: sample.ours) for stretch in stretches), last]


def _kind(history: History, kind: str, places: dict[str, int]) -> dict[str, Any]:
    measured = next_time.measured(history, kind)
    shown = measured[:: math.ceil(len(measured) / _MOST_POINTS) or 1]
    drivers = find_drivers([t.settings for t in shown], [t.peaks[kind] for t in shown])
    errors = sorted(
        abs(t.expected[kind] / t.peaks[kind] - 1) for t in measured if kind in t.expected
    )
    return {
        "kind": kind,
        "label": _KINDS[kind],
        "measured": len(measured),
        "shown": [places[trial.id] for trial in shown],
        "predicted": len(errors),
        "median_error": errors[len(errors) // 2] if errors else None,
        "drivers": [vars(driver) for driver in drivers],
        "advice": list(next_time.advise(history, kind)),
    }
