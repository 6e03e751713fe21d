"""The largest other processes on the machine, and the most that each has held lately."""

import re
from collections import deque
from contextlib import suppress

import psutil

from tune_headroom.core.holder import Holder
from tune_headroom.probes.footprint import (
    UNREADABLE,
    Footprint,
    Gauge,
    open_gauge,
    resident_bytes,
)
from tune_headroom.probes.processes import ancestors
from tune_headroom.probes.surveyor import CpuBudget, Surveyor
from tune_headroom.units import MiB

__all__ = ["Outsiders", "ancestors"]

SMALLEST = 32 * MiB
MOST_REPORTED = 8
PEAK_WINDOW = 6 * 3600.0

_MOST_FOLLOWED = 2 * MOST_REPORTED
_PEAK_BUCKET = 600.0
_LONGEST_NAME = 40
_SWEEP_SHARE = 0.002
_SURVEY_SHARE = 0.0005
_FIRST_SWEEP = 0.1
_LATER_SWEEPS = 0.002

_RAY_PROGRAM = re.compile(
    r"(.*/)?(raylet|gcs_server)(\.exe)?$"
    r"|ray::(IDLE|SPILL_|RESTORE_|DELETE_|DashboardAgent|RuntimeEnvAgent)"
    r"|ray-dashboard-"
)
_RAY_SCRIPT = re.compile(r"(.*/)?ray/(_private|dashboard|autoscaler)/.*\.py$|ray\.util\.client\.")


def is_ray_overhead(command: list[str]) -> bool:
    """Whether a command line is one of Ray's own services, or a worker with no job."""
    words = [word.replace("\\", "/") for word in command[:4]]
    return bool(words and _RAY_PROGRAM.match(words[0])) or any(map(_RAY_SCRIPT.match, words))


def program_name(process: psutil.Process, command: list[str]) -> str:
    """The program's name, with the script if it is Python, since "python" names nobody."""
    name = process.name()
    if name.lower().startswith("python"):
        script = next((word for word in command[1:4] if word.endswith(".py")), "")
        name += " " + re.split(r"[/\\]", script)[-1]
    return "".join(filter(str.isprintable, name)).strip()[:_LONGEST_NAME] or "unnamed"


class _Family:
    """An outsider and its forks."""

    def __init__(self) -> None:
        self.footprint = Footprint()
        self.name = ""
        self._peaks: deque[tuple[float, int]] = deque()

    @property
    def head(self) -> Gauge:
        return self.footprint.gauges[0]

    @property
    def recent_peak(self) -> int:
        return max(peak for _, peak in self._peaks)

    def record(self, now: float) -> None:
        if not self._peaks or now - self._peaks[-1][0] >= _PEAK_BUCKET:
            self._peaks.append((now, 0))
        opened, peak = self._peaks.pop()
        self._peaks.append((opened, max(peak, self.footprint.total)))
        while now - self._peaks[0][0] > PEAK_WINDOW:
            self._peaks.popleft()


class Outsiders:
    """Follows the large processes on every scan, and looks for more as a CPU budget allows."""

    def __init__(self) -> None:
        self._families: list[_Family] = []
        self._unvisited: list[int] = []
        self._sweep_budget = CpuBudget(_SWEEP_SHARE, burst=_FIRST_SWEEP)
        self._longest_sweep = _FIRST_SWEEP
        self._surveyor = Surveyor(_SURVEY_SHARE)

    def scan(self, now: float, exclude: set[int]) -> list[Holder]:
        """The outsiders with the highest recent peaks, highest first."""
        for family in self._families:
            family.footprint.update()
            for gauge in family.footprint.gauges:
                if gauge.pid in exclude:
                    family.footprint.remove(gauge.pid)
        self._families = [family for family in self._families if self._is_still_outsider(family)]
        self._sweep(now, exclude)
        self._surveyor.work((family.footprint for family in self._families), now)
        for family in self._families:
            family.record(now)
        large = [family for family in self._families if family.recent_peak >= SMALLEST]
        large.sort(key=lambda family: family.recent_peak, reverse=True)
        self._families = large[:_MOST_FOLLOWED]
        return [
            Holder(family.name, family.head.pid, family.footprint.total, family.recent_peak)
            for family in large[:MOST_REPORTED]
        ]

    @staticmethod
    def _is_still_outsider(family: _Family) -> bool:
        """A Ray worker stops being one when its task ends."""
        if not family.footprint:
            return False
        return not family.name.startswith("ray::") or _describe(family.head) is not None

    def _sweep(self, now: float, exclude: set[int]) -> None:
        with self._sweep_budget.spending(now, at_most=self._longest_sweep):
            if not self._unvisited and self._sweep_budget.left:
                self._unvisited = sorted(psutil.pids(), reverse=True)
            followed = {
                gauge.pid: family for family in self._families for gauge in family.footprint.gauges
            }
            while self._unvisited and self._sweep_budget.left:
                pid = self._unvisited.pop()
                with suppress(*UNREADABLE):
                    if pid not in exclude and resident_bytes(pid) >= SMALLEST:
                        self._follow(pid, followed, exclude)
        self._longest_sweep = _LATER_SWEEPS

    def _follow(self, pid: int, followed: dict[int, _Family], exclude: set[int]) -> None:
        if pid in followed or pid in exclude:
            return
        gauge = open_gauge(pid)
        if gauge is None or gauge.anonymous + gauge.shmem < SMALLEST:
            return
        name = _describe(gauge)
        if name is None:
            return
        family = self._family_of_fork(gauge, followed, exclude) if gauge.stat.forked else None
        if family is None:
            family = _Family()
            family.name = name
            self._families.append(family)
        family.footprint.add(gauge)
        followed[pid] = family

    def _family_of_fork(
        self, fork: Gauge, followed: dict[int, _Family], exclude: set[int]
    ) -> _Family | None:
        parent = fork.stat.parent
        if parent > 1:
            self._follow(parent, followed, exclude)
        if parent in followed:
            return followed[parent]
        # Forks whose parent is small or gone still share pages with each other.
        for family in self._families:
            head = family.head
            if head.stat.forked and head.stat.parent == parent and family.name == _describe(fork):
                return family
        return None


def _describe(gauge: Gauge) -> str | None:
    """A name for the process, or None if it is gone or is Ray's overhead."""
    command = []
    with suppress(*UNREADABLE):
        command = gauge.process.cmdline()
    with suppress(*UNREADABLE):
        if not is_ray_overhead(command):
            return program_name(gauge.process, command)
    return None
