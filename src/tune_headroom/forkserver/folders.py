"""Where one user's sweeps meet on a machine. In memory if possible: disks fill up."""

import itertools
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

WORKER_VARIABLE = "TUNE_HEADROOM_WORKER"
"""Names the sweep and worker in an actor's environment, and in that of all that it starts."""
FORK_SERVER = "fork-server"
"""Stands there for the worker, in what the system shows of a fork's environment."""


def is_private(folder: Path) -> bool:
    """Whether it is a folder of ours that no other user can enter."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    ours = not hasattr(os, "getuid") or (found.st_uid == os.getuid() and not found.st_mode & 0o077)
    return ours and stat.S_ISDIR(found.st_mode)


def shared_directory() -> Path:
    """Ask before each use: the folder can be removed at any time, and its name taken by anyone."""
    parent = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    name = f"tune-headroom-{os.getuid() if hasattr(os, 'getuid') else 'user'}"
    if is_private(parent / name):
        return parent / name
    numbered = (parent / f"{name}-{number}" for number in itertools.count(1))
    for folder in itertools.chain(sorted(parent.glob(f"{name}-*")), [parent / name], numbered):
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            if not is_private(folder):
                raise PermissionError(f"no private folder can be made in {parent}")
        if is_private(folder):
            break
    return folder


def sweep_directory(sweep: str, node: str) -> Path:
    return shared_directory() / f"{sweep}-{node[-12:]}"


def fork_path(directory: Path, worker: int) -> Path:
    """Holds the pid of a worker that was forked, which is no child of the raylet."""
    return directory / f"{worker}.fork"
