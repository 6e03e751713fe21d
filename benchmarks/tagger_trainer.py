"""Trains the tagger through the `Trainer` of Transformers."""

import tempfile
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from benchmarks import tagger
from benchmarks.texts import EPOCHS
from benchmarks.trainables import Progress
from benchmarks.workloads import Config, Workload


class _Report(TrainerCallback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self._progress.report(logs["loss"])


def fit(workload: Workload, config: Config, progress: Progress) -> None:
    set_seed(seed := tagger.seed(config))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            seed=seed,
            num_train_epochs=EPOCHS,
            learning_rate=config["lr"],
            per_device_train_batch_size=config["batch"],
            fp16=True,
            gradient_accumulation_steps=2,
            dataloader_num_workers=2,
            logging_strategy="epoch",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(
            tagger.Tagger(workload, config, progress),
            arguments,
            data_collator=tagger.pad,
            train_dataset=tagger.dataset(workload.texts),
            callbacks=[_Report(progress)],
        ).train()
