"""Tune's controller, changed for our own sweep alone to start trials as the planner says.

No public hook can hold a trial back or see a kill, so `take_over` swaps the class of the one
controller that we were passed to.
"""

import os
from typing import Any

from ray.air.constants import TRAINING_ITERATION
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DONE, RESULT_DUPLICATE
from ray.tune.schedulers import TrialScheduler

from tune_headroom.core.decisions import Decision
from tune_headroom.tune import failures
from tune_headroom.tune.errors import HeadroomError, NothingFitsError
from tune_headroom.tune.internals import feedback, libraries, results
from tune_headroom.tune.internals.actors import ActorManager, Request
from tune_headroom.tune.internals.insides import Insides
from tune_headroom.tune.internals.launcher import Launcher
from tune_headroom.tune.internals.memo import Memo
from tune_headroom.tune.internals.restore import Restore, save_scheduler
from tune_headroom.tune.internals.support import searcher_chain, system_config
from tune_headroom.tune.internals.trainable import RESULT_KEY, SAVE_ME
from tune_headroom.tune.scheduler import MemoryAwareScheduler
from tune_headroom.tune.source import ConfigSource, agree
from tune_headroom.tune.sweep import Setting, Sweep

SWITCH = "TUNE_HEADROOM"


def take_over(controller: Any) -> None:
    """Cannot fail: Tune would take an error during a restore as its cue to start afresh."""
    off = os.environ.get(SWITCH, "").lower() in ("0", "off", "false", "no")
    stock = controller.__class__ == TuneController
    if stock and not off:
        controller.__class__ = HeadroomController
        controller._actor_manager.__class__ = ActorManager
        controller._headroom = None
        if not isinstance(controller._scheduler_alg, MemoryAwareScheduler):
            controller._scheduler_alg = MemoryAwareScheduler(controller._scheduler_alg)


class _State:
    def __init__(self, controller: "HeadroomController", sweep: Sweep) -> None:
        self.sweep = sweep
        self.launcher = Launcher(controller, sweep)
        self.trials: dict[str, Trial] = {}
        self.memos: dict[str, Memo] = {}
        self.stopped: list[Trial] = []
        self.completing: set[str] = set()
        self.closing = False
        self.recovered_from: Exception | None = None
        self.draws_freely = libraries.draws_as_tune_does(controller)
        self.restore = Restore(controller, sweep)


