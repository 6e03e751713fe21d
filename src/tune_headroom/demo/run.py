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
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from tune_headroom.demo import SETTINGS, SLOTS, TRIALS
from tune_headroom.journal.files import JournalError
from tune_headroom.journal.history import ACTIVE, History
from tune_headroom.offline import quiet_environment
from tune_headroom.report.page import write_report
from tune_headroom.report.summary import summarise
from tune_headroom.report.table import describe_value
from tune_headroom.units import format_bytes, format_seconds

_LOOK_EVERY_S = 0.5
_GRACE_S = 10.0
_COLOURS = {"running": "blue", "waiting": "yellow", "held": "magenta", "complete": "green"}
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
    log = folder / "demo.log"
    with _sweep(folder, log) as process, Live(auto_refresh=False) as live:
        status = None
        while status is None:
            time.sleep(_LOOK_EVERY_S)
            status = process.poll()
            with suppress(JournalError):  # There is none until the sweep begins.
                live.update(table_of(History.read(folder), time.time()), refresh=True)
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


def table_of(history: History, now: float) -> Table:
    """The trials so far, and the memory that they hold together."""
    table = Table("trial", "rows", "features", "state", "waited", "peak", "now", "", box=None)
    if not history.pools:
        return table
    sample = history.pools[0].samples[-1]

    def memory(size: int) -> tuple[str, ProgressBar | str]:
        bar = ProgressBar(sample.room, size, width=12, complete_style="blue")
        return (format_bytes(size), bar) if size else ("", "")

    for number, trial in enumerate(history.trials.values(), 1):
        waited, peak = trial.seconds(("waiting", "held"), now), trial.peaks.get("host")
        table.add_row(
            str(number),
            *(f"{trial.settings.get(name, 0):,}" for name in ("rows", "features")),
            f"[{_COLOURS.get(trial.state, 'default')}]{trial.state}",
            format_seconds(waited) if waited >= 0.1 else "",
            format_bytes(peak) if peak else "",
            *memory(sample.trials.get(trial.id, 0) * (trial.state in ACTIVE)),
        )
    limit, peak = format_bytes(sample.room), history.pools[0].fullest().peak
    in_all = memory(0 if history.ended else sample.ours)
    table.add_row("all", "", "", f"limit {limit}", "", format_bytes(peak), *in_all, style="bold")
    return table


def _outcome(folder: Path) -> Iterator[str]:
    yield ""
    yield from summarise(History.read(folder))
    logs = (path.read_text().splitlines() for path in folder.glob("*/result.json"))
    best = max((json.loads(log[-1]) for log in logs if log), key=lambda r: r.get("accuracy", 0))
    config = ", ".join(f"{name}={describe_value(value)}" for name, value in best["config"].items())
    yield f"Best config: {config} (accuracy {best['accuracy']:.3f})"
    yield f"Open the report in a browser: {Path(write_report(folder)).as_uri()}"
