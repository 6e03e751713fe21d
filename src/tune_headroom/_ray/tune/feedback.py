"""What searchers are told of trials that did not end in the usual way."""

import math
from collections.abc import Iterable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import Repeater

from tune_headroom._ray.support import searcher_chain


def tell_too_large(search: Any, trial_id: str, trials: Iterable[Trial]) -> None:
    """Most searchers pass over a failed trial, and would propose its like again."""
    *wrappers, searcher = searcher_chain(search)
    own_id = id_beneath(wrappers, trial_id)
    if trial_id in vars(search).get("closed", ()):
        return
    if is_a(searcher, "OptunaSearch"):
        # Its samplers learn from a constraint on a pruned trial. Before 5.1 a trial cannot be
        # given one, and TPE ranks a pruned trial below all that were completed.
        if own_id not in searcher._completed_trials:
            if set_constraint := getattr(searcher._ot_trials[own_id], "set_constraint", None):
                set_constraint("memory", 1.0)
            if any(isinstance(wrapper, Repeater) for wrapper in wrappers):
                searcher.on_trial_complete(own_id)
        search.on_trial_complete(trial_id)
    elif is_a(searcher, "HyperOptSearch"):
        # It only ranks losses.
        search.on_trial_complete(trial_id, {searcher.metric: _sign(searcher) * math.inf})
    elif is_a(searcher, "NevergradSearch", "BayesOptSearch"):
        # These may fit a surface to the losses. Told of an error, BayesOpt can wait for ever.
        worst = _worst(searcher, trials)
        skip = math.isnan(worst) and is_a(searcher, "NevergradSearch")
        search.on_trial_complete(trial_id, None if skip else {searcher.metric: worst})
    else:
        if is_a(searcher, "TuneBOHB"):
            _tell_bohb(searcher, own_id)
        search.on_trial_complete(trial_id, error=True)


def is_a(searcher: object, *names: str) -> bool:
    """By name, since these libraries are slow to import and need not be installed."""
    return any(cls.__name__ in names for cls in type(searcher).__mro__)


def id_beneath(wrappers: Iterable[Any], trial_id: str) -> str:
    """Beneath a `Repeater`, a group of trials goes by the id of its first."""
    for wrapper in wrappers:
        if isinstance(wrapper, Repeater) and trial_id in wrapper._trial_id_to_group:
            trial_id = wrapper._trial_id_to_group[trial_id].primary_trial_id
    return trial_id


def _sign(searcher: Any) -> int:
    """Makes more worse."""
    return 1 if searcher.mode == "min" else -1


def _worst(searcher: Any, trials: Iterable[Trial]) -> float:
    ended = (trial for trial in trials if trial.status == Trial.TERMINATED)
    seen = (trial.run_metadata.metric_analysis.get(searcher.metric) for trial in ended)
    losses = [_sign(searcher) * float(figures["last"]) for figures in seen if figures]
    return _sign(searcher) * max(filter(math.isfinite, losses), default=math.nan)


def _tell_bohb(searcher: Any, trial_id: str) -> None:
    """It counts an infinite loss as a crash, and keeps one model for each budget."""
    for budget in list(searcher.bohber.configs):
        result = {searcher.metric: _sign(searcher) * math.inf, "hyperband_info": {"budget": budget}}
        searcher.on_trial_result(trial_id, result)
