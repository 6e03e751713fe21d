"""The demo's trainable. It knows nothing of tune-headroom."""

from typing import Any

import numpy as np
from ray import tune
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import SGDClassifier

EPOCHS = 8
_VALIDATION_ROWS = 2000


def ripples(rows: int, seed: int) -> tuple[Any, Any]:
    """Points in a cube, labelled by waves that no linear model can follow."""
    points = np.random.default_rng(seed).uniform(-1, 1, (rows, 4)).astype(np.float32)
    waves = np.sin(4 * points[:, 0] * points[:, 1]) + np.cos(4 * points[:, 2] + 2 * points[:, 3])
    return points, waves > 0


def train(config: dict[str, Any]) -> None:
    """A linear model on random Fourier features, which take `rows` x `features` x 4 bytes."""
    points, labels = ripples(config["rows"], seed=0)
    held_out, answers = ripples(_VALIDATION_ROWS, seed=1)
    kernel = RBFSampler(n_components=config["features"], gamma=config["gamma"], random_state=0)
    features, held_out = kernel.fit_transform(points), kernel.transform(held_out)
    model = SGDClassifier(alpha=config["alpha"], average=True, random_state=0)
    for _ in range(EPOCHS):
        model.partial_fit(features, labels, classes=[False, True])
        tune.report({"accuracy": model.score(held_out, answers)})
