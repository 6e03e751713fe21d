"""What particular schedulers and searchers need of us."""

from collections.abc import Iterator
from typing import Any

from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining, TrialScheduler
from ray.tune.search import BasicVariantGenerator
from ray.tune.stopper import NoopStopper

from tune_headroom.tune.internals.support import searcher_chain


def scheduler_chain(scheduler: Any) -> Iterator[TrialScheduler]:
    while scheduler is not None:
        yield scheduler
        scheduler = vars(scheduler).get("_base_scheduler") or vars(scheduler).get("scheduler")


def needs_whole_population(scheduler: TrialScheduler) -> bool:
    """These compare whichever trials exist, so samples must be drawn as Tune would draw them."""
    synchronous = (HyperBandScheduler, PopulationBasedTraining)
    return any(isinstance(link, synchronous) for link in scheduler_chain(scheduler))


def reached_last_rung(scheduler: TrialScheduler, result: dict[str, Any]) -> bool:
    for link in scheduler_chain(scheduler):
        last = vars(link).get("_max_t") or vars(link).get("_max_t_attr")
        if last is not None:
            return bool(result.get(vars(link).get("_time_attr", ""), 0) >= last)
    return False


def objective(scheduler: TrialScheduler) -> tuple[str, float] | None:
    """The metric by which a scheduler ranks trials, and the sign that makes more better."""
    for link in scheduler_chain(scheduler):
        metric, mode = vars(link).get("_metric"), vars(link).get("_mode")
        if metric and mode:
            return metric, 1.0 if mode == "max" else -1.0
    return None


def ignores_results(search: Any) -> bool:
    return isinstance(search, BasicVariantGenerator)


def may_reorder(controller: Any) -> bool:
    """A sweep that can end before its last sample must not put any kind of config off."""
    search = controller._search_alg
    finite = search.total_samples < 2**31
    return ignores_results(search) and finite and isinstance(controller._stopper, NoopStopper)


def tell_too_large(search: Any, trial_id: str) -> None:
    """Optuna's samplers pass over failed trials, but learn from a constraint on a pruned one."""
    for searcher in searcher_chain(search):
        optuna_trial = vars(searcher).get("_ot_trials", {}).get(trial_id)
        if optuna_trial is not None:
            if trial_id not in searcher._completed_trials:
                optuna_trial.set_constraint("memory", 1.0)
            search.on_trial_complete(trial_id)
            return
    search.on_trial_complete(trial_id, error=True)
