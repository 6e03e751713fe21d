"""This node's host memory as a pool."""

import math
import os
from collections.abc import Collection, Sequence

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.holder import Holder
from tune_headroom.core.readings import PoolReading
from tune_headroom.node.registry import Entry
from tune_headroom.probes import tmpfs
from tune_headroom.probes.host import Ceiling, HostProbe
from tune_headroom.probes.lag import ReleaseLag
from tune_headroom.probes.outsiders import Outsiders, ancestors
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.units import MiB

_SCAN_EVERY_S = 0.25
_COUNT_FILES_EVERY_S = 2.0
_BARE_FORK_SERVER = 128 * MiB
_CAP_STEP = 64 * MiB
"""Each change of the limit is journalled."""


class Host:
    def __init__(self, node: str, probe: HostProbe, rule: PoolRule, driver: int | None) -> None:
        self.id = f"{node}/host"
        self.probe = probe
        self.driver_bytes = 0
        self.headroom = 0
        """By the kernel's own figure, which is the one that Ray kills by."""
        self.machine_is_the_limit = False
        """The nearest limit counts the whole machine's use, and is not the user's own."""
        self._ceilings: Sequence[Ceiling] = ()
        self._lag = ReleaseLag()
        self._rule = rule
        self._driver = driver
        # Whatever launched the sweep is there for as long as the sweep is.
        self._family = {os.getpid()} | (ancestors(driver) if driver else set())
        self._outsiders = Outsiders()
        self._holders: tuple[Holder, ...] = ()
        self._tmpfs = tmpfs.folders()
        self._files = 0
        self._scanned_at = self._counted_at = -math.inf

    def read(
        self,
        now: float,
        ours: int,
        trees: ProcessTrees,
        others: Sequence[Entry],
        shared: Collection[int] = (),
        fork_servers: int = 0,
    ) -> PoolReading:
        self._ceilings = self.probe.ceilings()
        tightest = self._tightest
        whole_machine = tightest.scope is None
        if now - self._scanned_at >= _SCAN_EVERY_S:
            self._scanned_at = now
            self._scan(now, {*trees.all_pids(), *shared}, others)
        if self._tmpfs and now - self._counted_at >= _COUNT_FILES_EVERY_S:
            user = None if whole_machine else os.getuid()
            files = tmpfs.file_bytes(self._tmpfs, user)
            self._counted_at, self._files = now, self.probe.files_against(tightest, files)
        cap = self._cap(fork_servers)
        staying = ours - trees.exiting()
        room = tightest.free + staying
        room += self._lag.update(now, room, staying)
        trees.note_room(now, room, tightest.free)
        self.headroom = tightest.free if cap is None else min(tightest.free, cap - ours)
        self.machine_is_the_limit = whole_machine and self.headroom == tightest.free
        if cap is not None and cap < room:
            reserve = self._rule.reserve_bytes(cap)
        else:
            reserve = self._rule.reserve_bytes(room, in_cgroup=tightest.is_cgroup)
        return PoolReading(
            self.id,
            "host",
            "host memory",
            tightest.limit,
            tightest.source,
            room - ours,
            ours,
            reserve,
            cap,
            outsiders=self._holders,
            files=self._files,
        )

    @property
    def _tightest(self) -> Ceiling:
        return min(self._ceilings, key=lambda ceiling: ceiling.free)

    def is_shared_with(self, sweep: Entry) -> bool:
        return sweep.is_under(self._tightest.scope)

    def taken_by(self, claims: Sequence[tuple[Entry, int]]) -> int:
        """What these bytes of other sweeps take from our room. Each counts under its own limits."""
        return self._tightest.free - min(
            ceiling.free - sum(count for entry, count in claims if entry.is_under(ceiling.scope))
            for ceiling in self._ceilings
        )

    def _cap(self, fork_servers: int) -> int | None:
        """The user's limit, less the libraries among the bytes that fork servers hold."""
        limit = self._rule.limit_bytes(self.probe.total())
        libraries = max(fork_servers - _BARE_FORK_SERVER, 0) // _CAP_STEP * _CAP_STEP
        return None if limit is None else max(limit - libraries, limit // 4)

    def _scan(self, now: float, pids: Collection[int], others: Sequence[Entry]) -> None:
        leased = {pid for e in others if e.is_visible for pid in (e.agent, *e.pids)}
        holders, tightest = [], self._tightest
        for holder in self._outsiders.scan(now, {*pids, *self._family, *leased}):
            if holder.pid == self._driver:
                self.driver_bytes = holder.used
            elif holder.pid and self.probe.counts_against(tightest, holder.pid):
                holders.append(holder)
        for entry in others:
            if (held := entry.held.get("host", 0)) and self.is_shared_with(entry):
                name = f"the trials of the sweep {entry.name or entry.sweep}"
                pid = entry.agent if entry.is_visible else None
                holders.append(Holder(name, pid, held, held, is_sweep=True))
        self._holders = tuple(holders)
