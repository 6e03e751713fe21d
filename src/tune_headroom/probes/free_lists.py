"""Freed pages that Linux 6.7 and later keep on per-CPU lists, where they still count as used."""

import mmap
import re
from pathlib import Path

_FIGURE = re.compile(rb"^\s+(low|count:|batch:)\s+(\d+)$", re.MULTILINE)
_LEAST_BATCHES = 4


def unreturned_bytes(root: Path = Path("/")) -> int:
    """Beyond what the lists keep for good: a zone's low watermark, or four batches each."""
    try:
        zones = (root / "proc/zoneinfo").read_bytes().split(b"Node ")
    except OSError:
        return 0
    pages = 0
    for zone in zones:
        sums = {b"low": 0, b"count:": 0, b"batch:": 0}
        for name, number in _FIGURE.findall(zone):
            sums[name] += int(number)
        pages += max(sums[b"count:"] - max(sums[b"low"], _LEAST_BATCHES * sums[b"batch:"]), 0)
    return pages * mmap.PAGESIZE
