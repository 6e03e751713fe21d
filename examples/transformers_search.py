"""`Trainer.hyperparameter_search` on a tiny BERT that learns whether a sequence starts high.

Usage: python transformers_search.py [HOST_LIMIT [TRIALS]]
"""

import sys
import tempfile

import torch
from ray import tune
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from tune_headroom import MemoryAwareScheduler


def new_model():
    config = BertConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return BertForSequenceClassification(config)


def sequences(count):
    rows = torch.randint(1, 64, (count, 16)).tolist()
    return [{"input_ids": row, "label": int(row[0] >= 32)} for row in rows]


def space(_):
    return {
        "learning_rate": tune.loguniform(1e-4, 1e-2),
        "per_device_train_batch_size": tune.choice([16, 32, 64]),
    }


def main(limit=None, trials=8):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, num_train_epochs=2, eval_strategy="epoch", save_strategy="no", disable_tqdm=True
        )
        trainer = Trainer(
            args=arguments,
            model_init=new_model,
            train_dataset=sequences(256),
            eval_dataset=sequences(64),
        )
        best = trainer.hyperparameter_search(
            space,
            backend="ray",
            n_trials=int(trials),
            scheduler=MemoryAwareScheduler(config={"host": {"limit": limit}}),
        )
    print("Best config:", best.hyperparameters)


if __name__ == "__main__":
    main(*sys.argv[1:])
