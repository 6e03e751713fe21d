"""The wrapped scheduler's state, which Tune leaves out of its experiment checkpoints."""

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import ray
from ray import cloudpickle
from ray.train._internal.session import _FutureTrainingResult
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from tune_headroom import pickling

_GONE = ""
"""Stands for what does not outlive the driver."""


def file_beside(experiment_state: str, folder: str) -> Path:
    """One for each of Tune's own, and at the top level, since Tune downloads no other."""
    return Path(folder, f"headroom-{Path(experiment_state).stem}.pkl")


class _Pickler(cloudpickle.CloudPickler):
    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Trial):
            return str(value.trial_id)
        return _GONE if isinstance(value, _FutureTrainingResult | ray.ObjectRef) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], find: Callable[[str], Trial]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, trial_id: str) -> Trial | None:
        return None if trial_id == _GONE else self._find(trial_id)


def save(scheduler: TrialScheduler, trials: list[Trial], path: Path) -> None:
    header = {
        "format": pickling.FORMAT,
        "scheduler": type(scheduler).__name__,
        "trials": [trial.trial_id for trial in trials],
    }
    partial = path.with_suffix(".tmp")
    try:
        with partial.open("wb") as file:
            pickle.dump(header, file)
            _Pickler(file).dump(scheduler)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def put_back(scheduler: TrialScheduler, trials: Mapping[str, Trial], path: Path) -> set[str] | None:
    """Gives the trials that the scheduler now knows, or None if no state of its kind was saved."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        header = pickle.load(file)
        pickling.check_format(header["format"], path.name, pickling.FORMAT)
        if header["scheduler"] != type(scheduler).__name__:
            return None
        vars(scheduler).update(vars(_Unpickler(file, trials.__getitem__).load()))
    return set(header["trials"])
