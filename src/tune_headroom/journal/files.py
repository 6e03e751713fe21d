"""The journal's files: JSON Lines, one file for each run of the driver. See docs/journal.md."""

import json
import os
import posixpath
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.fs

from tune_headroom.terminal import say

FORMAT = 1
_PREFIX, _SUFFIX = "headroom-", ".jsonl"

Record = dict[str, Any]


class JournalError(ValueError):
    pass


class Journal:
    """A failure to write loses that record, and nothing else."""

    def __init__(self, filesystem: pyarrow.fs.FileSystem, folder: str, staging: str) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"{_PREFIX}{stamp}-{uuid.uuid4().hex[:6]}{_SUFFIX}"
        self.location = posixpath.join(folder, name)
        # Tune uploads its staging folder as it goes. A local folder is written at once.
        self._remote = None if isinstance(filesystem, pyarrow.fs.LocalFileSystem) else filesystem
        self._path = Path(folder if self._remote is None else staging, name)
        self._file: int | None = None
        self._torn = False
        self.is_whole = True
        """No write has failed."""

    def write(self, event: str, **fields: Any) -> None:
        record = {"t": round(time.time(), 3), "event": event, **fields}
        line = "\n" * self._torn + json.dumps(record, separators=(",", ":"), default=str) + "\n"
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._torn = os.write(self._file, line.encode()) < len(line)
        except OSError as error:
            self._complain(error)

    def records(self) -> list[Record]:
        """Those of this run that reached the file."""
        with suppress(OSError):
            return list(parse(self._path.read_bytes()))
        return []

    def close(self) -> None:
        if self._file is None:
            return
        os.close(self._file)
        self._file = None
        if self._remote is not None:
            try:
                with self._remote.open_output_stream(self.location) as stream:
                    stream.write(self._path.read_bytes())
            except (OSError, pyarrow.ArrowException) as error:
                self._complain(error)

    def _complain(self, error: Exception) -> None:
        if self.is_whole:
            self.is_whole = False
            message = (
                f"cannot write the journal ({error}). The sweep goes on without those records."
            )
            say(message, code="journal")


def find(location: str, filesystem: pyarrow.fs.FileSystem | None = None) -> tuple[Any, list[str]]:
    """The filesystem and the journals, oldest first, of an experiment's folder or one file."""
    try:
        if filesystem is None and "://" in location:
            filesystem, location = pyarrow.fs.FileSystem.from_uri(location)
        elif filesystem is None:
            filesystem, location = pyarrow.fs.LocalFileSystem(), str(Path(location).absolute())
        kind = filesystem.get_file_info(location).type
        if kind == pyarrow.fs.FileType.NotFound:
            raise JournalError(f"{location} does not exist")
        if kind == pyarrow.fs.FileType.File:
            return filesystem, [location]
        entries = filesystem.get_file_info(pyarrow.fs.FileSelector(location))
    except (OSError, pyarrow.ArrowException) as error:
        raise JournalError(f"cannot read {location}: {error}") from error
    return filesystem, sorted(
        entry.path
        for entry in entries
        if entry.base_name.startswith(_PREFIX) and entry.base_name.endswith(_SUFFIX)
    )


def read(location: str, filesystem: pyarrow.fs.FileSystem | None = None) -> Iterator[Record]:
    """Every whole record, in order. A line that a crash or a full disk cut short is passed over."""
    filesystem, paths = find(location, filesystem)
    if not paths:
        raise JournalError(
            f"{location} has no {_PREFIX}*{_SUFFIX} journal. Give the folder of an experiment "
            "that ran with tune-headroom: the one that holds its trials' folders."
        )
    for path in paths:
        with filesystem.open_input_stream(path) as stream:
            content = stream.read()
        records = 0
        for record in parse(content):
            if record["event"] == "start" and record.get("format") != FORMAT:
                raise JournalError(
                    f"{path} is in format {record.get('format')}, and this release reads "
                    f"format {FORMAT}. Upgrade tune-headroom."
                )
            records += 1
            yield record
        if not records and len(content.splitlines()) > 1:
            raise JournalError(f"{path} is not a tune-headroom journal")


def last_sweep(records: Iterable[Record]) -> list[Record]:
    """A sweep that is given an earlier one's name gets its folder, and none of its trials."""
    kept: list[Record] = []
    for record in records:
        if record["event"] == "start" and record.get("restored") is False:
            kept.clear()
        kept.append(record)
    return kept


def parse(content: bytes) -> Iterator[Record]:
    for line in content.splitlines():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and "event" in record and "t" in record:
                yield record
