"""Before the first trial: is the trainable, or a value in its configs, too large to ship?"""

from tune_headroom._ray.experiment import SHIPPING_FAILS_AT, SHIPPING_WARNS_AT, Experiment
from tune_headroom.diagnostics.captures import Captures, Scale, largest
from tune_headroom.errors import TooLargeToShipError
from tune_headroom.units import KiB, format_bytes

_ACTOR_WRAPPER = 32 * KiB


def on_trainable(experiment: Experiment) -> str | None:
    """Raises where Ray would, since Tune buries Ray's own error under another."""
    name, size = experiment.trainable_name, experiment.pickled_size()
    if size < SHIPPING_WARNS_AT:
        return None
    captures = Captures(name, largest(Scale(shipped=True).weigh(name, experiment.trainable())[1]))
    limit = format_bytes(SHIPPING_FAILS_AT)
    if size + _ACTOR_WRAPPER >= SHIPPING_FAILS_AT:
        raise TooLargeToShipError(
            f"{name} is too large to ship: it pickles to {format_bytes(size)}, and Ray's limit is "
            f"{limit}. It captures:\n{captures}"
        )
    return (
        f"{name} pickles to {format_bytes(size)}, which every trial loads, and Ray refuses at "
        f"{limit}. It captures:\n{captures}"
    )


def on_param_space(experiment: Experiment) -> str | None:
    _, found = Scale(shipped=True, sample=200).weigh("param_space", experiment.space_values())
    if sum(capture.bytes for capture in found) < SHIPPING_WARNS_AT:
        return None
    captures = Captures(experiment.trainable_name, largest(found))
    return f"param_space holds large values, which are copied for every trial:\n{captures}"
