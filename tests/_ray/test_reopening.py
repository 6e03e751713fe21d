"""Each searcher hears the result of a trial that it had been told was too large."""

import pytest
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher, SearchGenerator
from ray.tune.utils import flatten_dict

from tune_headroom._ray.tune import feedback, reopening
from tune_headroom._ray.tune.memo import Memo

SPACE = {"x": tune.uniform(0, 1), "model": {"kind": tune.choice(["a", "b"])}}
LOSS = 0.125


def optuna():
    from ray.tune.search.optuna import OptunaSearch

    return OptunaSearch(), lambda s: [t.value for t in s._ot_study.trials]


def hyperopt():
    pytest.importorskip("hyperopt")
    from ray.tune.search.hyperopt import HyperOptSearch

    return HyperOptSearch(), lambda s: s._hpopt_trials.losses()


def nevergrad():
    library = pytest.importorskip("nevergrad")
    from ray.tune.search.nevergrad import NevergradSearch

    searcher = NevergradSearch(optimizer=library.optimizers.OnePlusOne)
    return searcher, lambda s: [value.mean for value in s._nevergrad_opt.archive.bytesdict.values()]


def bohb():
    pytest.importorskip("hpbandster")
    from ray.tune.search.bohb import TuneBOHB

    return TuneBOHB(), lambda s: [loss for losses in s.bohber.losses.values() for loss in losses]


class Homemade(Searcher):
    """Drops a trial from its books when it ends, as most do."""

    def __init__(self):
        super().__init__()
        self.live, self.losses = {}, []

    def set_search_properties(self, metric, mode, config, **spec):
        return True

    def suggest(self, trial_id):
        self.live[trial_id] = {"x": 0.5}
        return self.live[trial_id]

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.live.pop(trial_id)
        self.losses += [result["loss"]] if result else []


def homemade():
    return Homemade(), lambda s: s.losses


@pytest.mark.parametrize("make", [optuna, hyperopt, nevergrad, bohb, homemade])
def test_a_revived_trials_result_is_heard(make):
    (searcher, losses), complaints = make(), []
    search = SearchGenerator(ConcurrencyLimiter(searcher, 1))
    search.set_search_properties("loss", "min", SPACE)
    params = flatten_dict(search.searcher.suggest("a"))
    notes = reopening.notes_on(search, "a", Memo())
    feedback.tell_too_large(search, "a", [])
    assert LOSS not in losses(searcher)

    closed = reopening.Closed("a", params, notes)
    reopening.already_told(search, "a", closed, lambda *said: complaints.append(said))
    result = {"loss": LOSS, "training_iteration": 1, "hyperband_info": {"budget": 1}}
    search.on_trial_result("a", result)
    search.on_trial_complete("a", result)
    assert not complaints
    assert LOSS in losses(searcher)
    assert search.searcher.suggest("b"), "the revived trial still counts against the cap"
