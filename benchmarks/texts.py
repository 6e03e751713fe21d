"""The data of the PyTorch workloads, and the time that a card takes for it. Needs no PyTorch."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

VOCABULARY = 8192
EPOCHS = 2


@dataclass(frozen=True, kw_only=True)
class Texts:
    """Every trial tags each token of the same texts, in an order of its own."""

    median_length: int
    spread: float = 0.0
    """The deviation of the logarithm of a text's length."""
    longest: int = 1024
    tags: int = 16
    count: int = 1024
    evaluated: int = 0
    """Texts of a final evaluation, which keeps its predictions on the card."""

    @cached_property
    def lengths(self) -> list[int]:
        rng, centre = random.Random(0), math.log(self.median_length)
        drawn = (round(rng.lognormvariate(centre, self.spread)) for _ in range(self.count))
        return [min(length, self.longest) for length in drawn]

    def seconds_per_token(self, config: dict[str, Any]) -> float:
        """Padding costs as much as text does."""
        rng, batch = random.Random(0), config["batch"]
        longest = [max(rng.sample(self.lengths, batch)) for _ in range(1000)]
        return epoch_seconds(config) / (self.count * sum(longest) / len(longest))


def epoch_seconds(config: dict[str, Any]) -> float:
    """Larger models take longer, by little: short trials keep a sweep within minutes."""
    return 15 + config["dim"] * config["layers"] / 1000
