"""The demo's sweep: ASHA and Optuna on an embedded Ray. Run as a module, with a folder to fill."""

import logging
import sys
from pathlib import Path

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler
from tune_headroom.demo import SETTINGS, SLOTS, TRIALS
from tune_headroom.demo.training import EPOCHS, train
from tune_headroom.units import MiB

SPACE = {
    "rows": tune.qrandint(20_000, 60_000, 5_000),
    "features": tune.qrandint(500, 3_000, 250),
    "gamma": tune.loguniform(0.05, 20),
    "alpha": tune.loguniform(1e-7, 1e-3),
}


def main(folder: Path) -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ray.init(
        address="local",
        num_cpus=SLOTS,
        num_gpus=0,
        object_store_memory=100 * MiB,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )
    sampler = optuna.samplers.TPESampler(n_startup_trials=TRIALS // 2, seed=0)
    results = tune.Tuner(
        train,
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=TRIALS,
            scheduler=MemoryAwareScheduler(
                ASHAScheduler(max_t=EPOCHS, grace_period=EPOCHS // 4, reduction_factor=2),
                config=SETTINGS,
            ),
            search_alg=MemoryAwareLimiter(OptunaSearch(sampler=sampler)),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(name=folder.name, storage_path=str(folder.parent), verbose=0),
    ).fit()
    if results.errors:
        sys.exit(f"{len(results.errors)} trials failed, the first with: {results.errors[0]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
