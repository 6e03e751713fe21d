"""What a trial will need, learned from its config."""

from tune_headroom.estimate.distribution import Estimate
from tune_headroom.estimate.features import Settings, flatten
from tune_headroom.estimate.learned import LearnedEstimator

__all__ = ["Estimate", "LearnedEstimator", "Settings", "flatten"]
