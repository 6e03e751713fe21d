"""Cheap readers for the small text files under /proc and /sys."""

import os
from pathlib import Path

_LARGEST_FILE = 16384


def read(path: Path) -> bytes:
    """The file's content, or nothing if it is absent: cgroups come and go, and kernels differ."""
    try:
        # Several times cheaper than Path.read_bytes, and the guard reads many times a second.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _LARGEST_FILE)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def read_number(path: Path) -> int | None:
    """The number that a file holds; None for "max" or an absent file."""
    content = read(path).strip()
    return int(content) if content.isdigit() else None


def field(table: bytes, name: bytes) -> int | None:
    """The number on the line of `table` that begins with the word `name`."""
    _, found, rest = (b"\n" + table).partition(b"\n" + name + b" ")
    return int(rest.split(None, 1)[0]) if found else None
