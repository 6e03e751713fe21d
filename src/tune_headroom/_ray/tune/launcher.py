"""Gives each attempt an actor: a new one on its node and card, or one that is idle."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.experiment.trial import _get_trainable_kwargs, _Location

from tune_headroom._ray.request import Request, pinned
from tune_headroom._ray.steering import Steering
from tune_headroom._ray.tune.actors import ActorClasses
from tune_headroom._ray.tune.blocks import Blocks
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.sweep import Sweep
from tune_headroom._ray.tune.trainable import UNGUARDED, Pass
from tune_headroom.core import cards
from tune_headroom.core.events import Unplaced
from tune_headroom.core.state import Attempt

_PLACED_WITHIN_S = 10.0


@dataclass
class _Launch:
    trial: Trial
    memo: Memo
    attempt: Attempt
    steering: Steering | None = None
    asked_at: float | None = None


class Launcher:
    def __init__(self, controller: Any, sweep: Sweep) -> None:
        self._controller = controller
        self._manager = controller._actor_manager
        self._sweep = sweep
        self._classes = ActorClasses()
        self._launches: dict[str, _Launch] = {}
        """Until Ray has placed the trial."""
        self._blocks = Blocks()
        self._idle: dict[int, Any] = {}
        self._just_ended: Attempt | None = None
        self._closed = False

    def pass_for(self, trial: Trial, memo: Memo) -> Pass:
        attempt = self._sweep.ledger.attempt(trial.trial_id)
        assert attempt is not None
        gpus = Request.of(trial).of_actor("GPU")
        sweep, record = self._sweep, memo.record
        return Pass(
            sweep.id,
            attempt.worker,
            attempt.lease,
            gpus,
            memo.attempt,
            sweep.enforce,
            replays=not memo.settled,
            clean=record.protected and memo.sent_back,
            guard_card=sweep.enforce and sweep.config.gpu_guard,
        )

    def start(self, trial: Trial, memo: Memo) -> None:
        controller, attempt = self._controller, self._sweep.ledger.attempt(trial.trial_id)
        assert attempt is not None
        controller._mark_trial_to_checkpoint(trial)
        trial.set_location(_Location())
        if attempt.reused:
            self._bind(trial, self._idle.pop(attempt.worker))
            controller._schedule_trial_reset(trial, trial.config, trial.experiment_tag)
        else:
            self._launches[trial.trial_id] = launch = _Launch(trial, memo, attempt)
            if not (self._must_steer(launch) or self._sweep.ledger.habits.nested):
                self._ask_ray(launch)

    def _bind(self, trial: Trial, actor: Any) -> None:
        self._controller._trial_to_actor[trial] = actor
        self._controller._actor_to_trial[actor] = trial

    def _must_steer(self, launch: _Launch) -> bool:
        attempt = launch.attempt
        bundles = Request.of(launch.trial).bundles[: 1 if attempt.ticket.demand.elsewhere else None]
        asked = [bundle["GPU"] for bundle in bundles if bundle.get("GPU")]
        # Several fractions may be split over cards in ways that no one placeholder shows.
        is_plain = len(asked) == 1 or all(count >= 1 for count in asked)
        return is_plain and 0 < len(attempt.given) < attempt.node.resources.get("GPU", 0)

    def _ask_ray(self, launch: _Launch) -> None:
        controller, trial, attempt = self._controller, launch.trial, launch.attempt
        request = trial.placement_group_factory
        if self._sweep.enforce:
            together = self._sweep.fleet.on_one_node(Request.of(trial))
            request = pinned(trial, attempt.node.id, all_bundles=together)
        cpus, libraries = Request.of(trial).of_actor("CPU"), self._classes.libraries(trial)
        variables = self._sweep.variables_for(attempt, cpus, libraries)
        actor = self._manager.add_actor(
            cls=self._classes.get(trial, variables),
            resource_request=request,
            kwargs={**_get_trainable_kwargs(trial), "headroom": self.pass_for(trial, launch.memo)},
            on_start=controller._actor_started,
            on_stop=controller._actor_stopped,
            on_error=controller._actor_failed,
        )
        self._bind(trial, actor)
        launch.asked_at = time.monotonic()

    def tend(self) -> None:
        """Moves on the launches that wait for a card to be cleared, or for Ray."""
        now, steered = time.monotonic(), set()
        with self._sweep.contained("closing full cards"):
            self._blocks.tend(cards.to_close(self._sweep.ledger, now), now)
        for launch in list(self._launches.values()):
            trial, node = launch.trial, launch.attempt.node
            if node.id not in self._sweep.ledger.nodes:
                self._controller.withdraw(trial)
            elif launch.asked_at is None and not self._must_steer(launch):
                if self._blocks.settled or now - launch.attempt.created_at > _PLACED_WITHIN_S:
                    self._ask_ray(launch)
            elif launch.asked_at is None:
                if node.id not in steered:
                    self._steer(launch)
                steered.add(node.id)
            elif self._manager.is_actor_started(self._controller._trial_to_actor[trial]):
                self._finish(trial)
            elif now - launch.asked_at > _PLACED_WITHIN_S:
                self._sweep.runtime.handle(Unplaced(trial.trial_id, "node"))
            elif launch.steering is not None:
                steered.add(node.id)

    def _steer(self, launch: _Launch) -> None:
        attempt = launch.attempt
        if launch.steering is None:
            given = [card.reading.card or "" for card in attempt.given]
            launch.steering = Steering(attempt.node.id, attempt.ticket.demand.gpus, given)
        state = launch.steering.poll()
        if state == "ready":
            self._ask_ray(launch)
        elif state == "unavailable":
            self._sweep.runtime.handle(Unplaced(launch.trial.trial_id, "cards"))

    def _finish(self, trial: Trial) -> None:
        launch = self._launches.pop(trial.trial_id, None)
        if launch is not None and launch.steering is not None:
            launch.steering.close()

    def unplaced(self) -> set[str]:
        """The trials that have an attempt, but wait for Ray's resources."""
        return set(self._launches)

    @contextmanager
    def introducing(self, trial: Trial) -> Iterator[None]:
        """Tune would block on a new actor's host and pid, and not survive its being killed."""

        def set_ray_actor(actor: Any) -> None:
            del trial.set_ray_actor
            trial.temporary_state.ray_actor = actor
            trial._default_result_or_future = {"trial_id": trial.trial_id, "config": trial.config}
            self._controller._schedule_trial_task(
                trial,
                "get_auto_filled_metrics",
                kwargs={"debug_metrics_only": True},
                on_result=self._learn_facts,
                on_error=self._controller._trial_task_failure,
            )

        self._finish(trial)
        trial.set_ray_actor = set_ray_actor  # type: ignore[method-assign]
        try:
            yield
        finally:
            vars(trial).pop("set_ray_actor", None)

    def _learn_facts(self, trial: Trial, facts: dict[str, Any]) -> None:
        if cause := facts.pop(UNGUARDED, None):
            self._sweep.narrator.once(
                "unguarded",
                f"{trial} runs unguarded, as its actor could not make its file for the agent "
                f"({cause}). It cannot be made to wait, but runs again if it is killed. "
                "Check /dev/shm on its node.",
            )
        trial._default_result_or_future = facts

    def ending(self, trial: Trial, attempt: Attempt | None) -> None:
        self._finish(trial)
        self._just_ended = attempt

    def keep(self, trial: Trial) -> bool:
        """Keeps the actor of the trial that is ending, if another trial may have use for it."""
        controller, attempt = self._controller, self._just_ended
        actor = controller._trial_to_actor[trial]
        healthy = actor in controller._started_actors and self._manager.is_actor_started(actor)
        wanted = controller._reuse_actors and not self._closed
        if attempt is None or not wanted or not healthy or trial in controller._resetting_trials:
            return False
        if not self._sweep.runtime.offer_actor(attempt):
            return False
        handle, _ = self._manager._live_actors_to_ray_actors_resources[actor]
        handle.headroom_rest.remote()
        self._idle[attempt.worker] = self._unbind(trial)
        return True

    def _unbind(self, trial: Trial) -> Any:
        actor = self._controller._trial_to_actor.pop(trial, None)
        self._controller._actor_to_trial.pop(actor, None)
        trial.set_ray_actor(None)
        return actor

    def retire(self, worker: int | None) -> None:
        if worker is not None and worker in self._idle:
            self._controller._remove_actor(self._idle.pop(worker))

    def retire_all(self) -> None:
        for worker in list(self._idle):
            self.retire(worker)

    def kill(self, trial: Trial) -> None:
        self._finish(trial)
        self._controller._resetting_trials.discard(trial)
        if actor := self._unbind(trial):
            self.kill_actor(actor)

    def kill_actor(self, actor: Any) -> None:
        self._manager.clear_actor_task_futures(actor)
        actor.set_on_start(None)
        actor.set_on_error(None)
        self._manager.remove_actor(actor, kill=True)

    def close(self) -> None:
        self._closed = True
        self._blocks.tend((), 0.0)
        for launch in list(self._launches.values()):
            self._finish(launch.trial)
