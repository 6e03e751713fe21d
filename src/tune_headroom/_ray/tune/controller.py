"""Tune's controller, changed for our own sweep alone to start trials as the machine says.

No public hook can hold a trial back or see a kill, so `take_over` swaps the class of the one
controller that we were passed to.
"""

import os
from typing import Any

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DONE, RESULT_DUPLICATE
from ray.tune.schedulers import TrialScheduler

from tune_headroom._ray import libraries
from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.references import parameter_bytes
from tune_headroom._ray.support import argument_of_run, searcher_chain, system_config
from tune_headroom._ray.tune import feedback, logs, reopening, replays, results
from tune_headroom._ray.tune.actors import ActorManager
from tune_headroom._ray.tune.launcher import Launcher
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.relay import Relay
from tune_headroom._ray.tune.replays import Replays
from tune_headroom._ray.tune.restore import Restore, save_scheduler
from tune_headroom._ray.tune.revivals import Revivals
from tune_headroom._ray.tune.sweep import Setting, Sweep
from tune_headroom._ray.tune.trainable import SAVE_ME, Origin, figures_key
from tune_headroom.config.source import ConfigSource, agree
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import InputsWeighed, Outcome
from tune_headroom.errors import HeadroomError, NothingFitsError

SWITCH = "TUNE_HEADROOM"


def take_over(controller: Any) -> None:
    """Cannot fail: Tune would take an error during a restore as its cue to start afresh."""
    off = os.environ.get(SWITCH, "").lower() in ("0", "off", "false", "no")
    stock = controller.__class__ == TuneController
    if stock and not off:
        controller.__class__ = HeadroomController
        controller._actor_manager.__class__ = ActorManager
        controller._headroom = None
        if not isinstance(controller._scheduler_alg, Relay):
            controller._scheduler_alg = Relay(controller._scheduler_alg)


