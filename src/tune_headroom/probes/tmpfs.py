"""Files that lie in memory, and so take room although no process holds them."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tune_headroom.probes.spill import is_in_memory

_MOST_ENTRIES = 2000


def folders() -> list[str]:
    return [f for f in {"/dev/shm", tempfile.gettempdir()} if Path(f).is_dir() and is_in_memory(f)]


def file_bytes(roots: list[str], user: int | None) -> int:
    """Of `user`, if given. Ray's object store has no name there, and so is left out."""
    entries = itertools.chain.from_iterable(map(_walk, roots))
    return sum(
        found.st_blocks * 512
        for found in itertools.islice(entries, _MOST_ENTRIES)
        if user in (None, found.st_uid)
    )


def _walk(root: str) -> Iterator[os.stat_result]:
    waiting = [root]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop(0)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                yield entry.stat(follow_symlinks=False)
