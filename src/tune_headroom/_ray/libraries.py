"""What particular schedulers and searchers need of us."""

from collections.abc import Iterator
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    HyperBandForBOHB,
    HyperBandScheduler,
    PopulationBasedTraining,
    TrialScheduler,
)
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter

from tune_headroom._ray.support import argument_of_run, searcher_chain


def scheduler_chain(scheduler: Any) -> Iterator[TrialScheduler]:
    while scheduler is not None:
        yield scheduler
        scheduler = vars(scheduler).get("_base_scheduler") or vars(scheduler).get("scheduler")


def draws_as_tune_does(controller: Any) -> bool:
    """Otherwise a searcher is asked only just before there is room, to see more results first.

    A bracket, a population and a batch are made of whichever trials exist, so those cannot wait.
    """
    search, links = controller._search_alg, scheduler_chain(controller._scheduler_alg)
    return (
        ignores_results(search)
        or any(isinstance(link, HyperBandScheduler | PopulationBasedTraining) for link in links)
        or any(isinstance(s, ConcurrencyLimiter) and s.batch for s in searcher_chain(search))
    )


def waits_for_every_trial(scheduler: TrialScheduler) -> bool:
    """A trial that has ended would block the bracket that it was added to."""
    return any(isinstance(link, HyperBandScheduler) for link in scheduler_chain(scheduler))


def reached_last_rung(scheduler: TrialScheduler, result: dict[str, Any]) -> bool:
    for link in scheduler_chain(scheduler):
        last = vars(link).get("_max_t") or vars(link).get("_max_t_attr")
        if last is not None:
            return bool(result.get(vars(link).get("_time_attr", ""), 0) >= last)
    return False


def objectives(controller: Any) -> set[str]:
    """The metrics by which Tune's searchers, schedulers and progress tables rank trials."""
    reporter = argument_of_run("progress_reporter")
    named = [controller._metric, controller._scheduler_alg.metric, controller._search_alg.metric]
    named += [getattr(reporter, "_metric", None), *getattr(reporter, "_inferred_metrics", ())]
    flat = [name for each in named for name in (each if isinstance(each, list) else [each])]
    return {name for name in flat if isinstance(name, str)}


def ignores_results(search: Any) -> bool:
    return isinstance(search, BasicVariantGenerator)


def release_paused(controller: Any) -> None:
    """Synchronous schedulers act as the last member reports, and hang if it ends instead."""
    if controller._paused_trials:
        for link in scheduler_chain(controller._scheduler_alg):
            if isinstance(link, HyperBandScheduler) and not isinstance(link, HyperBandForBOHB):
                _release_brackets(link, controller)
            elif isinstance(link, PopulationBasedTraining) and link._synch:
                _release_population(link, controller)


def _release_brackets(scheduler: Any, controller: Any) -> None:
    for bracket in {scheduler._trial_info[trial][0] for trial in controller._paused_trials}:
        members = bracket.current_trials()
        if members and all(trial.status == Trial.PAUSED for trial in members):
            scheduler._process_bracket(controller._wrapped(), bracket)


def _release_population(scheduler: Any, controller: Any) -> None:
    states = {trial: scheduler._trial_state[trial] for trial in controller._live_trials}
    if states and all(
        trial.status == Trial.PAUSED and state.last_train_time >= scheduler._next_perturbation_sync
        for trial, state in states.items()
    ):
        trial = next(iter(states))
        scheduler.on_trial_result(controller._wrapped(), trial, states[trial].last_result)


class NoCap(int):
    """Stands for `max_concurrent=None`, which Tune would reject.

    Tune takes it as the number of pending trials, for which its own default is one, and raises if
    it differs from `max_concurrent_trials`.
    """

    def __ne__(self, other: object) -> bool:
        return False
