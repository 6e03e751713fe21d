"""Every limit on a node's host memory that can kill or throttle a trial, with its use."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from dataclasses import field as attribute
from pathlib import Path

import psutil

from tune_headroom.probes.cgroup import Cgroup, Hierarchy, Use
from tune_headroom.probes.kernel_files import field, read
from tune_headroom.probes.ray_monitor import RayMonitor
from tune_headroom.units import KiB

__all__ = ["Ceiling", "HostProbe", "RayMonitor"]

_SURVEY_SECONDS = 1.0

_Meter = Callable[[], Use | None]


@dataclass(frozen=True)
class Ceiling:
    """One limit, and the bytes that count against it. File cache does not; tmpfs does."""

    source: str
    limit: int
    used: int
    scope: str | None = attribute(default=None, compare=False)
    """The identity of the cgroup whose use counts. None for the whole machine's."""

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
    cgroup: Cgroup | None = None
    by_kernel: bool = False
    swapped: Callable[[], int | None] = int


@dataclass(frozen=True)
class _Survey:
    expires: float
    total: int
    limits: tuple[_Limit, ...]
    cgroups: tuple[Cgroup, ...] = ()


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
        self._hierarchy = Hierarchy(root) if psutil.LINUX else None
        self._pid = pid
        self._survey = _Survey(expires=-math.inf, total=0, limits=())

    def ceilings(self) -> list[Ceiling]:
        """Physical memory, then cgroup limits from the innermost out, then Ray's kill line."""
        physical = self._physical()
        ceilings = [physical]
        # One reading for all limits on the same thing, so that their order cannot flicker.
        readings: dict[_Meter | None, Use | None] = {None: Use(physical.used)}
        for limit in self._current_survey().limits:
            if limit.meter is not None and limit.meter not in readings:
                readings[limit.meter] = limit.meter()
            if (use := readings[limit.meter]) is not None:
                used = use.counted - use.slab * limit.by_kernel + (limit.swapped() or 0)
                scope = limit.cgroup.identity if limit.cgroup else None
                ceilings.append(Ceiling(limit.source, limit.limit, used, scope))
        return ceilings

    def scopes(self) -> list[str]:
        """The cgroups against whose limits the process's memory counts."""
        return [cgroup.identity for cgroup in self._current_survey().cgroups]

    def counts_against(self, ceiling: Ceiling, pid: int) -> bool:
        """Another job on a shared machine takes nothing from a limit that is ours alone."""
        cgroup = self._cgroup_of(ceiling)
        return not (cgroup and self._hierarchy) or self._hierarchy.is_under(pid, cgroup, self._pid)

    def files_against(self, ceiling: Ceiling, files: int) -> int:
        """Jobs share /dev/shm, but each is charged only for what it wrote there."""
        cgroup = self._cgroup_of(ceiling)
        return min(files, cgroup.shmem()) if cgroup else files

    def _cgroup_of(self, ceiling: Ceiling) -> Cgroup | None:
        cgroups = (limit.cgroup for limit in self._current_survey().limits if limit.cgroup)
        return next((cgroup for cgroup in cgroups if cgroup.identity == ceiling.scope), None)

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
        for cgroup in self._hierarchy.enclosing(self._pid):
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
            cgroups: list[Cgroup] = []
            if self._hierarchy is not None:
                cgroups = self._hierarchy.enclosing(self._pid)
                limits = list(_cgroup_limits(cgroups, physical))
                total = min([physical, *(limit.limit for limit in limits)])
                if self._monitor.enabled:
                    top = self._hierarchy.standard_top()
                    limits.append(self._ray_line(top, cgroups, physical))
            self._survey = _Survey(now + _SURVEY_SECONDS, total, tuple(limits), tuple(cgroups))
        return self._survey

    def _ray_line(self, top: Cgroup, cgroups: list[Cgroup], physical: int) -> _Limit:
        """Ray looks at the top of the cgroup mount alone, and so misses nested limits."""
        swap = self._swap_for_ray(top)
        if isolated := _isolated_line(cgroups, swap):
            return isolated
        swapped = (self._host_swapped if top.swapped() is None else top.swapped) if swap else int
        limit = top.hard_limit()
        if not limit or limit > physical:
            return _Limit(*self._monitor.kill_line(physical + swap), swapped=swapped)
        shared = next((cgroup for cgroup in cgroups if cgroup.directory == top.directory), top)
        return _Limit(*self._monitor.kill_line(limit + swap), shared.use, shared, swapped=swapped)

    def _swap_for_ray(self, top: Cgroup) -> int:
        """It moves Ray's line and nothing else: swap is never room."""
        if not self._monitor.counts_swap:
            return 0
        host = (field(read(self._meminfo), b"SwapTotal:") or 0) * KiB
        limit = top.swap_limit()
        # Under v1 a cgroup with no limit on memory shows none on swap either.
        unlimited = limit is None or (top.hard_limit() or 0) > 2**62
        return host if unlimited else min(limit or 0, host)

    def _host_swapped(self) -> int:
        table = read(self._meminfo)
        return ((field(table, b"SwapTotal:") or 0) - (field(table, b"SwapFree:") or 0)) * KiB


def _cgroup_limits(cgroups: list[Cgroup], physical: int) -> Iterator[_Limit]:
    for cgroup in cgroups:
        for file, limit in cgroup.limits().items():
            if limit <= physical:
                yield _Limit(
                    f"cgroup {cgroup.name} {file}", limit, cgroup.use, cgroup, by_kernel=True
                )
    if cgroups:
        # The use of a hidden ancestor cannot be read; that of the outermost one seen is closest.
        top = cgroups[-1]
        inherited = top.inherited_limit()
        if inherited and inherited < min(physical, top.hard_limit() or physical):
            yield _Limit(f"a cgroup above {top.name}", inherited, top.use, top, by_kernel=True)


def _isolated_line(cgroups: list[Cgroup], swap: int) -> _Limit | None:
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
        line + swap,
        lambda: Use(user.stat(b"anon", b"shmem") + system.stat(b"shmem")),
        user,
        swapped=user.swapped if swap else int,
    )
