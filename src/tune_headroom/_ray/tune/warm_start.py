"""Picks the earlier sweep from which this one takes its first guesses."""

import hashlib
import json
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search.sample import Categorical, Domain

from tune_headroom._ray.support import argument_of_run
from tune_headroom.core.first_guesses import FirstGuesses
from tune_headroom.core.policy import Policy
from tune_headroom.estimate import flatten
from tune_headroom.journal import earlier, files
from tune_headroom.journal.recorder import lessons


def identity_of(first: Trial) -> str:
    """The same for sweeps of one trainable over one space. A searcher's own counts by its keys."""
    space = _described(argument_of_run("config") or {})
    described = [first.trainable_name, flatten(space), sorted(map(str, first.config))]
    return hashlib.blake2s(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]


def _described(space: Any) -> Any:
    if isinstance(space, Mapping):
        return {key: _described(value) for key, value in space.items()}
    if isinstance(space, Categorical):
        return space.categories
    if isinstance(space, Domain):
        sampler = space.get_sampler()
        return [space, sampler, vars(sampler).get("sampler")]
    return space


def guesses_from(records: Iterable[files.Record], policy: Policy) -> FirstGuesses:
    return FirstGuesses(list(lessons(files.last_sweep(records), "earlier")), policy)


def latest_match(
    identity: str, filesystem: Any, own_journal: str, policy: Policy
) -> tuple[str, FirstGuesses] | None:
    """With its experiment's name. One that is damaged, or measured nothing, is passed over."""
    for folder in earlier.experiments_like(identity, filesystem, own_journal):
        with suppress(OSError, KeyError, TypeError, ValueError, AttributeError):
            if guesses := guesses_from(earlier.records_in(filesystem, folder, own_journal), policy):
                return posixpath.basename(folder), guesses
    return None
