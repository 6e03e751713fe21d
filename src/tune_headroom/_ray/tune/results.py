"""Reads and marks Tune's record of a trial's results."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ray.air.constants import TRAINING_ITERATION
from ray.tune.experiment import Trial
from ray.tune.result import DONE

from tune_headroom._ray.tune.trainable import figures_key

MARKS = ("too_large", "crowded_out")
"""Among our figures, of a trial that has ended for want of room."""


def forget_metrics(trial: Trial) -> None:
    """Tune picks the best trial from these."""
    trial.run_metadata.metric_analysis, trial.run_metadata.metric_n_steps = {}, {}


def last_iteration(trial: Trial) -> int | None:
    """None before its first report. A trainable that numbers them itself may begin at 0."""
    return trial.run_metadata.last_result.get(TRAINING_ITERATION)


def saved_iteration(trial: Trial) -> int | None:
    saved = trial.latest_checkpoint_result
    return saved.metrics.get(TRAINING_ITERATION) if saved else None


def figures_of(trial: Trial) -> dict[str, Any]:
    last = trial.run_metadata.last_result
    figures: dict[str, Any] = last.setdefault(figures_key(last), {})
    return figures


def mark_unfit(
    trial: Trial, figures: dict[str, Any], error: Exception | None, objectives: Iterable[str]
) -> None:
    """Its objective is blanked, since Tune's tables rank trials by their last results."""
    metadata = trial.run_metadata
    if error is not None:
        # With the file on its record, Tune would call it "terminated successfully after retrying".
        failures = metadata.num_failures
        trial.handle_error(error)  # type: ignore[arg-type]
        metadata.num_failures = failures
    metadata.error_filename = metadata.pickled_error_filename = None
    last = {**metadata.last_result, "trial_id": trial.trial_id, "config": trial.config, DONE: True}
    last[figures_key(last)] = {**last.get(figures_key(last), {}), **figures}
    blanked = {name: value for name in objectives for value in _blank(last, name)}
    last[figures_key(last)] |= {"last": blanked} if blanked else {}
    metadata.last_result = last
    forget_metrics(trial)
    metadata.invalidate_cache()


def unmark(trial: Trial) -> None:
    figures, last = figures_of(trial), trial.run_metadata.last_result
    for name, value in figures.pop("last", {}).items():
        _replace(last, name, value)
    for name in (*MARKS, "reason"):
        figures.pop(name, None)


def _blank(result: dict[str, Any], name: str) -> list[Any]:
    with suppress(KeyError, TypeError, ValueError):
        return [_replace(result, name, math.nan)]
    return []


def _replace(result: dict[str, Any], name: str, value: Any) -> Any:
    """Gives what was there. `name` may be a path into nested results, which are not changed."""
    if name in result:
        old, result[name] = result[name], value
        return old
    outer, inner = name.split("/", 1)
    result[outer] = {**result[outer]}
    return _replace(result[outer], inner, value)
