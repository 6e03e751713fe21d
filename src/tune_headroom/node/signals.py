"""Stopping, resuming and killing processes, such that none is ever left stopped.

psutil checks before each signal that the pid has not been reused.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tune_headroom.node import watchdog

logger = logging.getLogger(__name__)

LONGEST_SUSPENSION = 25.0
_RESTART_INTERVAL = 1.0


def kill(processes: Iterable[psutil.Process]) -> None:
    _signal_each(processes, lambda process: process.kill())


def terminate(processes: Iterable[psutil.Process]) -> None:
    """Ask processes to exit. Stopped ones are resumed, or they could not act on it."""
    processes = list(processes)
    _signal_each(processes, lambda process: process.terminate())
    _signal_each(processes, lambda process: process.resume())


def _signal_each(
    processes: Iterable[psutil.Process], send: Callable[[psutil.Process], None]
) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            send(process)


class _Watchdog:
    """The owner's end of one watchdog process."""

    def __init__(self) -> None:
        psutil_directory = Path(psutil.__file__).parent.parent
        self._launcher = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid()), psutil_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
        assert self._launcher.stdin and self._launcher.stdout
        self._orders, self.reports = self._launcher.stdin, self._launcher.stdout
        greeting = self.reports.readline().strip()
        if not greeting.isdigit():
            self.dismiss()
            self.reap()
            raise OSError(f"{watchdog.__file__} exited as it started")
        self.pid = int(greeting)
        if hasattr(os, "fork"):
            self._launcher.wait()

    def tell(self, orders: Iterable[str]) -> bool:
        try:
            self._orders.write("".join(f"{order}\n" for order in orders).encode())
            self._orders.flush()
        except OSError:
            return False
        return True

    def dismiss(self) -> None:
        with suppress(OSError):
            self._orders.close()

    def reap(self) -> None:
        self.reports.close()
        self._launcher.wait()


@dataclass
class _Suspension:
    since: float
    deadline: float
    orders: dict[psutil.Process, str] = field(default_factory=dict)
    """What the watchdog was told about each process."""


class Suspender:
    """Suspends processes under a watchdog. Thread-safe.

    The watchdog resumes them all if this process dies, or once any has been stopped for
    `longest` seconds. Raises OSError if it cannot be started.
    """

    def __init__(self, *, longest: float = LONGEST_SUSPENSION) -> None:
        self._longest = longest
        self._suspensions: dict[str, _Suspension] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._watchdog: _Watchdog | None = _Watchdog()
        self._keeper = threading.Thread(target=self._keep, name="watchdog-keeper", daemon=True)
        self._keeper.start()

    @property
    def watchdog_pid(self) -> int | None:
        current = self._watchdog
        return current.pid if current else None

    def suspend(self, key: str, processes: Iterable[psutil.Process], now: float) -> bool:
        """Stop processes. A repeated call adds any new ones, and does not restart the clock.

        Returns False, having stopped nothing, while there is no watchdog to tell.
        """
        with self._lock:
            fresh = _Suspension(now, time.monotonic() + self._longest)
            suspension = self._suspensions.get(key, fresh)
            orders = {
                process: f"hold {process.pid} {identity} {suspension.deadline}"
                for process in processes
                if process not in suspension.orders
                and process.pid not in (os.getpid(), self.watchdog_pid)
                and (identity := watchdog.identity(process.pid))
                and process.is_running()
            }
            if not self._tell(orders.values()):
                return False
            self._suspensions[key] = suspension
            suspension.orders |= orders
            _signal_each(orders, lambda process: process.suspend())
            return True

    def resume(self, key: str) -> None:
        with self._lock:
            if suspension := self._suspensions.pop(key, None):
                _signal_each(suspension.orders, lambda process: process.resume())
                self._tell(f"drop {process.pid}" for process in suspension.orders)

    def suspended_since(self, key: str) -> float | None:
        suspension = self._suspensions.get(key)
        return suspension.since if suspension else None

    def resume_all(self) -> None:
        with self._lock:
            for key in list(self._suspensions):
                self.resume(key)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.resume_all()
            self._dismiss()
        self._keeper.join(timeout=_RESTART_INTERVAL)

    def _tell(self, orders: Iterable[str]) -> bool:
        return self._watchdog is not None and self._watchdog.tell(orders)

    def _dismiss(self) -> None:
        with self._lock:
            if self._watchdog:
                self._watchdog.dismiss()
            self._watchdog = None

    def _keep(self) -> None:
        """Keep our books in step with the watchdog, and replace it if it dies."""
        current = self._watchdog
        while current:
            for _ in current.reports:
                self.resume_all()
            self._dismiss()
            current.reap()
            current = self._replace()

    def _replace(self) -> _Watchdog | None:
        while not self._closed.is_set():
            try:
                replacement = _Watchdog()
            except OSError as error:
                logger.debug("Suspending nothing until a watchdog starts: %s", error)
                self.resume_all()
                self._closed.wait(_RESTART_INTERVAL)
                continue
            with self._lock:
                self._watchdog = replacement
                for suspension in self._suspensions.values():
                    self._tell(suspension.orders.values())
                if self._closed.is_set():
                    self._dismiss()
            return replacement
        return None
