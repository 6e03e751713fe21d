"""Ray Train inside Tune. Each trial is charged for the controller and workers that it starts.

Usage: python ray_train.py [HOST_LIMIT [TRIALS]]
"""

import sys

import ray.train
from ray import tune
from ray.train.torch import TorchTrainer, prepare_model
from ray.tune.integration.ray_train import TuneReportCallback

from tune_headroom import MemoryAwareScheduler


def train_on_worker(config):
    import torch

    features = torch.randn(1024, 32)
    target = features.sum(1, keepdim=True)
    model = prepare_model(torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    for _ in range(2):
        for _ in range(50):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(features), target)
            loss.backward()
            optimizer.step()
        ray.train.report({"loss": loss.item()})


def trial(config):
    TorchTrainer(
        train_on_worker,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            name=f"train-{tune.get_context().get_trial_id()}", callbacks=[TuneReportCallback()]
        ),
    ).fit()


def main(limit=None, trials=4):
    tuner = tune.Tuner(
        # The trial's own actor takes next to no CPU, so that its workers can have them.
        tune.with_resources(trial, {"cpu": 0.01}),
        param_space={"lr": tune.loguniform(1e-3, 1e-1)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=int(trials),
            scheduler=MemoryAwareScheduler(config={"host": {"limit": limit}}),
        ),
    )
    print("Best config:", tuner.fit().get_best_result().config)


if __name__ == "__main__":
    main(*sys.argv[1:])
