"""Every scheduler and searcher: the same search as stock Tune's, and whole when memory is short."""

import random
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater
from ray.tune.search.optuna import OptunaSearch

from integration.contract_trainables import LIMIT, resumable
from integration.lab import Lab
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler

GRID = {"x": tune.grid_search([3.0, 1.0, 4.0, 2.0])}
RANGE = {"x": tune.uniform(1, 9)}


def stock_limiter(searcher, cap, batch=False):
    if isinstance(searcher, BasicVariantGenerator):
        searcher.max_concurrent = cap
        return searcher
    return ConcurrencyLimiter(searcher, cap, batch)


def optuna():
    from optuna.samplers import TPESampler

    return OptunaSearch(sampler=TPESampler(seed=0, n_startup_trials=2))


def hyperopt():
    searcher = import_module("ray.tune.search.hyperopt").HyperOptSearch
    return searcher(n_initial_points=2, random_state_seed=0)


def nevergrad():
    searcher = import_module("ray.tune.search.nevergrad").NevergradSearch
    np.random.seed(0)  # It takes its own seed from here, and so does its import.
    return searcher(optimizer=import_module("nevergrad").optimizers.OnePlusOne)


def bayesopt():
    searcher = import_module("ray.tune.search.bayesopt").BayesOptSearch
    return searcher(random_search_steps=3, random_state=0, patience=100, skip_duplicate=False)


def bohb():
    # Its model would see results in the order in which they happen to come.
    return import_module("ray.tune.search.bohb").TuneBOHB(
        seed=0, bohb_config={"random_fraction": 1}
    )


def pbt(**options):
    return schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {**config, "x": config["x"] * 0.9},
        **options,
    )


def second_cpu_after_a_step(controller, trial, result, scheduler):
    return tune.PlacementGroupFactory([{"CPU": 2}]) if trial.config["x"] == 1.0 else None


@dataclass
class Case:
    """`searcher` is handed a limiter, ours or Ray's, and how many trials may run at once."""

    scheduler: object = lambda: None
    searcher: object = None
    space: dict = field(default_factory=lambda: GRID)
    samples: int = 1
    steps: int = 4
    synchronous: bool = False
    """Its decisions do not depend on the order of trials, and it needs them all at once."""
    heavy: dict = field(default_factory=lambda: {"heavy_place": 2})
    too_large: int = 1
    reuse: bool = True

    @property
    def trials(self):
        return self.samples if self.space is RANGE else len(self.space["x"]["grid_search"])

    def fit(self, lab, limiter, scheduler, cap, cpus=1, **settings):
        random.seed(0)
        np.random.seed(0)
        options = {"search_alg": self.searcher(limiter, cap)} if self.searcher else {}
        if not options and not self.synchronous:
            options = {"max_concurrent_trials": cap}
        return lab.fit(
            tune.with_resources(resumable, {"cpu": cpus}),
            {**self.space, "steps": self.steps, **settings},
            num_samples=self.samples,
            reuse_actors=self.reuse,
            scheduler=scheduler,
            **options,
        )


def searching(searcher, samples=6, **options):
    return Case(searcher=searcher, space=RANGE, samples=samples, steps=2, **options)


def limited(make, **options):
    return searching(lambda limiter, cap: limiter(make(), cap), **options)


def hyperband(kind=schedulers.HyperBandScheduler):
    return kind(max_t=4, reduction_factor=2)


