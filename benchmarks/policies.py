"""How each policy sets up Tune for a workload."""

import math
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator

from benchmarks.runs import OURS, Run
from benchmarks.survive_kills import survive_kills
from benchmarks.trainables import Training, hold_memory, train
from benchmarks.workloads import WORKLOADS, Config, LogUniform, Workload
from tune_headroom.units import MiB

_TRAINING_MODULES = {
    "xgboost": "boosting",
    "pytorch": "tagger",
    "lightning": "tagger_lightning",
    "trainer": "tagger_trainer",
}


def prepare_tuner(run: Run, *, storage: Path, log: Path) -> dict[str, Any]:
    """Import and patch what the policy needs, and return the arguments of its `Tuner`."""
    workload = WORKLOADS[run.workload]
    retrying = run.policy not in ("stock", *OURS)
    if retrying:
        survive_kills()
    return {
        "trainable": tune.with_resources(
            partial(train, workload_name=workload.name, log=log, fit=_training(workload)),
            _resources(run, workload),
        ),
        "param_space": {
            name: tune.loguniform(*domain)
            if isinstance(domain, LogUniform)
            else tune.choice(list(domain))
            for name, domain in workload.space.items()
        },
        "tune_config": tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=run.trials,
            scheduler=_scheduler(run, workload),
            reuse_actors=workload.reuse_actors,
            **_search(run, workload),
        ),
        "run_config": tune.RunConfig(
            name="experiment",
            storage_path=str(storage),
            failure_config=tune.FailureConfig(max_failures=-1 if retrying else 0),
            verbose=0,
        ),
    }


def _training(workload: Workload) -> Training:
    if workload.trainable == "synthetic":
        return hold_memory
    return import_module(f"benchmarks.{_TRAINING_MODULES[workload.trainable]}").fit


def _resources(run: Run, workload: Workload) -> Any:
    if workload.pool == "gpu":
        # Rounded down to Ray's precision, so that exactly that many trials share the card.
        return {"cpu": 1, "gpu": math.floor(10_000 / (run.cap or workload.cpus)) / 10_000}
    if run.policy != "oracle":
        return {"cpu": 1}

    def true_peak(config: Config) -> tune.PlacementGroupFactory:
        peak = math.ceil(WORKLOADS[run.workload].peak_mib(config)) * MiB
        return tune.PlacementGroupFactory([{"CPU": 1, "memory": peak}])

    return true_peak


def _search(run: Run, workload: Workload) -> dict[str, Any]:
    configs = workload.configs(run.seed, run.trials)
    cap = run.cap if workload.pool == "host" else None
    if not workload.rungs:
        searcher = BasicVariantGenerator(points_to_evaluate=configs, max_concurrent=cap or 0)
        return {"search_alg": searcher}

    from ray.tune.search.optuna import OptunaSearch

    # Optuna's own draws would depend on the order of results, and so differ between policies.
    # Without any limit Tune would start its trials one at a time.
    return {
        "search_alg": OptunaSearch(points_to_evaluate=configs, seed=run.seed),
        "max_concurrent_trials": cap or workload.cpus,
    }


def _scheduler(run: Run, workload: Workload) -> Any:
    inner = None
    if workload.rungs:
        steps = len(workload.steps(workload.configs(run.seed)[0]))
        inner = ASHAScheduler(grace_period=workload.rungs[0], max_t=steps, reduction_factor=2)
    if run.policy not in OURS:
        return inner

    from tune_headroom import MemoryAwareScheduler

    return MemoryAwareScheduler(
        inner, config={"fork": run.policy != "unforked", "warm_start": False}
    )
