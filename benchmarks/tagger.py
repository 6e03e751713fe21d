"""A transformer that tags tokens, and its ordinary training loop."""

import os
import random
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.texts import EPOCHS, VOCABULARY, Texts
from benchmarks.trainables import Progress
from benchmarks.workloads import Config, Workload
from integration.fakegpu import cuda

Batch = dict[str, torch.Tensor]
_PADDING = 0


class Tagger(nn.Module):
    def __init__(self, workload: Workload, config: Config, progress: Progress) -> None:
        super().__init__()
        dim, texts = config["dim"], workload.texts
        layer = nn.TransformerEncoderLayer(dim, dim // 64, 4 * dim, batch_first=True)
        self.words = nn.Embedding(VOCABULARY, dim, padding_idx=_PADDING)
        self.places = nn.Embedding(texts.longest, dim)
        self.encoder = nn.TransformerEncoder(layer, config["layers"], enable_nested_tensor=False)
        self.head = nn.Linear(dim, texts.tags)
        self._seconds_per_token = texts.seconds_per_token(config)
        self._share, self._progress = workload.card_share, progress

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> Batch:
        embedded = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        logits = self.head(self.encoder(embedded, src_key_padding_mask=tokens == _PADDING))
        outputs = {"logits": logits}
        if labels is not None:
            outputs["loss"] = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        # A whole step's time passes here, while its activations are alive.
        seconds = self._seconds_per_token * tokens.numel() / (1 if self.training else 3)
        if "FAKEGPU_DIR" in os.environ:
            cuda.work(seconds, self._share)
        else:
            time.sleep(seconds)
        self._progress.worked(seconds)
        return outputs


def seed(config: Config) -> int:
    """Each trial shuffles in its own way, and in the same way when it is retried."""
    return random.Random(repr(config["lr"])).getrandbits(31)


def dataset(texts: Texts) -> list[Batch]:
    return [
        {"tokens": torch.randint(1, VOCABULARY, (n,)), "labels": torch.randint(texts.tags, (n,))}
        for n in texts.lengths
    ]


def pad(rows: list[Batch]) -> Batch:
    return {
        name: nn.utils.rnn.pad_sequence([row[name] for row in rows], True, padding)
        for name, padding in {"tokens": _PADDING, "labels": -100}.items()
    }


def loader(rows: list[Batch], config: Config, **options: Any) -> DataLoader:
    return DataLoader(rows, config["batch"], collate_fn=pad, **options)


def fit(workload: Workload, config: Config, progress: Progress) -> None:
    torch.manual_seed(seed(config))
    rows, evaluated = dataset(workload.texts), workload.texts.evaluated
    model = Tagger(workload, config, progress).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    for epoch in range(1, EPOCHS + 1):
        for batch in loader(rows, config, shuffle=True):
            loss = model(batch["tokens"].cuda(), batch["labels"].cuda())["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == EPOCHS and evaluated:
            loss = _error_rate(model, loader(rows[:evaluated], config))
        progress.report(loss.item())


@torch.no_grad()
def _error_rate(model: Tagger, batches: DataLoader) -> torch.Tensor:
    model.eval()
    predictions, labels = [], []
    for batch in batches:
        predictions.append(model(batch["tokens"].cuda())["logits"].flatten(0, 1))
        labels.append(batch["labels"].cuda().flatten())
    return (torch.cat(predictions).argmax(-1) != torch.cat(labels)).float().mean()
