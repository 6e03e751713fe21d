"""Lightning with loader workers, pruned by ASHA and searched by Optuna.

Usage: python lightning_asha_optuna.py [HOST_LIMIT [TRIALS]]
"""

import sys

import lightning
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from torch.utils.data import DataLoader, TensorDataset

from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler

EPOCHS = 4


class Regressor(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.lr = lr
        self.net = torch.nn.Sequential(
            torch.nn.Linear(32, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
        )

    def training_step(self, batch, index):
        features, target = batch
        loss = torch.nn.functional.mse_loss(self.net(features), target)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        tune.report({"loss": self.trainer.callback_metrics["loss"].item()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def train(config):
    features = torch.randn(4096, 32)
    data = TensorDataset(features, features.sin().sum(1, keepdim=True))
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regressor(**config), DataLoader(data, batch_size=256, num_workers=2))


def main(limit=None, trials=12):
    headroom = {"host": {"limit": limit}}
    tuner = tune.Tuner(
        train,
        param_space={"width": tune.choice([64, 256, 1024]), "lr": tune.loguniform(1e-4, 1e-1)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=int(trials),
            scheduler=MemoryAwareScheduler(ASHAScheduler(max_t=EPOCHS), config=headroom),
            search_alg=MemoryAwareLimiter(OptunaSearch(), max_concurrent=8),
        ),
    )
    print("Best config:", tuner.fit().get_best_result().config)


if __name__ == "__main__":
    main(*sys.argv[1:])
