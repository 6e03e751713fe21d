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


def as_death(error: Exception) -> Exception:
    """Tune does not know the error for an actor that Ray's monitor has killed, and would abort."""
    if not isinstance(error, OutOfMemoryError) or isinstance(error, RayTaskError):
        return error
    death = RayActorError(error_msg=str(error))
    death.__cause__ = error
    return death


def vanished(error: Exception) -> bool:
    """Whether a process died without an error of its own."""
    death = as_death(error)
    return isinstance(death, RayActorError) and not death.actor_init_failed
