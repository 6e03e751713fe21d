"""What searchers are told of a trial that was too large."""

import math
from types import SimpleNamespace

import pytest
from optuna import Trial
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Repeater, SearchGenerator
from ray.tune.search.optuna import OptunaSearch

from tune_headroom._ray.tune import feedback

SPACE = {"x": tune.uniform(0, 1)}


def study_of(wrap, ids):
    optuna = OptunaSearch(SPACE, metric="loss", mode="min")
    search = SearchGenerator(wrap(optuna))
    for trial_id in ids:
        search.searcher.suggest(trial_id)
    return search, optuna._ot_study


@pytest.mark.parametrize(
    "wrap", [lambda s: ConcurrencyLimiter(s, 2, batch=True), lambda s: Repeater(s, 2)]
)
def test_optuna_hears_of_a_constraint_through_wrappers(wrap):
    search, study = study_of(wrap, "ab")
    feedback.tell_too_large(search, "a", [])
    search.on_trial_complete("b", {"loss": 1.0})
    assert study.trials[0].state.name == "PRUNED"
    if hasattr(Trial, "set_constraint"):
        assert study.trials[0].constraints == {"memory": 1.0}


def test_optuna_turns_away_from_what_was_too_large():
    optuna = OptunaSearch(SPACE, metric="loss", mode="min", seed=0)
    search, too_large = SearchGenerator(optuna), []
    for trial_id in map(str, range(50)):
        x = optuna.suggest(trial_id)["x"]
        too_large.append(x > 0.4)
        if too_large[-1]:
            feedback.tell_too_large(search, trial_id, [])
        else:
            search.on_trial_complete(trial_id, {"loss": abs(x - 0.3)})
    # A searcher that passed over them would propose more and more, as untried ground.
    assert sum(too_large[20:]) <= 12


def ended_with(loss):
    metadata = SimpleNamespace(metric_analysis={"loss": {"last": loss}})
    return SimpleNamespace(status="TERMINATED", run_metadata=metadata)


@pytest.mark.parametrize(
    ("name", "mode", "losses", "told"),
    [
        ("HyperOptSearch", "max", [1.0], ({"loss": -math.inf}, False)),
        ("NevergradSearch", "min", [1.0, math.nan, 3.0], ({"loss": 3.0}, False)),
        ("NevergradSearch", "min", [], (None, False)),
        ("BayesOptSearch", "max", [1.0, 3.0], ({"loss": 1.0}, False)),
        ("UnknownSearch", "min", [1.0], (None, True)),
    ],
)
def test_other_searchers_hear_of_a_bad_result(name, mode, losses, told):
    heard = []

    def on_trial_complete(self, trial_id, result=None, error=False):
        heard.append((result, error))

    kind = type(name, (tune.search.Searcher,), {"on_trial_complete": on_trial_complete})
    feedback.tell_too_large(SearchGenerator(kind("loss", mode)), "a", map(ended_with, losses))
    assert heard == [told]
