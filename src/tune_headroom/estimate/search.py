"""Finds the few sets of columns, and their rough exponents, that could explain the values.

Taking a trial offset from the values makes a product of powers linear in logarithms. So a beam
search can score every one-column extension in closed form, over a grid of offsets and noises.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tune_headroom.estimate.distribution import Floats
from tune_headroom.estimate.laws import Data
from tune_headroom.estimate.space import Column, Kind

# A coefficient's prior, given that its column matters: (probability, mean, deviation) each.
_PRIORS: dict[Kind, list[tuple[float, float, float]]] = {
    "guess": [(0.85, 1.0, 0.02), (0.15, 0.8, 0.5)],
    "count": [(0.55, 1.0, 0.02), (0.1, 2.0, 0.03), (0.35, 0.4, 0.8)],
    "ratio": [(0.3, 1.0, 0.02), (0.7, 0.0, 0.5)],
    "linear": [(1.0, 0.2, 1.0)],
    "level": [(1.0, 0.0, 0.6)],
    "word": [(1.0, 0.0, 0.6)],
    "present": [(1.0, 0.1, 0.6)],
}
_OFFSETS = np.array([0.0, 0.35, 0.6, 0.78, 0.9, 0.97])
_NOISES = np.array([0.025, 0.07, 0.2, 0.6])
_BEAM = 10
_MAX_TERMS = 10
_HOPELESS = 5.0


class Terms(NamedTuple):
    """Every way in which a column can enter the product, as parallel arrays."""

    column: np.ndarray
    chance: Floats
    log_odds: Floats
    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Terms":
        rows = [
            (index, column.chance * share, column.chance, mean, deviation)
            for index, column in enumerate(columns)
            for share, mean, deviation in _PRIORS[column.kind]
        ]
        index, chance, total, mean, deviation = np.array(rows).reshape(-1, 5).T
        return cls(index.astype(int), chance, np.log(chance / (1 - total)), mean, deviation**2)


@dataclass(frozen=True)
class Candidate:
    terms: tuple[int, ...]
    score: float
    offset: float
    """As a share of the smallest value."""
    noise: float
    extensions: Floats
    """The log odds of adding each term."""


def search(data: Data, terms: Terms) -> list[Candidate]:
    """Candidates, best first."""
    count, width = data.x.shape
    values = np.exp(data.logs)
    offset = np.repeat(_OFFSETS, len(_NOISES))
    noise = np.tile(_NOISES, len(_OFFSETS))
    variance = noise[:, None] ** 2 + data.extra_variance
    excess = values - offset[:, None]
    weight = (excess / values) ** 2 / variance
    total = weight.sum(axis=1)

    table = np.empty((len(offset), count, width + 1))
    table[:, :, :width] = data.x
    table[:, :, width] = np.log(excess)
    table -= weight[:, None, :] @ table / total[:, None, None]
    gram = (table * weight[:, :, None]).transpose(0, 2, 1) @ table

    # One row for each member of the beam, then one for each point of the grid.
    fit = gram[:, width, width] + np.log(variance).sum(axis=1) + np.log(total)
    score = (np.log((1 - offset) / np.sqrt(noise)) - fit / 2)[None]
    pull = gram[None, :, width, :width]
    energy = np.einsum("gii->gi", gram)[None, :, :width]
    factors = np.empty((1, len(offset), 0, width))
    beam: list[tuple[int, ...]] = [()]
    found: list[Candidate] = []
    best = -np.inf
    while True:
        p, e = pull[:, :, terms.column], energy[:, :, terms.column]
        left = p - terms.mean * e
        shrink = 1 + terms.variance * e
        gain = terms.mean * (p + left) + terms.variance * left**2 / shrink - np.log(shrink)
        extended = score[:, :, None] + gain / 2 + terms.log_odds
        own, children = _log_sum(score), _log_sum(extended)
        for row, (chosen, point) in enumerate(zip(beam, score.argmax(axis=1), strict=True)):
            for term in chosen:
                children[row, terms.column == terms.column[term]] = -np.inf
            odds = children[row] - own[row]
            found.append(Candidate(chosen, own[row], offset[point], noise[point], odds))
        best = max(best, own.max())
        picks = _best_distinct(children, beam)
        if not picks or len(beam[0]) == _MAX_TERMS or children.max() < best - _HOPELESS:
            return sorted(found, key=lambda candidate: -candidate.score)

        beam = list(picks)
        parent, added = np.array(list(picks.values())).T
        column = terms.column[added]
        cross = gram[:, column, :width].transpose(1, 0, 2)
        cross = cross - (factors[parent, :, :, column][:, :, None, :] @ factors[parent])[:, :, 0]
        share = terms.variance[added, None] / shrink[parent, :, added]
        coefficient = terms.mean[added, None] + share * left[parent, :, added]
        factor = cross * np.sqrt(share)[:, :, None]
        score = extended[parent, :, added]
        pull = pull[parent] - cross * coefficient[:, :, None]
        energy = np.maximum(energy[parent] - factor**2, 0)
        factors = np.concatenate([factors[parent], factor[:, :, None]], axis=2)


def _best_distinct(
    scores: Floats, beam: list[tuple[int, ...]]
) -> dict[tuple[int, ...], tuple[int, int]]:
    """The best extended sets of terms, each with its parent's row and the term added."""
    picks: dict[tuple[int, ...], tuple[int, int]] = {}
    for flat in np.argsort(-scores, axis=None)[: _BEAM * _MAX_TERMS].tolist():
        row, term = divmod(flat, scores.shape[1])
        if len(picks) == _BEAM or scores[row, term] == -np.inf:
            break
        picks.setdefault(tuple(sorted((*beam[row], term))), (row, term))
    return picks


def _log_sum(scores: Floats) -> Floats:
    """Sums over the grid. SciPy's logsumexp costs more than the rest of a step at this size."""
    top = scores.max(axis=1)
    return np.asarray(top + np.log(np.exp(np.maximum(scores - top[:, None], -50)).sum(axis=1)))
