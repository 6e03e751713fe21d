"""Finds the raylet's workers that carry a tag in their environment."""

from contextlib import suppress

import psutil

_TAGGED_WITHIN_S = 30.0
"""A worker gets its environment only as its launcher hands over to it."""


class TaggedWorkers:
    def __init__(self, raylet: int, variable: str, *, passing: str, taking_over: bool) -> None:
        """With `taking_over`, the first look also gives what earlier workers left behind.

        A process with the variable `passing` is about to start again, or to give way to another.
        """
        self._passing = passing
        self._taking_over = taking_over
        self._raylet = raylet
        self._variable = variable
        self._seen: set[int] = set()
        self._unsure: dict[int, tuple[psutil.Process, float]] = {}

    def newcomers(self, now: float) -> list[tuple[int, str]]:
        """Each tagged worker once, oldest first."""
        pids = set(psutil.pids())
        for pid in sorted(pids - self._seen):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.ppid() == self._raylet or self._is_launcher(process.ppid()):
                    self._unsure[pid] = (process, now)
                elif self._taking_over and not self._seen:
                    self._unsure[pid] = (process, now - _TAGGED_WITHIN_S)
        self._seen = pids
        found = []
        for pid, (process, since) in list(self._unsure.items()):
            with suppress(psutil.Error):
                environ = process.environ()
                if (tag := environ.get(self._variable)) and self._passing not in environ:
                    found.append((process.create_time(), pid, tag))
                elif now - since < _TAGGED_WITHIN_S and not process.name().startswith("ray::"):
                    continue
            del self._unsure[pid]
        return [(pid, tag) for _, pid, tag in sorted(found)]

    def _is_launcher(self, pid: int) -> bool:
        """One such as `uv run` stays as the worker's parent, and keeps the variable `passing`."""
        with suppress(KeyError, psutil.Error):
            return self._passing in self._unsure[pid][0].environ()
        return False
