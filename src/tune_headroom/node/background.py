"""Runs a call that may hang, such as one into a GPU's driver, without hanging its caller."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """One call at a time. Its thread is a daemon, since a hung call cannot be waited for."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._requests: queue.SimpleQueue[Future[T] | None] = queue.SimpleQueue()
        self._pending: Future[T] | None = None
        self._asked_at = 0.0
        threading.Thread(target=self._serve, name="headroom-background", daemon=True).start()

    def result(self, patience: float) -> T | None:
        """Waits only for a call that it has just made. A late result is given by the next."""
        if self._pending is None:
            self._pending, self._asked_at = Future(), time.monotonic()
            self._requests.put(self._pending)
            wait([self._pending], patience)
        if not self._pending.done():
            return None
        done, self._pending = self._pending, None
        return done.result()

    @property
    def late_by(self) -> float:
        return 0.0 if self._pending is None else time.monotonic() - self._asked_at

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        while future := self._requests.get():
            try:
                future.set_result(self._call())
            except Exception as error:
                future.set_exception(error)
