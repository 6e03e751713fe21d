"""Whether this process runs in a container, and whose process ids it shares."""

import os
from contextlib import suppress
from pathlib import Path

_OF_THE_HOST = "pid:[4026531836]"
"""The kernel gives its first namespace a fixed number."""


def pid_namespace(root: Path = Path("/")) -> str:
    """Empty where there are none."""
    with suppress(OSError):
        return str((root / "proc/self/ns/pid").readlink())
    return ""


def in_container(root: Path) -> bool:
    """A machine made from a container's image has its marker files too, so those come last."""
    if not (namespace := pid_namespace(root)):
        return any((root / marker).exists() for marker in (".dockerenv", "run/.containerenv"))
    # One that shares the host's process ids still has /proc/sys mounted read-only.
    with suppress(OSError):
        if os.statvfs(root / "proc/sys").f_flag & os.ST_RDONLY:
            return True
    return namespace != _OF_THE_HOST
