"""Which processes belong to which trial. `footprint` works out what they hold."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from tune_headroom.probes import footprint
from tune_headroom.probes.footprint import (
    UNREADABLE,
    Footprint,
    Gauge,
    Stat,
    open_gauge,
    read_proc,
    read_stat,
)
from tune_headroom.probes.surveyor import Surveyor
from tune_headroom.units import MiB

MARKER_VARIABLE = "TUNE_HEADROOM_SLOT"
_SURVEY_SHARE = 0.003
_HURRIED_SHARE = 0.5
_LEAST_UNEXPLAINED = 64 * MiB


class Effort(NamedTuple):
    cpu_seconds: float
    io_bytes: int


def ancestors(pid: int) -> set[int]:
    """The parent of a process, its parent, and so on; empty if the process is gone."""
    try:
        return {parent.pid for parent in psutil.Process(pid).parents()}
    except psutil.Error:
        return set()


def find_marker(pid: int, markers: Sequence[str]) -> str | None:
    """The first of `markers` that a process has inherited, if it can be read."""
    if not markers:
        return None
    with suppress(*UNREADABLE):
        named = psutil.Process(pid).environ().get(MARKER_VARIABLE)
        maps = Path(f"/proc/{pid}/maps").read_bytes() if read_stat(pid).forked else b""
        for marker in markers:
            if named == marker or (maps and _lists_file(maps, marker)):
                return marker
    return None


class _Census:
    """The machine's processes, each read once, when it is new."""

    _RELIST_INTERVAL = 2.0
    _MOST_PIDS_TO_TRY = 64

    def __init__(self) -> None:
        self.stats: dict[int, Stat] = {}
        self._newest = 0
        self._listed_at = -float("inf")

    def newcomers(self, now: float) -> list[int]:
        before, self._newest = self._newest, self._newest_pid()
        # Pids are handed out in order, and trying a few beats listing thousands. The regular
        # listing catches one that had its number but was not yet visible.
        few = before > 0 and 0 <= self._newest - before <= self._MOST_PIDS_TO_TRY
        if few and now - self._listed_at < self._RELIST_INTERVAL:
            return self._read(range(before + 1, self._newest + 1))
        self._listed_at = now
        return self.relist()

    def relist(self) -> list[int]:
        pids = set(psutil.pids())
        for pid in self.stats.keys() - pids:
            del self.stats[pid]
        return self._read(pids - self.stats.keys())

    def _read(self, pids: Iterable[int]) -> list[int]:
        found = []
        for pid in pids:
            with suppress(*UNREADABLE):
                stat = read_stat(pid)
                if not stat.is_thread:
                    self.stats[pid] = stat
                    found.append(pid)
        return found

    @staticmethod
    def _newest_pid() -> int:
        """Zero where the system does not say."""
        return int(read_proc(".", "loadavg").split()[-1]) if footprint.HAS_PROCFS else 0


@dataclass
class _Tree:
    root: Gauge
    marker: str
    reapers: set[int]
    """The root's ancestors, one of which becomes the parent of any orphan."""
    footprint: Footprint = field(default_factory=Footprint)


@dataclass(frozen=True)
class _Claim:
    tree: _Tree
    through: int
    """The adopted or attached process that this one descends from."""


