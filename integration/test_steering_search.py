"""Optuna, where the best loss lies beyond the limit."""

import pytest
from optuna import Trial
from optuna.samplers import TPESampler
from optuna.storages import InMemoryStorage
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from integration.contract_trainables import LIMIT, larger_is_better
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler
from tune_headroom.units import MiB

SPACE = {"width": tune.randint(4, 41), "depth": tune.randint(2, 21)}


def too_large(results):
    return [r for r in results if r.metrics["headroom"].get("too_large")]


def mib(result):
    return result.config["width"] * result.config["depth"]


@pytest.mark.slow
def test_few_trials_run_in_vain_and_the_best_is_near_the_limit(cluster, lab):
    searcher = OptunaSearch(sampler=TPESampler(seed=0))
    results = lab.fit(
        larger_is_better,
        SPACE,
        search_alg=MemoryAwareLimiter(searcher, 1, config=LIMIT),
        num_samples=60,
        reuse_actors=True,
    )
    fitted = [r for r in results if r not in too_large(results)]
    actor = min(r.metrics["headroom"]["host_peak"] / MiB - mib(r) for r in fitted)
    room, best = 480 - actor, mib(results.get_best_result())
    in_vain = {record["trial"] for record in lab.journal("too_large")}
    declined = [mib(r) for r in too_large(results) if r.metrics["trial_id"] not in in_vain]
    print(f"{len(in_vain)} in vain, {len(declined)} declined, best {best} of {room:.0f} MiB")
    assert len(results) == 60
    assert len(in_vain) <= 12
    assert best >= 0.88 * room
    assert min(declined) >= min(mib(r) for r in results if r.metrics["trial_id"] in in_vain)
    assert min(declined) > 0.95 * room


def define_by_run(trial):
    trial.suggest_int("width", 4, 40)
    trial.suggest_int("depth", 2, 20)


@pytest.mark.parametrize(
    "study", ["multi_objective", pytest.param("define_by_run", marks=pytest.mark.slow)]
)
def test_the_scheduler_alone_tells_optuna_of_a_constraint(cluster, lab, study):
    points = [{"width": 10, "depth": 2}, {"width": 40, "depth": 20}, {"width": 10, "depth": 3}]
    options = {"points_to_evaluate": points, "storage": InMemoryStorage()}
    if study == "multi_objective":
        searcher = OptunaSearch(SPACE, metric=["loss", "depth"], mode=["min", "min"], **options)
    else:
        searcher = OptunaSearch(define_by_run, metric="loss", mode="min", **options)
    results = lab.fit(
        larger_is_better,
        {},
        metric=None,
        mode=None,
        search_alg=ConcurrencyLimiter(searcher, 1),
        scheduler=MemoryAwareScheduler(config=LIMIT),
        num_samples=4,
        reuse_actors=True,
    )
    assert len(results) == 4
    assert not results.errors
    trials = searcher._ot_study.trials[:3]
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    if hasattr(Trial, "set_constraint"):
        assert [trial.constraints for trial in trials] == [{}, {"memory": 1.0}, {}]
