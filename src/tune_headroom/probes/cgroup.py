"""Finds and reads the memory cgroups that enclose a process, under cgroup v1 or v2."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tune_headroom.probes.kernel_files import field, read, read_number


@dataclass(frozen=True)
class _Dialect:
    hard_limit: str
    throttle_limit: str | None
    usage: str
    events: str
    cache_fields: tuple[bytes, ...]
    shmem_field: bytes


# tmpfs is in neither of the file lists, so it stays counted as used.
_V1 = _Dialect(
    hard_limit="memory.limit_in_bytes",
    throttle_limit=None,
    usage="memory.usage_in_bytes",
    events="memory.oom_control",
    cache_fields=(b"total_active_file", b"total_inactive_file"),
    shmem_field=b"total_shmem",
)
_V2 = _Dialect(
    hard_limit="memory.max",
    throttle_limit="memory.high",
    usage="memory.current",
    events="memory.events",
    cache_fields=(b"active_file", b"inactive_file"),
    shmem_field=b"shmem",
)


class Use(NamedTuple):
    """Bytes, without file cache."""

    counted: int
    slab: int = 0
    """The part that caches names and inodes. The kernel drops it sooner than kill; Ray does not."""


class Cgroup:
    """One memory cgroup, where `name` is its path in the hierarchy."""

    def __init__(self, name: PurePosixPath, directory: Path, dialect: _Dialect) -> None:
        self.name = name
        self.directory = directory
        self._dialect = dialect
        self._usage = directory / dialect.usage
        self._stat = directory / "memory.stat"

    @cached_property
    def identity(self) -> str:
        """The same in every container that can see it, which its name is not."""
        try:
            found = self.directory.stat()
        except OSError:
            return str(self.name)
        return f"{found.st_dev}:{found.st_ino}"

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

    def use(self) -> Use | None:
        """None if the cgroup is gone. Only v2 tells which slab is reclaimable."""
        usage = read_number(self._usage)
        if usage is None:
            return None
        table = read(self._stat)
        counted = max(0, usage - _sum(table, self._dialect.cache_fields))
        return Use(counted, min(field(table, b"slab_reclaimable") or 0, counted))

    def shmem(self) -> int:
        """Files on tmpfs and shared memory."""
        return self.stat(self._dialect.shmem_field)

    def swap_limit(self) -> int | None:
        if self._dialect is _V2:
            return read_number(self.directory / "memory.swap.max")
        both = read_number(self.directory / "memory.memsw.limit_in_bytes")
        return None if both is None else max(both - (self.hard_limit() or 0), 0)

    def swapped(self) -> int | None:
        """None where swap is not accounted."""
        if self._dialect is _V2:
            return read_number(self.directory / "memory.swap.current")
        both = read_number(self.directory / "memory.memsw.usage_in_bytes")
        return None if both is None else max(both - (read_number(self._usage) or 0), 0)

    def stat(self, *names: bytes) -> int:
        """The sum of some fields of memory.stat."""
        return _sum(read(self._stat), names)

    def oom_kills(self) -> int | None:
        return field(read(self.directory / self._dialect.events), b"oom_kill")

    def sibling(self, name: str) -> "Cgroup":
        return Cgroup(self.name.with_name(name), self.directory.with_name(name), self._dialect)


def _sum(table: bytes, names: tuple[bytes, ...]) -> int:
    return sum(field(table, name) or 0 for name in names)


class Hierarchy:
    """The memory controller as mounted for this process."""

    def __init__(self, root: Path) -> None:
        self._proc = root / "proc"
        self._mounts = _find_mounts(root)
        self._standard_mount = root / "sys/fs/cgroup"

    def enclosing(self, pid: int | None) -> list[Cgroup]:
        """A process's cgroup and each ancestor that can be seen, innermost first."""
        dialect, path = self._membership(pid)
        mounts = [mount for mount in self._mounts if mount.dialect is dialect]
        if path is None or not mounts:
            return []
        # Without a mount that shows the process, a container's own cgroup is the mount's top.
        chains = (mount.chain(path) for mount in mounts)
        return max(chains, key=len) or mounts[-1].chain(mounts[-1].name)

    def is_under(self, pid: int, cgroup: Cgroup, member: int | None) -> bool:
        """`member` is known to be, though the mount may call the cgroup something else."""
        _, path = self._membership(pid)
        if path is None or ".." in path.parts:
            return False
        return path.is_relative_to(cgroup.name) or path == self._membership(member)[1]

    def _membership(self, pid: int | None) -> tuple[_Dialect, PurePosixPath | None]:
        paths: dict[_Dialect, PurePosixPath] = {}
        for line in os.fsdecode(read(self._proc / str(pid or "self") / "cgroup")).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                paths[_V2] = PurePosixPath(path)
            elif "memory" in controllers.split(","):
                paths[_V1] = PurePosixPath(path)
        # A controller is bound to one hierarchy: on a hybrid system, v2 has no memory files.
        dialect = _V1 if _V1 in paths else _V2
        return dialect, paths.get(dialect)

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
