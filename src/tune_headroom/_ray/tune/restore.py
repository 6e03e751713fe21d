"""Takes up a restored sweep where it left off.

Tune reads the trials back, and would take any error of ours at that time as its cue to start
afresh. So the wrapped scheduler hears nothing until `Restore.take_up`, before the first step.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray.tune.execution.experiment_state import _find_newest_experiment_checkpoint
from ray.tune.experiment import Trial

from tune_headroom._ray import failures, libraries
from tune_headroom._ray.tune import scheduler_state
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.revivals import Revivals
from tune_headroom._ray.tune.sweep import Sweep
from tune_headroom.errors import HeadroomError


def save_scheduler(controller: Any, sweep: Sweep) -> None:
    folder = controller._storage.experiment_driver_staging_path
    path = scheduler_state.file_beside(controller.experiment_state_file_name, folder)
    try:
        scheduler_state.save(controller._scheduler_alg.scheduler, controller._trials, path)
    except Exception as error:
        sweep.narrator.once(
            "scheduler-state",
            f"the scheduler's state cannot be saved ({error!r}). "
            "After a restore it would begin again, as it does in stock Tune.",
        )


@dataclass(frozen=True)
class _Saved:
    """A trial as the experiment's last checkpoint has it."""

    status: str
    tag: str
    state: str


class Restore:
    def __init__(self, controller: Any, sweep: Sweep, revivals: Revivals) -> None:
        self._controller = controller
        self._sweep = sweep
        self._revivals = revivals
        self._scheduler = controller._scheduler_alg.scheduler

    def take_up(self) -> None:
        controller = self._controller
        newest, saved = self._read_checkpoint()
        known = self._put_back_scheduler(newest, saved)
        decided = {**controller._cached_trial_decisions, **controller._queued_trial_decisions}
        controller._cached_trial_decisions, controller._queued_trial_decisions = {}, {}
        # `restart_errored` gives a trial a new id, and keeps its tag.
        failed = {was.tag: old_id for old_id, was in saved.items() if was.status == Trial.ERROR}
        order = {trial_id: place for place, trial_id in enumerate(saved)}
        for trial in sorted(controller._trials, key=lambda t: order.get(t.trial_id, len(order))):
            was = saved.get(trial.trial_id)
            if trial.is_finished():
                self._take_up_finished(trial, is_known=trial.trial_id in (known or ()))
            elif was is None or was.status in (Trial.ERROR, Trial.TERMINATED):
                self._revivals.run_again(
                    trial, trial.trial_id if was else failed.get(trial.experiment_tag)
                )
            elif trial.trial_id in (known or ()):
                self._revivals.go_on(trial, was.status, decided.get(trial.trial_id))
            else:
                self._scheduler.on_trial_add(controller._wrapped(), trial)
                self._revivals.go_on(trial, Trial.PENDING, None)

    def _read_checkpoint(self) -> tuple[str, dict[str, _Saved]]:
        """Tune has read it too, but has made every unfinished trial PENDING."""
        storage = self._controller._storage
        filesystem = storage.storage_filesystem
        newest = _find_newest_experiment_checkpoint(storage.experiment_fs_path, fs=filesystem)
        assert newest is not None
        with filesystem.open_input_stream(newest) as file:
            states = [state for state, _ in json.loads(file.readall())["trial_data"]]
        return newest, {
            fields["trial_id"]: _Saved(fields["status"], fields["experiment_tag"], state)
            for state, fields in zip(states, map(json.loads, states), strict=True)
        }

    def _put_back_scheduler(self, newest: str, saved: Mapping[str, _Saved]) -> set[str] | None:
        trials = {trial.trial_id: trial for trial in self._controller._trials}
        for replaced in saved.keys() - trials.keys():
            trials[replaced] = Trial.from_json_state(saved[replaced].state, stub=True)
        folder = self._controller._storage.experiment_driver_staging_path
        path = scheduler_state.file_beside(newest, folder)
        try:
            return scheduler_state.put_back(self._scheduler, trials, path)
        except HeadroomError:
            raise
        except Exception as error:
            message = f"{path.name} cannot be read ({error!r}), so the scheduler begins again."
            self._sweep.narrator.note("scheduler-state", message)
            return None

    def _take_up_finished(self, trial: Trial, *, is_known: bool) -> None:
        controller = self._controller
        if not is_known and not libraries.waits_for_every_trial(self._scheduler):
            self._scheduler.on_trial_add(controller._wrapped(), trial)
        if Memo.of(trial).too_large is not None:
            self._revivals.add(trial, restored=True)
        elif self._revivals.may_revive and _ran_out_of_memory(trial):
            self._revivals.revive(trial)
        else:
            # Synchronous PBT waits for every live trial, and Tune counts failed ones as live.
            controller._live_trials.discard(trial)


def _ran_out_of_memory(trial: Trial) -> bool:
    """Before the plugin was added, that made a trial fail."""
    if trial.status != Trial.ERROR:
        return False
    try:
        error = trial.get_pickled_error()
    except Exception:  # The error's class may be gone, or refuse to be unpickled.
        return False
    failure = failures.memory_failure(error, used_gpu=False) if error else None
    return failure is not None and failure.certain