class _State:
    def __init__(self, controller: "HeadroomController", sweep: Sweep) -> None:
        self.sweep = sweep
        self.launcher = Launcher(controller, sweep)
        self.trials: dict[str, Trial] = {}
        self.memos: dict[str, Memo] = {}
        self.stopped: list[Trial] = []
        self.completing: set[str] = set()
        self.cut_short: set[str] = set()
        self.closing = False
        self.recovered_from: Exception | None = None
        self.draws_freely = libraries.draws_as_tune_does(controller)
        self.replays = Replays(controller)
        self.revivals = Revivals(controller, sweep)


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
        experiment = Experiment(self, lambda: state.trials, lambda: state.launcher.unplaced())
        state: _State = _State(self, Sweep(config, self._setting(), experiment, self))
        self._headroom = state
        self._scheduler_alg.cut_short = state.cut_short  # type: ignore[attr-defined]
        with state.sweep.contained("weighing the trainable's parameters"):
            state.sweep.runtime.handle(
                InputsWeighed(parameter_bytes(argument_of_run("run_or_experiment")))
            )
        if self._resumed:
            Restore(self, state.sweep, state.revivals).take_up()
        return state

    def is_finished(self) -> bool:
        may_revive = (self._resumed or self._headroom) and self._state.revivals.are_awaited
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
            reuse=self._reuse_actors,
            system_config=system_config(),
        )

    def step(self) -> None:
        try:
            super().step()
            sweep = self._state.sweep
            unfit = 0 < len(self._trials) == len(sweep.too_large) and self.is_finished()
            if unfit and all(results.last_iteration(trial) is None for trial in self._trials):
                raise NothingFitsError(sweep.why_nothing_fits())
        except HeadroomError:
            self.checkpoint(force=True, wait=True)
            raise
        except (KeyboardInterrupt, SystemExit):
            # Tune cleans up after errors only.
            if self._headroom is not None:
                self._headroom.launcher.close()
                self._headroom.replays.logs.close()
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
            state.replays.logs.close()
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
        state = self._state
        if state.draws_freely or not state.sweep.enforce:
            super()._maybe_update_trial_queue()
        elif not self._search_alg.is_finished():
            self._queue_arrivals()
            state.sweep.runtime.draw()

    def draw_trial(self) -> bool:
        drawn = not self._search_alg.is_finished() and super()._update_trial_queue(blocking=False)
        self._queue_arrivals()
        return drawn

    def _update_trial_queue(self, blocking: bool = False, timeout: int = 600) -> bool:
        # Tune's own loop is under way as we take over, and must not go on drawing.
        freely = self._state.draws_freely or not self._state.sweep.enforce
        return freely and super()._update_trial_queue(blocking=False)

    def _maybe_add_actors(self) -> None:
        state = self._state
        state.revivals.review()
        libraries.release_paused(self)
        chosen = self._scheduler_alg.choose_trial_to_run(self._wrapped())
        if chosen is not None and chosen.status == Trial.PAUSED:
            self._set_trial_status(chosen, Trial.PENDING)
        self._queue_arrivals()
        state.sweep.tick()
        state.launcher.tend()
        self._actor_manager.longest_wait = state.sweep.longest_wait  # type: ignore[attr-defined]

    def _queue_arrivals(self) -> None:
        state = self._state
        stopped, state.stopped = state.stopped, []
        for trial in stopped:
            if trial.is_finished():
                state.sweep.forget(trial.trial_id, trial.status)
                state.trials.pop(trial.trial_id, None)
                state.memos.pop(trial.trial_id, None)
        arrivals, self._pending_trials_list = self._pending_trials_list, []
        for trial in arrivals:
            if trial.status == Trial.PENDING and state.sweep.ledger.attempt(trial.trial_id) is None:
                state.trials[trial.trial_id], memo = trial, self._memo(trial)
                # After Ctrl-C, Tune's results raise on a trial that has no folder.
                trial.init_local_path()
                iteration = results.saved_iteration(trial) or 0
                memo.record = state.sweep.enqueue(trial, memo.record, iteration)

    def carry_out(self, decision: Decision) -> None:
        launcher = self._state.launcher
        if decision.action == "retire":
            launcher.retire(decision.worker)
            return
        trial = self._state.trials[decision.trial]
        if decision.action == "start":
            try:
                launcher.start(trial, self._memo(trial))
            except Exception as error:
                self._state.sweep.faults.note("starting an actor", error)
                self.withdraw(trial)
        elif decision.action == "withdraw":
            self.withdraw(trial)
        elif decision.action == "decline":
            self._stop_unfit(trial, decision, None)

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
        if force_all:
            state.launcher.retire_all()
        elif self._search_alg.is_finished() and not self._pending_trials_list:
            state.sweep.runtime.no_more_trials()

    def _remove_actor(self, tracked_actor: Any) -> None:
        if tracked_actor in self._started_actors:
            super()._remove_actor(tracked_actor)
        else:
            # It waits at its gate, where no request to stop would reach it.
            self._state.launcher.kill_actor(tracked_actor)

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        state, trial = self._state, self._actor_to_trial[tracked_actor]
        state.replays.forget(trial)
        with state.sweep.faults.contained("fetching a trial's logs"):
            state.replays.logs.before_start(trial)
        with state.launcher.introducing(trial):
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
        state.cut_short.discard(trial.trial_id)
        outcome: Outcome = "error" if exception else "complete" if complete else "stopped"
        if state.closing and outcome == "stopped":
            # Tune calls it TERMINATED, though a restore will run it again.
            outcome = "interrupted"
        if attempt := state.sweep.end(trial.trial_id, outcome):
            state.sweep.watch.ended(attempt, complete=complete)
        state.launcher.ending(trial, attempt)
        state.replays.forget(trial)
        memo = self._memo(trial)
        if outcome != "interrupted" and (memo.sent_back or not memo.settled):
            memo.settled, memo.sent_back, memo.seen, memo.stop_at_seen = True, False, None, False
            memo.save(trial)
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
        if (figures := result.get(figures_key(result))) is not None:
            origin = figures.pop("origin", None)
            state.sweep.reported(trial.trial_id, figures, is_report=not returned)
            if origin is not None and not memo.settled:
                self._take_up(trial, memo, result, Origin(**origin))
            if returned and results.last_iteration(trial) is not None:
                results.figures_of(trial).update(figures)
        state.replays.renumber(trial, result)
        decision: str | None
        if replays.is_repeat(memo, result):
            decision = state.replays.process_repeat(trial, memo, result)
        else:
            if memo.seen is not None:
                memo.seen = None
                memo.save(trial)
            decision = super()._process_trial_result(trial, result)
        if (returned or result.get(DONE)) and trial.trial_id not in state.cut_short:
            state.completing.add(trial.trial_id)
        return decision

    def _take_up(self, trial: Trial, memo: Memo, first: dict[str, Any], origin: Origin) -> None:
        sweep, seen, memo.seen = self._state.sweep, memo.seen, None
        with sweep.faults.contained("matching a restarted trial with its logs"):
            proof = self._state.replays.take_up(trial, memo, first, origin)
            if proof is not None:
                memo.seen = seen
                sweep.took_up(trial.trial_id, *proof, savable=origin.savable)
        memo.seen = seen if memo.stop_at_seen else memo.seen
        memo.settled = True
        memo.save(trial)

    def _process_trial_save(self, trial: Trial, checkpoint_value: Any) -> None:
        figures = checkpoint_value.metrics.get(figures_key(checkpoint_value.metrics), {})
        figures.pop("origin", None)
        self._state.replays.renumber(trial, checkpoint_value.metrics)
        super()._process_trial_save(trial, checkpoint_value)
        replays.trim_checkpoints(trial, self._memo(trial))

    # Recovery

    def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
        state, memo = self._state, self._memo(trial)
        if exception is state.recovered_from:
            return  # A death during `reset` is reported twice.
        attempt, verdict = state.sweep.ledger.attempt(trial.trial_id), None
        if attempt is not None:
            verdict = state.sweep.fail(attempt, exception)
            memo.record = attempt.ticket.record
        if attempt is None or verdict is None:
            memo.searchers_notes = reopening.notes_on(self._search_alg, trial.trial_id, memo)
            memo.save(trial)
            super()._trial_task_failure(trial, exception)
            return
        state.recovered_from = exception
        state.completing.discard(trial.trial_id)
        state.launcher.kill(trial)
        decided = self._cached_trial_decisions.pop(trial.trial_id, None)
        decided = self._queued_trial_decisions.pop(trial.trial_id, decided)
        trial.temporary_state.saving_to = trial.temporary_state.restoring_from = None
        if verdict.action in results.MARKS:
            self._stop_unfit(trial, verdict, exception)
            return
        memo.stop_at_seen |= decided == TrialScheduler.STOP
        self._will_replay(trial, ran=attempt.admitted, reported=bool(attempt.course.reports))
        status = Trial.PAUSED if decided == TrialScheduler.PAUSE else Trial.PENDING
        self._set_trial_status(trial, status)
        self._pending_trials_list.append(trial)

    def _will_replay(self, trial: Trial, *, ran: bool = False, reported: bool = True) -> None:
        """An attempt that never `reported` leaves the logs as the one before it did."""
        memo, reached = self._memo(trial), results.last_iteration(trial)
        memo.attempt += ran or reached is not None
        memo.sent_back = True
        if reported:
            memo.settled = False
            memo.seen = max((n for n in (memo.seen, reached) if n is not None), default=None)
        memo.save(trial)
        self._mark_trial_to_checkpoint(trial)

    def _stop_unfit(self, trial: Trial, verdict: Decision, error: Exception | None) -> None:
        state, memo = self._state, self._memo(trial)
        memo.too_large = state.sweep.capacities()
        memo.searchers_notes = reopening.notes_on(self._search_alg, trial.trial_id, memo)
        memo.save(trial)
        mark = "crowded_out" if verdict.action == "crowded_out" else "too_large"
        figures = {"attempt": memo.attempt, mark: True, "reason": verdict.reason}
        results.mark_unfit(trial, figures, error, libraries.objectives(self))
        logs.leave_empty(trial)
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
        state.revivals.add(trial)
