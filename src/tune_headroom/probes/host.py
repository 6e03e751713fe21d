"""Every limit on a node's host memory that can kill or throttle a trial, with its use."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from tune_headroom.probes.cgroup import Cgroup, Hierarchy
from tune_headroom.probes.kernel_files import field, read
from tune_headroom.probes.ray_monitor import RayMonitor
from tune_headroom.units import KiB

__all__ = ["Ceiling", "HostProbe", "RayMonitor"]

_SURVEY_SECONDS = 1.0

_Meter = Callable[[], int | None]


@dataclass(frozen=True)
class Ceiling:
    """One limit, and the bytes that count against it. File cache does not; tmpfs does."""

    source: str
    limit: int
    used: int

    @property
    def is_cgroup(self) -> bool:
        return self.source.startswith(("cgroup ", "a cgroup "))

    @property
    def free(self) -> int:
        """Negative once the limit is passed."""
        return self.limit - self.used


@dataclass(frozen=True)
class _Limit:
    source: str
    limit: int
    meter: _Meter | None = None  # None: the whole machine's use counts.


@dataclass(frozen=True)
class _Survey:
    expires: float
    total: int
    limits: tuple[_Limit, ...]


class HostProbe:
    """Reads the limits on process `pid` (default: this one), from the /proc and /sys in `root`.

    Use is read at every call and the limits once a second. Threads may share a probe.
    Outside Linux there is only physical memory: no cgroups, and Ray runs no monitor.
    """

    def __init__(
        self, monitor: RayMonitor, *, root: Path = Path("/"), pid: int | None = None
    ) -> None:
        self.root = root
        self._monitor = monitor
        self._meminfo = root / "proc/meminfo"
        self._vmstat = root / "proc/vmstat"
        self._hierarchy = Hierarchy(root, pid) if psutil.LINUX else None
        self._survey = _Survey(expires=-math.inf, total=0, limits=())

    def ceilings(self) -> list[Ceiling]:
        """Physical memory, then cgroup limits from the innermost out, then Ray's kill line."""
        physical = self._physical()
        ceilings = [physical]
        # One reading for all limits on the same thing, so that their order cannot flicker.
        readings: dict[_Meter | None, int | None] = {None: physical.used}
        for limit in self._current_survey().limits:
            if limit.meter is not None and limit.meter not in readings:
                readings[limit.meter] = limit.meter()
            if (used := readings[limit.meter]) is not None:
                ceilings.append(Ceiling(limit.source, limit.limit, used))
        return ceilings

    def pulse(self) -> tuple[int, ...]:
        """Byte counts that are quick to read, of which one moves whenever a process grows."""
        if self._hierarchy is None:
            return (psutil.virtual_memory().available,)
        # The first of these misses pages that come from the kernel's per-CPU lists.
        table, names = read(self._meminfo), (b"MemAvailable:", b"AnonPages:", b"Shmem:")
        return tuple((field(table, name) or 0) * KiB for name in names)

    def total(self) -> int:
        """The least of physical memory and the cgroup limits."""
        return self._current_survey().total

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory in the nearest scope that counts.

        A kill is counted in the victim's cgroup, whichever limit caused it, so the innermost
        counter sees all of ours and the fewest of anyone else's.
        """
        if self._hierarchy is None:
            return None
        for cgroup in self._hierarchy.enclosing():
            if (kills := cgroup.oom_kills()) is not None:
                return kills
        return field(read(self._vmstat), b"oom_kill")

    def _physical(self) -> Ceiling:
        table = read(self._meminfo) if self._hierarchy else b""
        total, available = field(table, b"MemTotal:"), field(table, b"MemAvailable:")
        if total and available is not None:
            total, available = total * KiB, available * KiB
        else:
            memory = psutil.virtual_memory()
            total, available = memory.total, memory.available
        return Ceiling("physical memory", total, total - available)

    def _current_survey(self) -> _Survey:
        now = time.monotonic()
        if now >= self._survey.expires:
            total = physical = self._physical().limit
            limits: list[_Limit] = []
            if self._hierarchy is not None:
                cgroups = self._hierarchy.enclosing()
                limits = list(_cgroup_limits(cgroups, physical))
                total = min([physical, *(limit.limit for limit in limits)])
                if self._monitor.enabled:
                    top = self._hierarchy.standard_top()
                    limits.append(_isolated_line(cgroups) or self._ray_line(top, cgroups, physical))
            self._survey = _Survey(now + _SURVEY_SECONDS, total, tuple(limits))
        return self._survey

    def _ray_line(self, top: Cgroup, cgroups: list[Cgroup], physical: int) -> _Limit:
        """Ray looks at the top of the cgroup mount alone, and so misses nested limits."""
        limit = top.hard_limit()
        if not limit or limit > physical:
            return _Limit(*self._monitor.kill_line(physical))
        shared = next((cgroup for cgroup in cgroups if cgroup.directory == top.directory), top)
        return _Limit(*self._monitor.kill_line(limit), shared.used)


def _cgroup_limits(cgroups: list[Cgroup], physical: int) -> Iterator[_Limit]:
    for cgroup in cgroups:
        for file, limit in cgroup.limits().items():
            if limit <= physical:
                yield _Limit(f"cgroup {cgroup.name} {file}", limit, cgroup.used)
    if cgroups:
        # The use of a hidden ancestor cannot be read; that of the outermost one seen is closest.
        top = cgroups[-1]
        inherited = top.inherited_limit()
        if inherited and inherited < min(physical, top.hard_limit() or physical):
            yield _Limit(f"a cgroup above {top.name}", inherited, top.used)


def _isolated_line(cgroups: list[Cgroup]) -> _Limit | None:
    """With resource isolation, workers are under ray-node_ID/user, and its memory.high rules."""
    for user in cgroups:
        if user.name.name == "user" and user.name.parent.name.startswith("ray-node"):
            break
    else:
        return None
    line = user.limits().get("memory.high")
    if line is None:
        return None
    system = user.sibling("system")
    # Object store pages belong to whoever touched them first, so Ray adds the system's share.
    return _Limit(
        "Ray's memory monitor (resource isolation)",
        line,
        lambda: user.stat(b"anon", b"shmem") + system.stat(b"shmem"),
    )