class ProcessTrees:
    """Charges processes to keys. An unknown key has no processes. Not thread-safe."""

    def __init__(self) -> None:
        self._trees: dict[str, _Tree] = {}
        self._claims: dict[int, _Claim] = {}
        self._census = _Census()
        self._surveyor = Surveyor(_SURVEY_SHARE, _HURRIED_SHARE)
        self._most_room = 0
        self._second_look: list[int] = []

    def adopt(self, key: str, pid: int, *, marker: str) -> bool:
        """Charge a worker and its descendants to `key`, taking them from any other key.

        Orphans are recognised by `marker`: a file that the worker has mapped, and has named in
        the variable `MARKER_VARIABLE`. Returns False if the process is gone.
        """
        root = open_gauge(pid)
        if root is None:
            return False
        tree = _Tree(root, marker, ancestors(pid) | {1})
        if previous := self._trees.pop(key, None):
            tree.footprint = previous.footprint
            for gauge in tree.footprint.gauges:
                self._claims[gauge.pid] = _Claim(tree, self._claims[gauge.pid].through)
        self._trees[key] = tree
        self._take_family(root, _Claim(tree, pid))
        stats = self._census.stats
        self._claim(other for other, stat in stats.items() if _is_younger(stat, root.stat))
        return True

    def attach(self, key: str, pid: int) -> bool:
        """Also charge an unrelated process and its descendants to `key`.

        Returns False if the key is unknown, or the process is gone or in an adopted family.
        """
        tree, claim = self._trees.get(key), self._claims.get(pid)
        if tree is None or (claim and claim.through == claim.tree.root.pid):
            return False
        if claim and claim.tree is tree:
            return True
        gauge = open_gauge(pid)
        if gauge is None:
            return False
        self._take_family(gauge, _Claim(tree, pid))
        return True

    def detach(self, key: str, pid: int) -> None:
        tree = self._trees.get(key)
        if tree and pid != tree.root.pid:
            for member in self.pids(key):
                if self._claims[member].through == pid:
                    self._release(member)

    def forget(self, key: str) -> None:
        for pid in self.pids(key):
            del self._claims[pid]
        self._trees.pop(key, None)

    def refresh(self, now: float) -> None:
        if not self._trees:
            return
        footprints = [tree.footprint for tree in self._trees.values()]
        newcomers = self._census.newcomers(now)
        # Sizes come before claims, so that a new fork is compared with its parent as it is now.
        for sizes in footprints:
            for pid in sizes.update():
                del self._claims[pid]
        # A process shows no marker in the middle of exec, so each gets a second look.
        self._claim(newcomers + self._second_look)
        self._second_look = newcomers
        self._surveyor.work(footprints, now)

    def note_room(self, now: float, room: int, free: int) -> None:
        """A fork that writes to a shared page takes room, and only a survey shows it."""
        self._most_room = max(self._most_room, room)
        if self._most_room - room > max(_LEAST_UNEXPLAINED, free // 16):
            self._most_room = room
            self._surveyor.hurry(now)

    def footprint(self, key: str) -> int:
        """Anonymous, swapped and shared memory, without mapped files or Ray's object store."""
        tree = self._trees.get(key)
        return tree.footprint.total if tree else 0

    def exiting(self) -> int:
        """How much of all footprints is in exiting processes, and may be back already."""
        return sum(
            min(tree.footprint.total, sum(g.anonymous for g in tree.footprint.gauges if g.exiting))
            for tree in self._trees.values()
        )

    def members(self, key: str) -> list[psutil.Process]:
        return [gauge.process for gauge in self._gauges(key)]

    def family(self, key: str) -> list[psutil.Process]:
        """The adopted worker and its descendants, without the processes that were attached."""
        root = self._trees[key].root.pid if key in self._trees else None
        return [g.process for g in self._gauges(key) if self._claims[g.pid].through == root]

    def heads(self, key: str) -> dict[int, int]:
        """For each process, the adopted or attached one that it is or descends from."""
        return {gauge.pid: self._claims[gauge.pid].through for gauge in self._gauges(key)}

    def pids(self, key: str) -> frozenset[int]:
        return frozenset(gauge.pid for gauge in self._gauges(key))

    def all_pids(self) -> set[int]:
        return set(self._claims)

    def root_alive(self, key: str) -> bool:
        """Whether the adopted worker is still charged to `key`, as of the last refresh."""
        tree = self._trees.get(key)
        return tree is not None and tree.root in tree.footprint.gauges

    def has_forks(self, key: str) -> bool:
        """Of the adopted worker itself, and not of a program that it ran."""
        stacks = {gauge.stat.stack for gauge in self._gauges(key) if gauge.stat.forked}
        return bool(stacks) and self._trees[key].root.stat.stack in stacks

    def empty(self, key: str) -> bool:
        """Whether every process is gone and has returned its pages."""
        return not self._gauges(key)

    def effort(self, key: str) -> Effort:
        """What the processes, and the children that they have waited for, have used so far."""
        seconds, count = 0.0, 0
        for process in self.members(key):
            with suppress(*UNREADABLE):
                seconds += sum(process.cpu_times()[:4])
                if hasattr(process, "io_counters"):  # Not on macOS.
                    count += sum(process.io_counters())
        return Effort(seconds, count)

    def _gauges(self, key: str) -> list[Gauge]:
        tree = self._trees.get(key)
        return tree.footprint.gauges if tree else []

    def _take_family(self, head: Gauge, claim: _Claim) -> None:
        self._second_look += self._census.relist()
        children: dict[int, list[int]] = {}
        for pid, stat in self._census.stats.items():
            children.setdefault(stat.parent, []).append(pid)
        family = [head]
        for gauge in family:
            for pid in children.pop(gauge.pid, []):
                child = open_gauge(pid)
                if child and child.stat.parent == gauge.pid and _is_younger(child.stat, gauge.stat):
                    family.append(child)
        for gauge in family:
            self._release(gauge.pid)
        for gauge in family:
            self._charge(gauge, claim)

    def _claim(self, pids: Iterable[int]) -> None:
        """Charge those of `pids` that descend from a tree."""
        stats = self._census.stats
        strangers = {pid for pid in pids if pid in stats and pid not in self._claims}
        strangers.discard(os.getpid())  # The caller maps the markers too.
        # Oldest first, so that parents come before their children.
        for pid in sorted(strangers, key=lambda pid: (stats[pid].started, pid)):
            claim = self._claims.get(stats[pid].parent) or self._claim_of_orphan(pid)
            if claim and (gauge := open_gauge(pid)) and gauge.stat.started == stats[pid].started:
                self._charge(gauge, claim)

    def _claim_of_orphan(self, pid: int) -> _Claim | None:
        with suppress(*UNREADABLE):
            stat = read_stat(pid)
            # Windows gives an orphan no new parent. Of trees with one marker, the newest wins.
            trees = [
                tree
                for tree in reversed(self._trees.values())
                if _is_younger(stat, tree.root.stat)
                and (stat.parent in tree.reapers or stat.parent not in self._census.stats)
            ]
            marker = find_marker(pid, [tree.marker for tree in trees])
            for tree in trees:
                if tree.marker == marker:
                    return _Claim(tree, tree.root.pid)
        return None

    def _charge(self, gauge: Gauge, claim: _Claim) -> None:
        self._claims[gauge.pid] = claim
        claim.tree.footprint.add(gauge, related=gauge.pid != claim.through)

    def _release(self, pid: int) -> None:
        if claim := self._claims.pop(pid, None):
            claim.tree.footprint.remove(pid)


def _is_younger(child: Stat, parent: Stat) -> bool:
    """Age rules out descent even where a stale parent pid suggests it, as on Windows."""
    return child.started >= parent.started


def _lists_file(maps: bytes, path: str) -> bool:
    name = b" " + os.fsencode(Path(path).resolve())
    return name + b"\n" in maps or name + b" (deleted)\n" in maps
