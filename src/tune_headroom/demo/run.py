"""Runs the demo's sweep in a process of its own, and tells of it from its journal."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tune_headroom.demo import SETTINGS, SLOTS, TRIALS
from tune_headroom.journal.files import JournalError
from tune_headroom.journal.history import FINISHED, History
from tune_headroom.offline import quiet_environment
from tune_headroom.report.page import write_report
from tune_headroom.report.table import describe_value
from tune_headroom.units import format_bytes

_LOOK_EVERY_S = 0.5
_GRACE_S = 10.0
_TOLD = ("wait", "admit", "hold", "release", "pause", "evict", "end", "too_large")
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class DemoError(RuntimeError):
    pass


def run_demo(parent: Path | None, echo: Callable[[str], None]) -> None:
    """The experiment gets a new folder in `parent`, or among the temporary files."""
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="headroom-demo-", dir=parent)).absolute()
    echo(f"Tuning a scikit-learn classifier: {TRIALS} trials under ASHA and Optuna, {SLOTS} slots.")
    echo(f"Settings, from {SETTINGS}:\n\n{SETTINGS.read_text()}\nStarting Ray...")
    log, told = folder / "demo.log", dict[str, int]()
    with _sweep(folder, log) as process:
        status = None
        while status is None:
            time.sleep(_LOOK_EVERY_S)
            status = process.poll()
            with suppress(JournalError):  # There is none until the sweep begins.
                for line in _news(History.read(folder), told):
                    echo(line)
    if status:
        last_words = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise DemoError(f"the sweep failed. The end of {log}:\n{last_words}")
    for line in _outcome(folder):
        echo(line)


@contextmanager
def _sweep(folder: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with quiet_environment() as environment, log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "tune_headroom.demo.sweep", str(folder)],
            cwd=folder,
            env=environment | _VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ray ends its own processes when its driver is told to. Any that outstay that are killed."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
    finally:
        process.kill()
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.wait()


def _news(history: History, told: dict[str, int]) -> list[str]:
    """`told` has how many of each trial's events were seen before, and is brought up to date."""
    news = []
    for trial in history.trials.values():
        news += [(e, trial.id) for e in trial.events[told.get(trial.id, 0) :] if e.action in _TOLD]
        told[trial.id] = len(trial.events)
    news.sort(key=lambda item: item[0].time)
    return [f"{event.time - history.began:5.1f} s  {trial}  {event.text}" for event, trial in news]


def _outcome(folder: Path) -> Iterator[str]:
    history = History.read(folder)
    trials = history.trials.values()
    finished = sum(trial.state in FINISHED for trial in trials)
    waited = sum(trial.count("wait") > 0 for trial in trials)
    yield f"\n{finished} of {len(trials)} trials finished, and {waited} waited for memory."
    fullest = history.pools[0].fullest()
    largest = sum(sorted(trial.peaks.get("host", 0) for trial in trials)[-SLOTS:])
    yield (
        f"Peak memory: {format_bytes(fullest.peak)} of the {format_bytes(fullest.room)} limit. "
        f"The {SLOTS} largest trials together would have taken {format_bytes(largest)}."
    )
    logs = (path.read_text().splitlines() for path in folder.glob("*/result.json"))
    best = max((json.loads(log[-1]) for log in logs if log), key=lambda r: r.get("accuracy", 0))
    config = ", ".join(f"{name}={describe_value(value)}" for name, value in best["config"].items())
    yield f"Best config: {config} (accuracy {best['accuracy']:.3f})"
    yield f"Open the report in a browser: {Path(write_report(folder)).as_uri()}"
