"""Reads the errors with which trials fail."""

import json
import re
from dataclasses import asdict

from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from tune_headroom.core.oom import OutOfMemory, recognise

_IN_SETUP = "out of memory while setting up: "


class SetupOutOfMemoryError(Exception):
    pass


def setup_failure(failure: OutOfMemory) -> SetupOutOfMemoryError:
    return SetupOutOfMemoryError(_IN_SETUP + json.dumps(asdict(failure)))


def memory_failure(error: Exception, *, used_gpu: bool) -> OutOfMemory | None:
    if isinstance(error, RayActorError) and error.actor_init_failed:
        found = re.search(re.escape(_IN_SETUP) + r"(\{.*?\})", str(error))
        return OutOfMemory(**json.loads(found[1])) if found else None
    return recognise(error, used_gpu=used_gpu)


def vanished(error: Exception) -> bool:
    """Whether a process died without an error of its own."""
    if isinstance(error, OutOfMemoryError):
        # Ray gives it bare for an actor that had not started, and wrapped for a trial's own task.
        return not isinstance(error, RayTaskError)
    return isinstance(error, RayActorError) and not error.actor_init_failed
