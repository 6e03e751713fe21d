"""Holding trials back leaves the search as the user set it up."""

import pytest
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from integration import trainables
from integration.lab import finished
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler

THREE_FIT = {"host": {"limit": "850MiB"}}
SPACE = {"mib": 200, "x": tune.uniform(1, 2), "seconds": 0.2}


class Counting(OptunaSearch):
    outstanding = most_outstanding = 0

    def suggest(self, trial_id):
        self.outstanding += 1
        self.most_outstanding = max(self.most_outstanding, self.outstanding)
        return super().suggest(trial_id)

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.outstanding -= 1
        super().on_trial_complete(trial_id, result, error)


@pytest.mark.parametrize(
    "limiter", [ConcurrencyLimiter, pytest.param(MemoryAwareLimiter, marks=pytest.mark.slow)]
)
def test_a_learning_searcher_is_asked_only_just_before_there_is_room(lab, cluster, limiter):
    searcher = Counting()
    results = lab.fit(
        trainables.Steady,
        SPACE,
        num_samples=12,
        search_alg=limiter(searcher, 16),
        # Without a hint the first wave is a guess, and so is the number of actors that it leaves.
        scheduler=MemoryAwareScheduler(config={"host": {**THREE_FIT["host"], "hint": "230MiB"}}),
        reuse_actors=True,
        run={"checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=False)},
    )
    assert finished(results) == 12
    assert 3 <= searcher.most_outstanding <= 7
    # Each of three actors may give way twice: to a held trial, and until its memory is trusted.
    assert len({record["pid"] for record in lab.events("start")}) <= 9


def test_an_endless_search_ends_with_its_time_budget(lab, cluster):
    results = lab.fit(
        trainables.steady,
        SPACE,
        num_samples=-1,
        time_budget_s=10,
        search_alg=MemoryAwareLimiter(OptunaSearch(), config=THREE_FIT),
        max_concurrent_trials=2,
        reuse_actors=True,
    )
    assert not results.errors
    assert 0 < finished(results) >= len(results) - 2
    assert lab.most_at_once <= 2


def test_a_sweep_starts_from_what_an_earlier_one_learned(lab, cluster, tmp_path_factory):
    earlier = type(lab)(tmp_path_factory.mktemp("earlier"))
    space = {"mib": 300, "steps": 3, "seconds": 0.1}
    earlier.fit(trainables.steady, space, scheduler=MemoryAwareScheduler())
    [peak] = (end["peaks"]["host"] for end in earlier.journal("end"))

    scheduler = MemoryAwareScheduler(config={"warm_start": str(earlier.experiment)})
    lab.fit(trainables.steady, space, scheduler=scheduler)
    assert earlier.journal("admit")[0]["expected"] is None
    assert lab.journal("admit")[0]["expected"] == pytest.approx(peak, rel=0.05)
