"""Python runs this as a trial's actor starts, since the driver put its folder on PYTHONPATH."""

import os
import sys


def _start_again() -> None:
    """Whatever goes wrong, the process starts as it would have without this file."""
    environ, here = dict(os.environ), os.path.dirname(__file__)  # noqa: PTH120 (a slow import)
    request = environ.pop("TUNE_HEADROOM_FORK", "")
    paths = environ.pop("PYTHONPATH").split(os.pathsep)
    if rest := os.pathsep.join(path for path in paths if path != here):
        environ["PYTHONPATH"] = rest
    try:
        from tune_headroom.forkserver.handover import hand_over

        hand_over(request, environ)
    finally:
        os.execve(sys.executable, sys.orig_argv, environ)


if os.path.dirname(__file__) in os.environ.get("PYTHONPATH", "").split(os.pathsep):  # noqa: PTH120
    _start_again()
