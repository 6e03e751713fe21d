"""A sweep's trials as a table, and one trial's story."""

import json
from os import fspath
from typing import TYPE_CHECKING, Any

from tune_headroom.journal.history import PENDING, History, Location, TrialHistory
from tune_headroom.terminal import plain

if TYPE_CHECKING:
    import pandas

_SIZES = [f"{kind}_{name}" for kind in ("host", "gpu") for name in ("peak", "expected", "reserved")]
_FIGURES = ["waited_s", "memory_wait_s", "ran_s", "held_s", "holds", "pauses", "requeues"]
_FIGURES += ["repeated_s"]


def row(trial: TrialHistory, now: float) -> dict[str, Any]:
    sizes = {"peak": trial.peaks, "expected": trial.expected, "reserved": trial.reserved}
    return {
        "trial_id": trial.id,
        "name": trial.name,
        "state": trial.state,
        "reason": trial.reason,
        **{f"{kind}_{name}": size for name in sizes for kind, size in sizes[name].items()},
        "waited_s": round(trial.seconds(PENDING, now), 3),
        "memory_wait_s": round(trial.seconds(("waiting", "paused"), now), 3),
        "ran_s": round(trial.seconds(("running",), now), 3),
        "held_s": round(trial.held(now), 3),
        "holds": trial.count("hold"),
        "pauses": trial.count("pause"),
        "requeues": trial.reruns,
        "repeated_s": round(trial.repeated, 3),
    }


def trial_table(path: Location) -> "pandas.DataFrame":
    """One row for each trial of the experiment at `path`, a local folder or a URI.

    The index is the trial id. Sizes are in bytes, and missing where there is no such figure.
    """
    import pandas

    history = History.read(path)
    trials = history.trials.values()
    figures = pandas.DataFrame(
        [row(trial, history.last) for trial in trials],
        columns=["trial_id", "name", "state", "reason", *_SIZES, *_FIGURES],
    ).astype(dict.fromkeys(_SIZES, "Int64"))
    settings = pandas.DataFrame([trial.settings for trial in trials]).add_prefix("config/")
    return figures.join(settings).set_index("trial_id")


def trial_story(path: Location, trial: str) -> str:
    """All that happened to one trial, a line for each event. `trial` is its id or its name."""
    history = History.read(path)
    named = (other for other in history.trials.values() if other.name == trial)
    matches = [history.trials[trial]] if trial in history.trials else list(named)
    if len(matches) != 1:
        ids = ", ".join([other.id for other in matches] or list(history.trials)[:3])
        problem = "several trials" if matches else "no trial"
        raise ValueError(plain(f"{fspath(path)} has {problem} called {trial!r}. Give an id: {ids}"))
    found = matches[0]
    lines = [f"{found.name}: {found.state}", f"config: {describe_settings(found)}"]
    lines += [f"{event.time - history.began:8.1f} s  {event.text}" for event in found.events]
    return "\n".join(map(one_line, lines))


def describe_settings(trial: TrialHistory) -> str:
    return ", ".join(f"{name}={describe_value(value)}" for name, value in trial.settings.items())


def describe_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)


def one_line(text: str) -> str:
    """A line break in a name must not pass for a further line of ours."""
    return plain(text).replace("\n", "\\n")
