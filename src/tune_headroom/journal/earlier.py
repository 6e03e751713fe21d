"""Finds the earlier runs of a sweep, in its own folder and among the experiments beside it."""

import posixpath
import time
from contextlib import suppress

import pyarrow
import pyarrow.fs

from tune_headroom.journal import files

_LOOK_FOR_S = 2.0
"""A bucket may hold thousands of experiments, and each takes a request."""
_HEAD_BYTES = 1 << 14


def _journals(filesystem: pyarrow.fs.FileSystem, folder: str, own: str) -> list[str]:
    paths = files.find(folder, filesystem)[1]
    return [path for path in paths if posixpath.basename(path) != posixpath.basename(own)]


def records_in(filesystem: pyarrow.fs.FileSystem, folder: str, own: str) -> list[files.Record]:
    """Of the last sweep in an experiment's folder, without the journal `own`."""
    paths = _journals(filesystem, folder, own)
    return files.last_sweep(record for path in paths for record in files.read(path, filesystem))


def experiments_like(identity: str, filesystem: pyarrow.fs.FileSystem, own: str) -> list[str]:
    """Those beside the journal `own`'s, or that one, that last ran that identity. Latest first."""
    parent, own_name = posixpath.split(posixpath.dirname(own))
    deadline, found = time.monotonic() + _LOOK_FOR_S, []

    def promise(entry: pyarrow.fs.FileInfo) -> tuple[int, int, str]:
        """In a bucket folders have no times, but Tune's names for them end in one."""
        return entry.mtime_ns or 0, entry.base_name[:4] == own_name[:4], entry.base_name

    entries = []
    with suppress(OSError, pyarrow.ArrowException):
        entries = filesystem.get_file_info(pyarrow.fs.FileSelector(parent))
    for entry in sorted((e for e in entries if not e.is_file), key=promise, reverse=True):
        with suppress(OSError, pyarrow.ArrowException, files.JournalError):
            for path in _journals(filesystem, entry.path, own)[-1:]:
                with filesystem.open_input_stream(path) as stream:
                    head = files.parse(stream.read(_HEAD_BYTES))
                if any(record.get("identity") == identity for record in head):
                    found.append((posixpath.basename(path), entry.path))
        if time.monotonic() > deadline:
            break
    return [path for _, path in sorted(found, reverse=True)]
