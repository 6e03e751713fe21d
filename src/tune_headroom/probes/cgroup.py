"""Finds and reads the memory cgroups that enclose a process, under cgroup v1 or v2."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tune_headroom.probes.kernel_files import field, read, read_number


@dataclass(frozen=True)
class _Dialect:
    hard_limit: str
    throttle_limit: str | None
    usage: str
    events: str
    cache_fields: tuple[bytes, ...]


# tmpfs is in neither of the file lists, so it stays counted as used.
_V1 = _Dialect(
    hard_limit="memory.limit_in_bytes",
    throttle_limit=None,
    usage="memory.usage_in_bytes",
    events="memory.oom_control",
    cache_fields=(b"total_active_file", b"total_inactive_file"),
)
_V2 = _Dialect(
    hard_limit="memory.max",
    throttle_limit="memory.high",
    usage="memory.current",
    events="memory.events",
    cache_fields=(b"active_file", b"inactive_file"),
)


class Cgroup:
    """One memory cgroup, where `name` is its path in the hierarchy."""

    def __init__(self, name: PurePosixPath, directory: Path, dialect: _Dialect) -> None:
        self.name = name
        self.directory = directory
        self._dialect = dialect
        self._usage = directory / dialect.usage
        self._stat = directory / "memory.stat"

    def hard_limit(self) -> int | None:
        return read_number(self.directory / self._dialect.hard_limit)

    def limits(self) -> dict[str, int]:
        """The limits set on this cgroup, by file name."""
        files = filter(None, (self._dialect.hard_limit, self._dialect.throttle_limit))
        values = {file: read_number(self.directory / file) for file in files}
        return {file: value for file, value in values.items() if value is not None}

    def inherited_limit(self) -> int | None:
        """The least limit here or above, even above a container's view. Only v1 tells."""
        return self.stat(b"hierarchical_memory_limit") if self._dialect is _V1 else None

    def used(self) -> int | None:
        """Bytes that the kernel cannot take back without swapping; None if the cgroup is gone."""
        usage = read_number(self._usage)
        if usage is None:
            return None
        return max(0, usage - self.stat(*self._dialect.cache_fields))

    def stat(self, *names: bytes) -> int:
        """The sum of some fields of memory.stat."""
        table = read(self._stat)
        return sum(field(table, name) or 0 for name in names)

    def oom_kills(self) -> int | None:
        return field(read(self.directory / self._dialect.events), b"oom_kill")

    def sibling(self, name: str) -> "Cgroup":
        return Cgroup(self.name.with_name(name), self.directory.with_name(name), self._dialect)


class Hierarchy:
    """The memory controller as mounted for this process."""

    def __init__(self, root: Path, pid: int | None) -> None:
        self._membership = root / "proc" / str(pid or "self") / "cgroup"
        self._mounts = _find_mounts(root)
        self._standard_mount = root / "sys/fs/cgroup"

    def enclosing(self) -> list[Cgroup]:
        """The process's cgroup and each ancestor that can be seen, innermost first."""
        paths: dict[_Dialect, PurePosixPath] = {}
        for line in os.fsdecode(read(self._membership)).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                paths[_V2] = PurePosixPath(path)
            elif "memory" in controllers.split(","):
                paths[_V1] = PurePosixPath(path)
        # A controller is bound to one hierarchy: on a hybrid system, v2 has no memory files.
        dialect = _V1 if _V1 in paths else _V2
        mounts = [mount for mount in self._mounts if mount.dialect is dialect]
        if dialect not in paths or not mounts:
            return []
        # Without a mount that shows the process, a container's own cgroup is the mount's top.
        chains = (mount.chain(paths[dialect]) for mount in mounts)
        return max(chains, key=len) or mounts[-1].chain(mounts[-1].name)

    def standard_top(self) -> Cgroup:
        """The cgroup at /sys/fs/cgroup, which in a container is the container's."""
        top = PurePosixPath("/")
        if (self._standard_mount / _V2.hard_limit).exists():
            return Cgroup(top, self._standard_mount, _V2)
        return Cgroup(top, self._standard_mount / "memory", _V1)


@dataclass(frozen=True)
class _Mount:
    name: PurePosixPath
    directory: Path
    dialect: _Dialect

    def chain(self, path: PurePosixPath) -> list[Cgroup]:
        if not path.is_relative_to(self.name) or ".." in path.relative_to(self.name).parts:
            return []
        inner = path.relative_to(self.name)
        return [
            Cgroup(self.name / step, self.directory / step, self.dialect)
            for step in (inner, *inner.parents)
        ]


def _find_mounts(root: Path) -> list[_Mount]:
    try:
        table = os.fsdecode((root / "proc/self/mountinfo").read_bytes())
    except OSError:
        return []
    # A later mount hides an earlier one at the same place.
    mounts: dict[str, _Mount] = {}
    for line in table.split("\n"):
        where, _, what = line.partition(" - ")
        kind, *details = what.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in details[-1].split(",")):
            name, point = map(_unescape, where.split(" ")[3:5])
            dialect = _V2 if kind == "cgroup2" else _V1
            mounts[point] = _Mount(PurePosixPath(name), root / point.lstrip("/"), dialect)
    return list(mounts.values())


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
