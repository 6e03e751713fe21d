"""Finds the earlier runs of a sweep among the other experiments in its storage path."""

import posixpath
import time
from contextlib import suppress

import pyarrow
import pyarrow.fs

from tune_headroom.journal import files

_LOOK_FOR_S = 2.0
"""A bucket may hold thousands of experiments, and each takes a request."""
_HEAD_BYTES = 1 << 14


def experiments_like(identity: str, filesystem: pyarrow.fs.FileSystem, folder: str) -> list[str]:
    """Those beside `folder`, or itself, whose last journal has that identity. Latest first."""
    parent, own_name = posixpath.split(folder.rstrip("/"))
    deadline, found = time.monotonic() + _LOOK_FOR_S, []

    def promise(entry: pyarrow.fs.FileInfo) -> tuple[int, int, str]:
        """In a bucket folders have no times, but Tune's names for them end in one."""
        return entry.mtime_ns or 0, entry.base_name[:4] == own_name[:4], entry.base_name

    entries = []
    with suppress(OSError, pyarrow.ArrowException):
        entries = filesystem.get_file_info(pyarrow.fs.FileSelector(parent))
    for entry in sorted((e for e in entries if not e.is_file), key=promise, reverse=True):
        with suppress(OSError, pyarrow.ArrowException, files.JournalError):
            for path in files.find(entry.path, filesystem)[1][-1:]:
                with filesystem.open_input_stream(path) as stream:
                    head = files.parse(stream.read(_HEAD_BYTES))
                if any(record.get("identity") == identity for record in head):
                    found.append((posixpath.basename(path), entry.path))
        if time.monotonic() > deadline:
            break
    return [path for _, path in sorted(found, reverse=True)]