class HeadroomController(TuneController):
    _headroom: _State | None

    # Starting and ending

    @property
    def _state(self) -> _State:
        return self._headroom or self._begin()

    def _begin(self) -> _State:
        users = [self._scheduler_alg, *searcher_chain(self._search_alg)]
        sources = [vars(user).get("config_source") for user in users]
        config = agree([source for source in sources if isinstance(source, ConfigSource)])
        insides = Insides(self, lambda: state.trials, lambda: state.launcher.unplaced())
        state: _State = _State(self, Sweep(config, self._setting(), insides))
        self._headroom = state
        self._scheduler_alg.follow(state.sweep)  # type: ignore[attr-defined]
        if self._resumed:
            state.restore.take_up()
        return state

    def is_finished(self) -> bool:
        may_revive = self._resumed and self._state.restore.stopped
        return not may_revive and bool(super().is_finished())

    def save_to_dir(self) -> None:
        super().save_to_dir()
        save_scheduler(self, self._state.sweep)

    def _setting(self) -> Setting:
        storage: Any = self._storage
        return Setting(
            filesystem=storage.storage_filesystem,
            folder=storage.experiment_fs_path,
            staging=storage.experiment_driver_staging_path,
            restored=self._resumed,
            reorder=libraries.may_reorder(self),
            reuse=self._reuse_actors,
            system_config=system_config(),
        )

    def step(self) -> None:
        try:
            super().step()
            sweep = self._state.sweep
            if 0 < len(self._trials) == len(sweep.too_large) and self.is_finished():
                raise NothingFitsError(sweep.why_nothing_fits())
        except HeadroomError:
            self.checkpoint(force=True, wait=True)
            raise
        except (KeyboardInterrupt, SystemExit):
            # Tune cleans up after errors only.
            if self._headroom is not None:
                self._headroom.launcher.close()
                self._headroom.sweep.close()
            raise

    def _cleanup_trials(self) -> None:
        state = self._headroom
        if state is None:
            super()._cleanup_trials()
            return
        try:
            state.closing = True
            state.launcher.close()
            state.sweep.wind_down()
            super()._cleanup_trials()
        finally:
            for trial in state.stopped:
                state.sweep.forget(trial.trial_id, trial.status)
            state.sweep.close()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_headroom"]
        return state

    def _used_resources_string(self) -> str:
        """The one text that each of Tune's progress reporters prints."""
        waits = self._headroom.sweep.watch.status if self._headroom else ""
        usage: str = super()._used_resources_string()
        return f"{usage}\n{waits}" if waits and self._pending_trials else usage

    # Admission

    def _maybe_update_trial_queue(self) -> None:
        if self._state.draws_freely or not self._state.sweep.enforce:
            super()._maybe_update_trial_queue()
            return
        while not self._search_alg.is_finished() and self._update_trial_queue():
            pass

    def _update_trial_queue(self, blocking: bool = False, timeout: int = 600) -> bool:
        state = self._state
        if not state.draws_freely and state.sweep.enforce:
            self._consult_planner()
            if not state.sweep.planner.wants_suggestion():
                return False
        return super()._update_trial_queue(blocking=False)

    def _maybe_add_actors(self) -> None:
        self._state.restore.review_stopped()
        libraries.release_paused(self)
        chosen = self._scheduler_alg.choose_trial_to_run(self._wrapped())
        if chosen is not None and chosen.status == Trial.PAUSED:
            self._set_trial_status(chosen, Trial.PENDING)
        self._consult_planner()
        self._state.launcher.tend()
        self._actor_manager.longest_wait = self._state.sweep.longest_wait  # type: ignore[attr-defined]

    def _consult_planner(self) -> None:
        state = self._state
        stopped, state.stopped = state.stopped, []
        for trial in stopped:
            if trial.is_finished():
                state.sweep.forget(trial.trial_id, trial.status)
                state.trials.pop(trial.trial_id, None)
                state.memos.pop(trial.trial_id, None)
        arrivals, self._pending_trials_list = self._pending_trials_list, []
        for trial in arrivals:
            if trial.status == Trial.PENDING and state.sweep.lease(trial.trial_id) is None:
                state.trials[trial.trial_id] = trial
                # After Ctrl-C, Tune's results raise on a trial that has no folder.
                trial.init_local_path()
                state.sweep.enqueue(
                    trial,
                    Request.of(trial),
                    self._memo(trial).record,
                    results.saved_iteration(trial),
                )
        for decision in state.sweep.tick():
            self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> None:
        launcher = self._state.launcher
        if decision.action == "retire":
            launcher.retire(decision.worker)
            return
        trial = self._state.trials[decision.trial]
        if decision.action == "start":
            launcher.start(trial, self._memo(trial))
        elif decision.action == "withdraw":
            self.withdraw(trial)
        elif decision.action == "decline":
            self._stop_too_large(trial, decision, None)

    def withdraw(self, trial: Trial) -> None:
        """Sends a trial that has not begun back to the queue."""
        self._state.sweep.end(trial.trial_id, "withdrawn")
        self._state.launcher.kill(trial)
        self._pending_trials_list.append(trial)

    def _memo(self, trial: Trial) -> Memo:
        memos = self._state.memos
        if trial.trial_id not in memos:
            memos[trial.trial_id] = Memo.of(trial)
        return memos[trial.trial_id]

    # Actors. The launcher keeps idle ones in place of Tune's cache, so nothing is ever staged.

    def _unstage_trial_with_resources(self, trial: Trial) -> None:
        pass

    def _maybe_cache_trial_actor(self, trial: Trial) -> bool:
        return self._state.launcher.keep(trial)

    def _cleanup_cached_actors(self, force_all: bool = False) -> None:
        state = self._state
        if force_all or (self._search_alg.is_finished() and not state.sweep.planner.queued):
            state.launcher.retire_all()

    def _remove_actor(self, tracked_actor: Any) -> None:
        if tracked_actor in self._started_actors:
            super()._remove_actor(tracked_actor)
        else:
            # It waits at its gate, where no request to stop would reach it.
            self._state.launcher.kill_actor(tracked_actor)

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        with self._state.launcher.introducing(self._actor_to_trial[tracked_actor]):
            super()._actor_started(tracked_actor, log)

    def _schedule_trial_task(
        self, trial: Trial, method_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if method_name == "reset":
            kwargs["kwargs"]["headroom"] = self._state.launcher.pass_for(trial, self._memo(trial))
        return super()._schedule_trial_task(trial, method_name, *args, **kwargs)

    def _schedule_trial_stop(self, trial: Trial, exception: Exception | None = None) -> None:
        state = self._state
        complete = trial.trial_id in state.completing and exception is None
        state.completing.discard(trial.trial_id)
        outcome = "error" if exception else "complete" if complete else "stopped"
        if state.closing and outcome == "stopped":
            # Tune calls it TERMINATED, though a restore will run it again.
            outcome = "interrupted"
        state.launcher.ending(trial, state.sweep.end(trial.trial_id, outcome))
        if complete and self._memo(trial).stale_checkpoints:
            results.forget_checkpoints(trial)
        super()._schedule_trial_stop(trial, exception)
        self._resetting_trials.discard(trial)
        if outcome != "interrupted":
            state.stopped.append(trial)

    # Results

    def _process_trial_result(self, trial: Trial, result: dict[str, Any]) -> str | None:
        state, memo = self._state, self._memo(trial)
        if SAVE_ME in result:
            self._cached_trial_decisions[trial.trial_id] = TrialScheduler.CONTINUE
            self._schedule_trial_save(trial)
            return None
        returned = RESULT_DUPLICATE in result
        figures = result.get(RESULT_KEY)
        if figures is not None:
            state.sweep.reported(trial.trial_id, figures, is_report=not returned)
            if returned and results.last_iteration(trial):
                trial.run_metadata.last_result[RESULT_KEY] = figures
        if memo.seen is not None:
            self._follow_replay(trial, memo, result)
        if results.is_replay(memo, result):
            return results.process_replayed(self, trial, memo, result)
        decision: str | None = super()._process_trial_result(trial, result)
        if (returned or result.get(DONE)) and not state.sweep.was_cut_short(trial.trial_id):
            state.completing.add(trial.trial_id)
        return decision

    def _follow_replay(self, trial: Trial, memo: Memo, result: dict[str, Any]) -> None:
        if RESULT_DUPLICATE in result:
            last = trial.run_metadata.last_result.get(RESULT_KEY, {})
            if last.get("attempt") == memo.attempt and memo.seen:
                results.log_last_result(self, trial)
        elif result.get("iterations_since_restore") == 1 and result[TRAINING_ITERATION] == 1:
            results.forget_metrics(trial)
            memo.stale_checkpoints = trial.has_checkpoint()
            self._state.sweep.started_over(trial.trial_id, memo.seen or 0)
        if not results.is_replay(memo, result):
            memo.seen = None
        memo.save(trial)

    def _process_trial_save(self, trial: Trial, checkpoint_value: Any) -> None:
        memo = self._memo(trial)
        if memo.stale_checkpoints and checkpoint_value.checkpoint:
            results.forget_checkpoints(trial)
            memo.stale_checkpoints = False
            memo.save(trial)
        super()._process_trial_save(trial, checkpoint_value)

    # Recovery

    def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
        state = self._state
        if exception is state.recovered_from:
            return  # A death during `reset` is reported twice.
        lease = state.sweep.lease(trial.trial_id)
        verdict = state.sweep.judge(
            trial.trial_id,
            failures.memory_failure(exception, used_gpu=state.sweep.uses_gpu(trial.trial_id)),
            died=failures.vanished(exception),
        )
        if verdict is None:
            super()._trial_task_failure(trial, exception)
            return
        state.recovered_from = exception
        state.completing.discard(trial.trial_id)
        state.launcher.kill(trial)
        decided = self._cached_trial_decisions.pop(trial.trial_id, None)
        decided = self._queued_trial_decisions.pop(trial.trial_id, decided)
        trial.temporary_state.saving_to = trial.temporary_state.restoring_from = None
        if verdict.action == "too_large":
            self._stop_too_large(trial, verdict, exception)
            return
        self._memo(trial).stop_at_seen |= decided == TrialScheduler.STOP
        self._will_replay(trial, always=lease is not None and lease.go)
        status = Trial.PAUSED if decided == TrialScheduler.PAUSE else Trial.PENDING
        self._set_trial_status(trial, status)
        self._pending_trials_list.append(trial)

    def _will_replay(self, trial: Trial, *, always: bool = False) -> None:
        memo, reached = self._memo(trial), results.last_iteration(trial)
        if reached or always:
            memo.attempt += 1
            memo.seen = max(memo.seen or 0, reached)
            memo.save(trial)
            self._mark_trial_to_checkpoint(trial)

    def _stop_too_large(self, trial: Trial, verdict: Decision, error: Exception | None) -> None:
        state, memo = self._state, self._memo(trial)
        memo.too_large = state.sweep.capacities()
        memo.seen = max(memo.seen or 0, results.last_iteration(trial))
        memo.save(trial)
        figures = {"attempt": memo.attempt, "too_large": True, "reason": verdict.reason}
        results.mark_too_large(trial, figures, error)
        if error is None:
            self._scheduler_alg.on_trial_remove(self._wrapped(), trial)
        else:
            self._scheduler_alg.on_trial_error(self._wrapped(), trial)
        feedback.tell_too_large(self._search_alg, trial.trial_id, self._trials)
        self._schedule_trial_stop(trial)
        self._live_trials.discard(trial)
        self._callbacks.on_trial_complete(
            iteration=self._iteration, trials=self._trials, trial=trial
        )
