"""How many trials to advise for one card. Memory alone would allow more than it can compute."""

import math

_MOST = 8
"""Processes take turns on a card, and so many leave it no idle time."""


def worth_trying(at_present: int, *bounds: float) -> int:
    """One doubling at a time, since sharing can also make a card slower."""
    return max(int(min(2 * at_present, max(_MOST, at_present), *bounds)), 1)


def fraction_for(trials: int) -> float:
    return math.floor(1000 / trials) / 1000
