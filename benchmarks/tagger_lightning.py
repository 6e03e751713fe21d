"""Trains the tagger through Lightning."""

import lightning
import torch

from benchmarks import tagger
from benchmarks.texts import EPOCHS
from benchmarks.trainables import Progress
from benchmarks.workloads import Config, Workload


class _Module(lightning.LightningModule):
    def __init__(self, workload: Workload, config: Config, progress: Progress) -> None:
        super().__init__()
        self.model = tagger.Tagger(workload, config, progress)
        self._lr, self._progress = config["lr"], progress

    def training_step(self, batch: tagger.Batch) -> torch.Tensor:
        loss = self.model(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self) -> None:
        self._progress.report(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self._lr)


def fit(workload: Workload, config: Config, progress: Progress) -> None:
    lightning.seed_everything(tagger.seed(config), verbose=False)
    rows = tagger.dataset(workload.texts)
    lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=EPOCHS,
        precision="16-mixed",
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        _Module(workload, config, progress),
        tagger.loader(rows, config, shuffle=True, num_workers=2, pin_memory=True),
    )