CASES = {
    "fifo": Case(schedulers.FIFOScheduler),
    "asha": Case(lambda: schedulers.ASHAScheduler(max_t=4, reduction_factor=2)),
    "median": Case(
        lambda: schedulers.MedianStoppingRule(
            "training_iteration", grace_period=1, min_samples_required=1
        )
    ),
    # Its brackets hold 3, 3 and 4 trials. The best of the last is too large after a halving.
    "hyperband": Case(
        hyperband,
        space={"x": tune.grid_search([5.0, 6.0, 7.0, 8.0, 9.0, 9.5, 3.0, 1.0, 4.0, 2.0])},
        synchronous=True,
        heavy={"heavy_x": 1.0, "heavy_step": 2},
    ),
    "bohb": Case(
        lambda: hyperband(schedulers.HyperBandForBOHB),
        lambda limiter, cap: limiter(bohb(), 8),
        RANGE,
        samples=4,
        synchronous=True,
    ),
    "pbt_synchronous": Case(
        lambda: pbt(synch=True), synchronous=True, heavy={"heavy_place": 3, "heavy_step": 2}
    ),
    "pbt": Case(pbt, synchronous=True),
    "resource_changing": Case(
        lambda: schedulers.ResourceChangingScheduler(None, second_cpu_after_a_step),
        space={"x": tune.grid_search([3.0, 1.0, 4.0])},
        steps=2,
        reuse=False,
    ),
    "random": limited(lambda: BasicVariantGenerator(random_state=0)),
    "grid": Case(searcher=lambda limiter, cap: limiter(BasicVariantGenerator(), cap)),
    "optuna": limited(optuna),
    "hyperopt": limited(hyperopt),
    "nevergrad": limited(nevergrad),
    "bayesopt": limited(bayesopt),
    "repeater": limited(lambda: Repeater(optuna(), 2), too_large=2, samples=8),
    "stock_limiter_inside": searching(lambda ours, cap: ours(ConcurrencyLimiter(optuna(), cap), 8)),
    "stock_limiter_outside": searching(
        lambda ours, cap: ConcurrencyLimiter(ours(optuna(), 8), cap)
    ),
    "batch": searching(lambda limiter, cap: limiter(optuna(), 3, True)),
}


def cases(*, in_ci, without=()):
    return [
        pytest.param(case, id=name, marks=() if name in in_ci else pytest.mark.slow)
        for name, case in CASES.items()
        if name not in without
    ]


def reported(results):
    """For each trial in the order drawn, its config and its loss at every report."""
    columns = ["training_iteration", "config/x", "loss"]
    return [result.metrics_dataframe[columns].values.tolist() for result in results]


def new_lab(folder):
    folder.mkdir()
    return Lab(folder)


# Asynchronous PBT has no fixed order: it copies whichever trial happens to be ahead.
@pytest.mark.parametrize("case", cases(in_ci={"asha", "optuna"}, without={"pbt"}))
def test_with_plenty_of_memory_the_search_equals_stock_tunes(case, cluster, tmp_path):
    stock, ours = new_lab(tmp_path / "stock"), new_lab(tmp_path / "ours")
    limiter = stock_limiter
    if case in (CASES["stock_limiter_inside"], CASES["stock_limiter_outside"]):
        limiter = lambda searcher, cap: searcher  # noqa: E731
    # Trials that ask for the whole cluster take turns in one actor.
    cpus = 8 if case.reuse else 1
    expected = case.fit(stock, limiter, case.scheduler(), 1, cpus)
    scheduler = case.scheduler()
    scheduler = scheduler and MemoryAwareScheduler(scheduler)
    results = case.fit(ours, MemoryAwareLimiter, scheduler, 1, cpus)
    assert ours.journal("admit")
    assert not expected.errors
    assert len(results) == case.trials
    assert reported(results) == reported(expected)


@pytest.mark.parametrize("case", cases(in_ci={"hyperband", "optuna"}))
def test_with_little_memory_and_a_member_too_large_the_sweep_ends_whole(case, cluster, lab):
    scheduler = case.scheduler()
    results = case.fit(
        lab,
        lambda *arguments: MemoryAwareLimiter(*arguments, config=LIMIT),
        scheduler and MemoryAwareScheduler(scheduler, config=LIMIT),
        4,
        mib=60,
        seconds=0.1,
        **case.heavy,
    )
    assert len(results) == len(lab.journal("finish")) == case.trials
    assert not results.errors
    too_large = [r for r in results if r.metrics["headroom"].get("too_large")]
    assert len(too_large) == case.too_large
    best = results.get_best_result()
    assert best not in too_large
    assert best.metrics["step"] == case.steps
    assert lab.journal("wait") or lab.journal("hold")


def test_a_limiter_without_a_cap_takes_max_concurrent_trials(cluster, lab):
    results = lab.fit(
        resumable,
        {**RANGE, "steps": 2, "seconds": 0.3},
        num_samples=5,
        search_alg=MemoryAwareLimiter(optuna()),
        max_concurrent_trials=2,
        reuse_actors=True,
    )
    assert [r.metrics["step"] for r in results] == [2] * 5
    assert len({record["pid"] for record in lab.events("start")}) == 2
