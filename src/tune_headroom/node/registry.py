"""Where the sweeps on one machine tell each other of their leases."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil
from filelock import FileLock

from tune_headroom.forkserver.folders import shared_directory
from tune_headroom.probes.namespaces import pid_namespace

FORMAT = 2
_PATIENCE_S = 0.2
_STALE_S = 10.0
_ABANDONED_S = 24 * 3600.0


@dataclass(frozen=True)
class Entry:
    """Sizes are by resource: "host", or a card's UUID."""

    sweep: str
    held: dict[str, int] = field(default_factory=dict)
    promised: dict[str, int] = field(default_factory=dict)
    wanted: dict[str, int] = field(default_factory=dict)
    pids: list[int] = field(default_factory=list)
    granted_at: float = 0.0
    agent: int = field(default_factory=os.getpid)
    format: int = FORMAT
    name: str = ""
    scopes: list[str] = field(default_factory=list)
    """The cgroups against whose limits its host memory counts."""
    namespace: str = field(default_factory=pid_namespace)
    """Of its process ids. Containers may share /dev/shm and not those."""

    @property
    def is_visible(self) -> bool:
        return self.namespace == pid_namespace()

    def is_under(self, scope: str | None) -> bool:
        return scope is None or scope in self.scopes

    def owed_before(self, other: "Entry", resource: str) -> int:
        """What `other` must leave for this sweep's next trial: the poorer sweep goes first."""

        def wealth(entry: Entry) -> tuple[int, float]:
            total = entry.held.get(resource, 0) + entry.promised.get(resource, 0)
            return total, entry.granted_at

        poorer = self.sweep != other.sweep and wealth(self) < wealth(other)
        return self.wanted.get(resource, 0) if poorer else 0


class Registry:
    def __init__(self, name: str) -> None:
        self._name = name
        self._stuck = False
        self._settle_in(shared_directory())

    def _settle_in(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / f"{self._name}.leases"
        self._lock = FileLock(directory / "registry.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """An agent that is frozen with the lock, as in a suspended job, must not stop the rest."""
        if (directory := shared_directory()) != self._directory:
            self._settle_in(directory)
        try:
            self._lock.acquire(timeout=0 if self._stuck else _PATIENCE_S, poll_interval=0.002)
            self._stuck = False
        except TimeoutError:
            self._stuck = True
        try:
            yield
        finally:
            self._lock.release()

    def post(self, entry: Entry) -> None:
        draft = self._path.with_suffix(".draft")
        with suppress(OSError):
            draft.write_text(json.dumps(asdict(entry)))
            draft.replace(self._path)

    def others(self) -> list[Entry]:
        entries = []
        for path in self._directory.glob("*.leases"):
            # An entry in another release's format is passed over, like one that is going away.
            with suppress(OSError, ValueError, TypeError):
                if path != self._path:
                    entry = Entry(**json.loads(path.read_text()))
                    age = time.time() - path.stat().st_mtime
                    if (
                        not psutil.pid_exists(entry.agent)
                        if entry.is_visible
                        else age > _ABANDONED_S
                    ):
                        path.unlink()
                    elif age < _STALE_S:
                        entries.append(entry)
        return entries

    def clear_abandoned(self) -> None:
        """Removes the slots of sweeps that were killed before they could."""
        for folder in shared_directory().glob("*-*"):
            with suppress(OSError):
                idle = folder.is_dir() and time.time() - folder.stat().st_mtime > _ABANDONED_S
                if idle and not folder.with_suffix(".leases").exists():
                    shutil.rmtree(folder)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
