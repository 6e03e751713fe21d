"""Give each run a fresh process with its own Ray, and end both when it is over or overdue."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime, timezone
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.run_folder import RunFolder, publish
from benchmarks.runs import Result, Run
from benchmarks.tally import tally
from benchmarks.workloads import WORKLOADS, Workload
from integration.fakegpu import FakeCards
from tune_headroom.offline import quiet_environment
from tune_headroom.units import MiB

_REPOSITORY = Path(__file__).resolve().parents[1]
_START_LIMIT_SECONDS = 120


class LaunchError(Exception):
    """A run's process gave no outcome, so there is nothing to record."""


class Launcher:
    def __init__(self, keep: Path | None = None, *, real_card: bool = False) -> None:
        self._keep = keep
        self._real_card = real_card

    def measure(self, run: Run, time_limit: float) -> Result:
        workload = WORKLOADS[run.workload]
        footprint = self._ray_footprint if workload.pool == "host" else None
        order = {"run": asdict(run), "ray_footprint": footprint, "real_card": self._real_card}
        provenance = _provenance()
        with _scratch() as scratch:
            folder = RunFolder(scratch / "run")
            folder.path.mkdir()
            publish(folder.order, order)
            stand_in = workload.pool == "gpu" and not self._real_card
            card = _card(workload, scratch) if stand_in else None
            try:
                _run_sweep(folder, scratch, card.env if card else {}, time_limit)
            finally:
                if self._keep:
                    kept = self._keep / f"{run}_{datetime.now():%Y%m%d-%H%M%S}"
                    shutil.copytree(folder.path, kept)
            outcome = json.loads(folder.outcome.read_text())
            counts = tally(
                workload,
                folder.trial_log.read_text().splitlines(),
                folder.raylet_log.read_text(),
                began=folder.started.stat().st_mtime,
                clean_end=outcome["ending"] == "completed" and outcome["error"] is None,
            )
            counts["failed_allocations"] = card.failures if card else None
            started = json.loads(folder.started.read_text())
        return Result(run=run, provenance=provenance, **started, **outcome, **counts)

    @cached_property
    def _ray_footprint(self) -> int:
        with _scratch() as scratch:
            answer, log = scratch / "footprint", scratch / "calibration.log"
            with _module("benchmarks.scarce_ray", answer, scratch, log, {}) as process:
                if not _appears(answer, process, log, _START_LIMIT_SECONDS):
                    raise LaunchError(f"Ray did not start in {_START_LIMIT_SECONDS} s.")
                return int(json.loads(answer.read_text())["bytes"])


def _card(workload: Workload, scratch: Path) -> FakeCards:
    size, context = workload.room_mib * MiB, workload.process_mib * MiB
    return FakeCards(scratch / "cards", [size], context=context, pytorch=bool(workload.texts))


def _run_sweep(folder: RunFolder, scratch: Path, card: dict[str, str], time_limit: float) -> None:
    log = folder.driver_log
    folder.trial_log.touch()
    with _module("benchmarks.sweep", folder.path, scratch, log, card) as process:
        if not _appears(folder.started, process, log, _START_LIMIT_SECONDS):
            raise LaunchError(f"Ray did not start in {_START_LIMIT_SECONDS} s.")
        ended = _appears(folder.outcome, process, log, time_limit)
    if not ended:
        publish(folder.outcome, {"ending": "timed out", "error": None, "seconds": time_limit})
    shutil.copy(scratch / "ray/session_latest/logs/raylet.out", folder.raylet_log)


@contextmanager
def _scratch() -> Iterator[Path]:
    # A short name, since Ray's sockets live below it and their paths have a length limit.
    with tempfile.TemporaryDirectory(prefix="b") as path:
        yield Path(path)


@contextmanager
def _module(
    name: str, argument: Path, scratch: Path, log: Path, extra_environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with quiet_environment() as environment, log.open("wb") as output:
        environment |= extra_environment
        # Without cached bytecode every actor would compile its imports, for several seconds.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        search_path = [str(_REPOSITORY), environment.get("PYTHONPATH")]
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": str(scratch),
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            [sys.executable, "-m", name, str(argument)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    _kill_tree(psutil.Process(process.pid))


def _appears(path: Path, process: subprocess.Popen[bytes], log: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not path.exists():
        if process.poll() is not None:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise LaunchError(f"The process exited with status {process.returncode}:\n{tail}")
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _kill_tree(root: psutil.Process) -> None:
    """Return once the tree's memory is back, since the next run measures idle use."""
    tree = [root, *root.children(recursive=True)]
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)


def _provenance() -> dict[str, str]:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = ""
    with suppress(FileNotFoundError):
        commit = subprocess.run(describe, cwd=_REPOSITORY, capture_output=True, text=True).stdout
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": commit.strip() or "unknown",
        "python": platform.python_version(),
        "cores": str(os.cpu_count()),
        **{package: version(package) for package in ("ray", "optuna")},
    }
