"""Has an evicted trial's own code clean up, as it does when Tune stops a trial at a report."""

import ctypes
import threading
from typing import Any

from ray.train._internal.session import get_session


class Evicted(BaseException):
    """Not an `Exception`, so that a trainable does not take it for a failure of its own."""


def interrupt(thread: threading.Thread) -> None:
    """Raises `Evicted` there, as soon as it runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Evicted)
    )


def wake_function() -> None:
    """One that waits in `tune.report` then exits from there."""
    if (session := get_session()) is not None:
        session.stop_event.set()
        session.continue_lock.release()


def unwind_function() -> None:
    session: Any = get_session()
    if session is not None and session.training_thread.is_alive():
        session.ignore_report = True
        interrupt(session.training_thread)
        wake_function()
        session.training_thread.join()
