"""Nevergrad and ASHA with `tune.run`, on a ridge regression over random features.

Usage: python nevergrad_run.py [HOST_LIMIT [TRIALS]]
"""

import sys

import nevergrad
import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.nevergrad import NevergradSearch

from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler


def train(config):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(20_000, 8))
    target = np.sin(inputs).sum(1)
    features = np.cos(inputs @ random.normal(0, 0.5, (8, config["features"])) + 1)
    for rows in (2_000, 4_000, 8_000, 16_000):
        seen = features[:rows]
        gram = seen.T @ seen + config["ridge"] * np.eye(config["features"])
        weights = np.linalg.solve(gram, seen.T @ target[:rows])
        tune.report({"loss": np.mean((features[16_000:] @ weights - target[16_000:]) ** 2)})


def main(limit=None, trials=16):
    analysis = tune.run(
        train,
        config={"features": tune.randint(300, 500), "ridge": tune.loguniform(1e-3, 10)},
        metric="loss",
        mode="min",
        num_samples=int(trials),
        reuse_actors=True,
        scheduler=MemoryAwareScheduler(ASHAScheduler(max_t=4), config={"host": {"limit": limit}}),
        search_alg=MemoryAwareLimiter(NevergradSearch(nevergrad.optimizers.TwoPointsDE), 8),
    )
    print("Best config:", analysis.best_config)


if __name__ == "__main__":
    main(*sys.argv[1:])
