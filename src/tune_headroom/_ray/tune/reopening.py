"""Lets a searcher hear the result of a trial that it has been told had ended."""

import base64
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle
from ray._private.dict import flatten_dict, unflatten_dict, unflatten_list_dict
from ray.tune.search import SearchGenerator

from tune_headroom._ray.support import searcher_chain
from tune_headroom._ray.tune.feedback import id_beneath, is_a
from tune_headroom._ray.tune.memo import Memo
from tune_headroom.faults import describe


def notes_on(search: Any, trial_id: str, memo: Memo) -> str | None:
    """What a searcher keeps under a trial's id. It drops that when the trial ends."""
    *wrappers, searcher = searcher_chain(search)
    own_id = id_beneath(wrappers, trial_id)
    if memo.told_as is not None or is_a(searcher, *_REOPENERS, "OptunaSearch"):
        return memo.searchers_notes
    notes = {
        name: books[own_id] if isinstance(books, dict) else None
        for name, books in vars(searcher).items()
        if isinstance(books, dict | set) and own_id in books
    }
    with suppress(Exception):  # They may not be picklable.
        return base64.b64encode(cloudpickle.dumps(notes)).decode() if wrappers else None
    return None


@dataclass(frozen=True)
class Closed:
    """A trial that has ended in the searcher's books."""

    id: str
    params: dict[str, Any]
    """What the searcher suggested, flattened."""
    notes: str | None


class _ShieldedSearch(SearchGenerator):
    """Searchers raise on an id that they have closed, or pass over it, so it is opened again."""

    closed: dict[str, Closed]
    complain: Callable[[str, str], None]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id in self.closed:
            self._tell(self.closed[trial_id], result, final=False)
        else:
            super().on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if trial_id not in self.closed:
            super().on_trial_complete(trial_id, result, error)
        elif result:
            self._tell(self.closed[trial_id], result, final=True)

    def _tell(self, closed: Closed, result: dict[str, Any], *, final: bool) -> None:
        *wrappers, searcher = searcher_chain(self)
        own_id = id_beneath(wrappers, closed.id)
        try:
            if is_a(searcher, "OptunaSearch"):
                if final:
                    _add_to_study(searcher, own_id, result)
            elif final or not is_a(searcher, "HyperOptSearch", "NevergradSearch", "BayesOptSearch"):
                with _reopened(searcher, own_id, closed):
                    tell = searcher.on_trial_complete if final else searcher.on_trial_result
                    tell(own_id, result)
        except Exception as error:
            name = type(searcher).__name__
            message = f"{name} refused the result of a trial that ran again ({describe(error)})."
            self.complain("searcher", f"{message} It is among Tune's results all the same.")


def already_told(
    search: Any, trial_id: str, closed: Closed, complain: Callable[[str, str], None]
) -> None:
    """The searcher has heard that a trial ended, which runs again as `trial_id`."""
    if type(search) is SearchGenerator:
        search.__class__ = _ShieldedSearch
        vars(search).update(closed={}, complain=complain)
    if isinstance(search, _ShieldedSearch):
        search.closed[trial_id] = closed


@contextmanager
def _reopened(searcher: Any, own_id: str, closed: Closed) -> Iterator[None]:
    """Only for one call, since searchers count their open trials against a cap."""
    notes = pickle.loads(base64.b64decode(closed.notes)) if closed.notes else {}
    for name, reopen in _REOPENERS.items():
        notes = reopen(searcher, closed.params) if is_a(searcher, name) else notes
    for name, note in notes.items():
        books = getattr(searcher, name)
        books.update({own_id: note} if isinstance(books, dict) else {own_id})
    try:
        yield
    finally:
        for books in (getattr(searcher, name) for name in notes):
            books.pop(own_id, None) if isinstance(books, dict) else books.discard(own_id)


def _reopen_hyperopt(searcher: Any, params: dict[str, Any]) -> dict[str, Any]:
    from hyperopt.fmin import generate_trial

    point, trials = unflatten_list_dict(params), searcher._hpopt_trials
    searcher._convert_categories_to_indices(point)
    values = {
        k: v
        for k, v in flatten_dict(point, flatten_list=True).items()
        if k in searcher.domain.params
    }
    [number] = trials.new_trial_ids(1)
    document = generate_trial(number, values)
    trials.insert_trial_docs([document])
    trials.refresh()
    return {"_live_trial_mapping": (number, document)}


def _reopen_nevergrad(searcher: Any, params: dict[str, Any]) -> dict[str, Any]:
    candidate = searcher._nevergrad_opt.parametrization.spawn_child()
    if isinstance(candidate.value, dict):
        nested = unflatten_dict(params)
        candidate.value = {k: params[k] if k in params else nested[k] for k in candidate.value}
    elif searcher._parameters:
        candidate.value = [params[name] for name in searcher._parameters]
    else:
        candidate.value = ((), unflatten_dict(params))
    return {"_live_trial_mapping": candidate}


def _reopen_bayesopt(searcher: Any, params: dict[str, Any]) -> dict[str, Any]:
    """It takes each point once, and may have been told a stand-in loss for this one."""
    beside = {name: math.nextafter(params[name], math.inf) for name in searcher._space}
    return {"_live_trial_mapping": beside}


_REOPENERS: dict[str, Callable[[Any, dict[str, Any]], dict[str, Any]]] = {
    "HyperOptSearch": _reopen_hyperopt,
    "NevergradSearch": _reopen_nevergrad,
    "BayesOptSearch": _reopen_bayesopt,
    "TuneBOHB": lambda searcher, params: {"trial_to_params": params, "running": None},
}
"""These need no notes, and so also hear of a trial that failed before the plugin was added."""


def _add_to_study(searcher: Any, old_id: str, result: dict[str, Any]) -> None:
    """A study's finished trials cannot change, so the result goes in as a new one."""
    import optuna

    old = searcher._ot_trials.get(old_id)
    metrics = searcher.metric if isinstance(searcher.metric, list) else [searcher.metric]
    values = [result.get(metric, math.nan) for metric in metrics]
    if old is not None and not any(map(math.isnan, values)):
        searcher._ot_study.add_trial(
            optuna.create_trial(params=old.params, distributions=old.distributions, values=values)
        )
