"""A trial's log files: kept whole when it starts again, and rid of an attempt that it repeats."""

import csv
import json
import posixpath
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.fs
from ray.air.constants import EXPR_PROGRESS_FILE, EXPR_RESULT_FILE, TRAINING_ITERATION
from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, LoggerCallback, TBXLoggerCallback
from ray.tune.result import TIMESTEPS_TOTAL

from tune_headroom._ray.tune.trainable import figures_key

ABANDONED_FILE = "result.abandoned.jsonl"
_EVENTS = "events.out.tfevents."
_EVENT_HEAD = struct.Struct("<QI")
_EVENT_TAIL = 4
_REPLOTTED_EVERY_S = 1.0

Row = dict[str, Any]


def _keep_local_file(file_name: str, trial: Trial) -> None:
    """Tune would copy the last upload over it, and lose the rows since."""
    if file_name not in (EXPR_RESULT_FILE, EXPR_PROGRESS_FILE):
        LoggerCallback()._restore_from_remote(file_name, trial)


class Logs:
    def __init__(self, controller: Any) -> None:
        callbacks = controller._callbacks._callbacks
        self._loggers = [logger for logger in callbacks if isinstance(logger, LoggerCallback)]
        self._unfetched = {trial.trial_id for trial in controller._trials if controller._resumed}
        self._plotted: dict[object, Row | None] = {}
        self._plotted_since = 0.0
        for logger in self._loggers:
            vars(logger)["_restore_from_remote"] = _keep_local_file
            if isinstance(logger, TBXLoggerCallback):
                vars(logger)["log_trial_result"] = partial(self._plot, logger.log_trial_result)

    def close(self) -> None:
        for logger in self._loggers:
            vars(logger).pop("_restore_from_remote", None)
            vars(logger).pop("log_trial_result", None)

    def _plot(self, log: Callable[..., None], iteration: int, trial: Trial, result: Row) -> None:
        """TensorBoard's writer is slow, so figures of ours that have not changed are thinned."""
        now, key = time.monotonic(), figures_key(result)
        if now - self._plotted_since > _REPLOTTED_EVERY_S:
            self._plotted_since, self._plotted = now, {}
        if key in result and self._plotted.get((log, trial)) == result[key]:
            result = {name: value for name, value in result.items() if name != key}
        else:
            self._plotted[log, trial] = result.get(key)
        log(iteration, trial, result)

    def before_start(self, trial: Trial) -> None:
        folder = _folder(trial)
        if trial.trial_id in self._unfetched:
            self._unfetched.discard(trial.trial_id)
            _fetch(trial)
        # TensorBoard's writer names its file by the second, and overwrites one of that name.
        while any(folder.glob(f"{_EVENTS}{int(time.time())}.*")):
            time.sleep(0.02)

    def rows(self, trial: Trial) -> list[Row]:
        """Up to any line that a crash cut short."""
        rows = []
        with suppress(FileNotFoundError, ValueError), _results(trial).open("rb") as file:
            for line in file:
                rows += [json.loads(line)] if line.endswith(b"\n") else []
        return rows

    def cut_back(self, trial: Trial, rows: list[Row], kept: int) -> None:
        """Leaves the first `kept` of its `rows`. The loggers append, so their files stay open."""
        folder = _folder(trial)
        with suppress(FileNotFoundError), _results(trial).open("r+b") as file:
            lines = file.readlines()
            if rows[kept:]:
                with (folder / ABANDONED_FILE).open("ab") as abandoned:
                    abandoned.writelines(lines[kept : len(rows)])
            file.truncate(sum(map(len, lines[:kept])))
        self._cut_table(trial, kept)
        if rows[kept:]:
            step = rows[kept].get(TIMESTEPS_TOTAL) or rows[kept][TRAINING_ITERATION]
            for path in folder.glob(f"{_EVENTS}*"):
                _cut_events(path, step)

    def _cut_table(self, trial: Trial, kept: int) -> None:
        path = _folder(trial) / EXPR_PROGRESS_FILE
        if not path.exists():
            return
        with path.open("r+b") as file:
            ends = list(_row_ends(file))[: kept + 1]
            file.truncate(ends[-1] if kept and ends else 0)
        with path.open(newline="") as text:
            header = next(csv.reader(text), None)
        for logger in self._loggers:
            if isinstance(logger, CSVLoggerCallback):
                logger._setup_trial(trial)
                if header:
                    # Tune would go by the columns of the next result, under the old header.
                    logger._trial_csv[trial] = csv.DictWriter(logger._trial_files[trial], header)


def leave_empty(trial: Trial) -> None:
    """Tune warns of a trial that has no log at all."""
    with suppress(OSError):
        _results(trial).touch()


def _folder(trial: Trial) -> Path:
    return Path(str(trial.local_path))


def _results(trial: Trial) -> Path:
    return _folder(trial) / EXPR_RESULT_FILE


def _fetch(trial: Trial) -> None:
    """After a restore, Tune may begin the logs afresh, and upload them over the old ones."""
    storage: Any = trial.storage
    filesystem = storage.storage_filesystem
    selector = pyarrow.fs.FileSelector(storage.trial_fs_path, allow_not_found=True)
    for entry in filesystem.get_file_info(selector):
        name = posixpath.basename(entry.path)
        local = _folder(trial) / name
        is_log = name in (EXPR_RESULT_FILE, EXPR_PROGRESS_FILE, ABANDONED_FILE) or _EVENTS in name
        if is_log and entry.is_file and (not local.exists() or local.stat().st_size < entry.size):
            pyarrow.fs.copy_files(entry.path, str(local), source_filesystem=filesystem)


def _row_ends(lines: Iterator[bytes]) -> Iterator[int]:
    """A line break between quotes is part of a cell."""
    end = quotes = 0
    for line in lines:
        end, quotes = end + len(line), quotes + line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield end


def _cut_events(path: Path, step: int) -> None:
    """Ends a TensorBoard file before its first figures for `step` or a later one."""
    from tensorboardX.proto import event_pb2

    with path.open("r+b") as file:
        start = 0
        while len(head := file.read(_EVENT_HEAD.size)) == _EVENT_HEAD.size:
            length, _ = _EVENT_HEAD.unpack(head)
            body = file.read(length + _EVENT_TAIL)
            if len(body) < length + _EVENT_TAIL:
                return
            event = event_pb2.Event.FromString(body[:length])
            if event.HasField("summary") and event.step >= step:
                file.truncate(start)
                return
            start = file.tell()
