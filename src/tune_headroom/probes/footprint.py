"""How many bytes a family of processes holds, with shared pages counted once.

The kernel offers a cheap figure that repeats shared pages in every fork, and an exact one that
costs milliseconds per gigabyte. A `Footprint` follows the changes of the first, and `surveyor`
corrects it with the second. Where the cheap figure is ambiguous we take
the lower reading, since a false peak gets a trial evicted.
"""

import copy
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from tune_headroom.units import KiB, MiB

HAS_PROCFS = sys.platform == "linux"
UNREADABLE = (OSError, psutil.Error)
"""What reading a process raises once it is gone, or if it is not ours to read."""

_FORKED_WITHOUT_EXEC = 0x40
_NOISE = MiB
_MAPPING = re.compile(rb"\n([0-9a-f]+)-([0-9a-f]+) ...s \w+ (\w+):(\w+) (\d+) *(.*)")
_SIZE_FIELD = re.compile(rb"\n(\w+):\s+(\d+) kB")
_UNMOUNTED_SHMEM = (b"/dev/zero", b"/memfd:", b"/SYSV", b"[anon_shmem")
_OBJECT_STORE = re.compile(rb"[/:]plasma\w{0,6}( \(deleted\))?$")


class Stat(NamedTuple):
    """The parts of /proc/PID/stat that we use."""

    parent: int
    started: float
    forked: bool = False
    """It has not called exec, so it may share pages with its parent."""
    faults: int = 0
    is_thread: bool = False
    reapable: bool = False
    """Every thread has exited, so its pages are back."""
    stack: int = 0
    """Where its stack begins. A fork keeps that, and exec draws it anew."""


def read_proc(pid: int | str, name: str) -> bytes:
    """One small file of /proc, in a third of the time that `open` takes."""
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, 16 * KiB)
    finally:
        os.close(descriptor)


def read_stat(pid: int) -> Stat:
    if not HAS_PROCFS:
        process = psutil.Process(pid)
        return Stat(process.ppid(), process.create_time())
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return Stat(
        parent=int(fields[1]),
        started=int(fields[19]),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        faults=int(fields[7]),
        is_thread=fields[35] == b"-1",
        reapable=fields[0] in b"ZX" and int(fields[17]) <= 1,
        stack=int(fields[25]),
    )


def resident_bytes(pid: int) -> int:
    """A quick ceiling on what a process holds."""
    if HAS_PROCFS:
        return int(read_proc(pid, "statm").split()[1]) * mmap.PAGESIZE
    return psutil.Process(pid).memory_info().rss


def shared_anonymous(pid: int) -> int:
    """The pages of a fork that neither side has written to since. Linux only."""
    sizes = _sizes(read_proc(pid, "smaps_rollup"))
    return min(sizes.get(b"Shared_Dirty", 0), sizes.get(b"Anonymous", 0))


def _sizes(text: bytes) -> dict[bytes, int]:
    """The "Name: 12 kB" lines of a /proc file in bytes, with repeated names added up."""
    sizes: dict[bytes, int] = {}
    for name, count in _SIZE_FIELD.findall(text):
        sizes[name] = sizes.get(name, 0) + int(count) * KiB
    return sizes


@cache
def _tmpfs_devices() -> frozenset[bytes]:
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return frozenset(mount.split()[2] for mount in mounts if b" - tmpfs " in mount)


def _shmem_mappings(maps: bytes) -> Iterator[re.Match[bytes]]:
    """The header lines of shared-memory mappings, other than Ray's object store."""
    for mapping in _MAPPING.finditer(b"\n" + maps):
        device = b"%d:%d" % (int(mapping[3], 16), int(mapping[4], 16))
        in_memory = device in _tmpfs_devices() or mapping[6].startswith(_UNMOUNTED_SHMEM)
        if in_memory and not _OBJECT_STORE.search(mapping[6]):
            yield mapping


class Exact(NamedTuple):
    """A costly reading of one process."""

    anonymous: int
    private: int
    """The part of `anonymous` that surely no other process maps."""
    share: int = 0
    """Its fair share of the rest."""
    shmem: int = 0
    shmem_share: int = 0


Survey = dict["_Account", tuple["Gauge", Exact]]
"""Each process's exact reading, with the copy of its gauge that took it."""


class Gauge:
    """One process, read through psutil alone."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.pid = pid
        self.stat = read_stat(pid)
        self.anonymous = 0
        """Resident or swapped, including what it shares with its forks."""
        self.shmem = 0
        """Resident, less what is known to be the object store."""
        self.segments: dict[bytes, int] = {}
        """The mapped size of each shared-memory segment outside the object store."""
        self.exiting = False
        self.gone = False

    def update(self) -> bool:
        """Take the cheap reading, and say whether it changed."""
        before = self.anonymous
        try:
            self.gone = not self.process.is_running()
            self.gone = self.gone or self.process.status() == psutil.STATUS_ZOMBIE
            memory = self.process.memory_info()
            # Windows also tells private bytes, which leave out mapped files.
            self.anonymous = min(memory.rss, getattr(memory, "private", memory.rss))
        except psutil.NoSuchProcess:
            self.gone = True
        except psutil.AccessDenied:
            pass
        return self.gone or self.anonymous != before

    def exact(self) -> Exact | None:
        return Exact(self.anonymous, min(self.anonymous, self.process.memory_full_info().uss))

    def learn_from(self, twin: "Gauge") -> None:
        """Takes over what a copy found out with its exact reading."""


class ProcfsGauge(Gauge):
    """One process on Linux. An open /proc file is quick to read, and never follows a reused pid."""

    _VFORK_FAULTS = 16

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._statm = os.open(f"/proc/{pid}/statm", os.O_RDONLY)
        weakref.finalize(self, os.close, self._statm)
        self._text = b""
        self._mapped = self._resident = self._backed = self._swap = 0
        self._all_shmem = self._store = 0
        self._mapped_when_listed = self._shmem_when_listed = 0

    def update(self) -> bool:
        try:
            text = os.pread(self._statm, 128, 0)
            if text == self._text:
                return False
            mapped, resident, backed = (int(pages) * mmap.PAGESIZE for pages in text.split()[:3])
            if mapped == 0:
                # An exiting process reads as empty well before its pages are back.
                self.exiting = True
                self.gone = read_stat(self.pid).reapable
                return self.gone
            self._absorb(mapped, resident - backed, backed)
            self._text = text
        except (ProcessLookupError, FileNotFoundError):
            self.gone = True
        except PermissionError:
            return False
        return True

    def _absorb(self, mapped: int, resident: int, backed: int) -> None:
        shrank = resident < self._resident
        if shrank and self.stat.forked:
            self.stat = read_stat(self.pid)
        if shrank or backed != self._backed or self._swap or not self._text:
            status = _sizes(read_proc(self.pid, "status"))
            if b"VmRSS" not in status:  # It began to exit just now.
                return
            resident = status.get(b"RssAnon", resident)
            self._all_shmem, self._swap = status.get(b"RssShmem", 0), status.get(b"VmSwap", 0)
        self._mapped, self._resident, self._backed = mapped, resident, backed
        self.anonymous = resident + self._swap
        grew = self._all_shmem > self._shmem_when_listed + _NOISE
        if grew and mapped != self._mapped_when_listed:
            self._list_segments()
        self._set_store(self._store if self.segments else self._all_shmem)

    def _set_store(self, store: int) -> None:
        self._store = max(0, min(store, self._all_shmem))
        self.shmem = self._all_shmem - self._store

    def _list_segments(self) -> None:
        self._mapped_when_listed, self._shmem_when_listed = self._mapped, self._all_shmem
        self.segments = {}
        with suppress(PermissionError):
            for mapping in _shmem_mappings(self._read_whole("maps")):
                segment = b":".join(mapping.group(3, 4, 5))
                size = int(mapping[2], 16) - int(mapping[1], 16)
                self.segments[segment] = self.segments.get(segment, 0) + size
        if sum(self.segments.values()) <= _NOISE:  # Locks and markers are not worth a survey.
            self.segments = {}

    def exact(self) -> Exact | None:
        stat = read_stat(self.pid)
        if stat.forked and stat.faults < self._VFORK_FAULTS:
            # A vfork borrows its parent's address space, and would report all of it as its own.
            return None
        if self._all_shmem > _NOISE or self.segments:
            self._list_segments()
        if not self.segments:
            self._set_store(self._all_shmem)
            with suppress(FileNotFoundError):
                sizes = _sizes(read_proc(self.pid, "smaps_rollup"))
                if b"Pss_Anon" in sizes:  # Since Linux 5.3.
                    backed = sizes[b"Pss_File"] + sizes[b"Pss_Shmem"]
                    return self._split(sizes, sizes[b"Pss_Anon"], backed, shmem_share=0)
        return self._exact_by_mapping()

    def learn_from(self, twin: Gauge) -> None:
        assert isinstance(twin, ProcfsGauge)
        self.segments, self._store = twin.segments, twin._store
        self._mapped_when_listed = twin._mapped_when_listed
        self._shmem_when_listed = twin._shmem_when_listed
        self._text = b""  # So that the next update takes in what has changed since.

    def _exact_by_mapping(self) -> Exact | None:
        anonymous = []
        shmem = []
        for block in re.split(rb"\n(?=[0-9a-f]+-)", self._read_whole("smaps")):
            if not re.search(rb"\nAnonymous: +0 kB", block):
                anonymous.append(block)
            elif any(_shmem_mappings(block)):
                shmem.append(_sizes(block))
        sizes = _sizes(b"\n".join(anonymous))
        if not sizes:
            return None
        self._set_store(self._all_shmem - sum(segment[b"Rss"] for segment in shmem))
        shmem_share = sum(segment[b"Pss"] for segment in shmem)
        backed = sizes[b"Rss"] - sizes[b"Anonymous"]
        return self._split(sizes, max(0, sizes[b"Pss"] - backed), backed, shmem_share)

    def _split(self, sizes: dict[bytes, int], fair: int, backed: int, shmem_share: int) -> Exact:
        anonymous = sizes[b"Anonymous"] + sizes[b"Swap"]
        fair += sizes.get(b"SwapPss", 0)
        # The kernel does not say how much private memory is anonymous; these are two floors.
        unshared = sizes[b"Private_Clean"] + sizes[b"Private_Dirty"] - backed
        private = min(fair, max(0, unshared, 2 * fair - anonymous))
        return Exact(anonymous, private, fair - private, self.shmem, shmem_share)

    def _read_whole(self, name: str) -> bytes:
        return Path(f"/proc/{self.pid}/{name}").read_bytes()


def open_gauge(pid: int) -> Gauge | None:
    """A gauge that has taken its first reading, or None if the process is gone."""
    try:
        gauge = ProcfsGauge(pid) if HAS_PROCFS else Gauge(pid)
    except UNREADABLE:
        return None
    gauge.update()
    return None if gauge.gone else gauge


class _Account:
    """One process's anonymous memory, split into its own and what it may share."""

    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self.own = gauge.anonymous
        self.inherited = 0
        self.shmem_when_surveyed = 0

    def update(self) -> bool:
        was_forked = self.gauge.stat.forked
        if not self.gauge.update():
            return False
        if was_forked and not self.gauge.stat.forked:
            self.inherited = 0
        self.follow()
        return True

    def follow(self) -> None:
        """Growth is its own, and so is the first of what it frees."""
        self.inherited = min(self.inherited, self.gauge.anonymous)
        self.own = self.gauge.anonymous - self.inherited


class Footprint:
    """The anonymous and shared memory of some processes, of which `total` is the sum."""

    def __init__(self) -> None:
        self.total = 0
        self.surveyed_at = -float("inf")
        self._accounts: dict[int, _Account] = {}
        self._shared = 0
        self._surveyed_shmem = 0

    def __contains__(self, pid: int) -> bool:
        return pid in self._accounts

    def __len__(self) -> int:
        return len(self._accounts)

    @property
    def gauges(self) -> list[Gauge]:
        return [account.gauge for account in self._accounts.values()]

    @property
    def needs_survey(self) -> bool:
        return len(self) > 1 or any(gauge.segments for gauge in self.gauges)

    def add(self, gauge: Gauge, *, related: bool = True) -> None:
        """Count a process. Unless `related`, it shares no pages with those already here."""
        account = _Account(gauge)
        if related and gauge.stat.forked and self._accounts:
            self._inherit(account)
        self._accounts[gauge.pid] = account
        self._add_up()

    def remove(self, pid: int) -> None:
        del self._accounts[pid]
        self._add_up()

    def update(self) -> list[int]:
        """Take the cheap readings. Drops the processes that are gone, and returns their pids."""
        changed = False
        gone = []
        for pid, account in self._accounts.items():
            if account.update():
                changed = True
                if account.gauge.gone:
                    gone.append(pid)
        for pid in gone:
            del self._accounts[pid]
        if changed:
            self._add_up()
        return gone

    def survey(self) -> Survey:
        """Take the exact readings. It changes nothing, so another thread may do it."""
        survey: Survey = {}
        for account in list(self._accounts.values()):
            twin = copy.copy(account.gauge)
            with suppress(*UNREADABLE):
                if not twin.gone and (reading := twin.exact()):
                    # Pages being unmapped leave the exact figure first, and are not growth.
                    anonymous = max(reading.anonymous, twin.anonymous)
                    survey[account] = twin, reading._replace(anonymous=anonymous)
        return survey

    def correct(self, survey: Survey) -> None:
        if not survey:
            return
        self._shared = self._surveyed_shmem = 0
        for account in self._accounts.values():
            gauge = account.gauge
            twin, reading = survey.get(account, (None, None))
            if twin is not None:
                gauge.learn_from(twin)
            account.update()
            # One that left or shrank meanwhile has passed its share on to those read after it.
            if reading is None or gauge.exiting or gauge.gone:
                continue
            freed = max(0, reading.anonymous - gauge.anonymous)
            account.inherited = reading.anonymous - reading.private
            account.follow()
            account.shmem_when_surveyed = reading.shmem
            self._shared += max(0, reading.share - max(0, freed - reading.private))
            self._surveyed_shmem += reading.shmem_share
        self._add_up()

    def _inherit(self, child: _Account) -> None:
        """Charge a new fork only for what it must have allocated since it was born."""
        size, stat = child.gauge.anonymous, child.gauge.stat
        largest = max(self._accounts.values(), key=lambda account: account.gauge.anonymous)
        parent = self._accounts.get(stat.parent, largest)
        touched = min(size - parent.gauge.anonymous, stat.faults * mmap.PAGESIZE)
        child.own = max(0, touched, size - largest.gauge.anonymous)
        child.inherited = size - child.own
        newly_shared = min(parent.own, max(0, child.inherited - parent.inherited))
        parent.inherited += newly_shared
        parent.follow()
        self._shared += newly_shared

    def _add_up(self) -> None:
        own = inherited = largest = 0
        for account in self._accounts.values():
            own += account.own
            inherited += account.inherited
            largest = max(largest, account.own + account.inherited)
        # Fair shares miss part of what the first process shares with its fork server.
        first = next((account.inherited for account in self._accounts.values()), 0)
        self._shared = max(min(self._shared, inherited), largest - own, first)
        self.total = own + self._shared + self._shmem()

    def _shmem(self) -> int:
        segments: dict[bytes, int] = {}
        # Processes that map the same segments are probably touching the same pages.
        groups: dict[frozenset[bytes], list[_Account]] = {}
        resident = 0
        for account in self._accounts.values():
            gauge = account.gauge
            if gauge.segments:
                segments |= gauge.segments
                resident += min(gauge.shmem, sum(gauge.segments.values()))
                groups.setdefault(frozenset(gauge.segments), []).append(account)
        estimate = self._surveyed_shmem
        for group in groups.values():
            most = max(account.gauge.shmem for account in group)
            estimate += max(0, most - max(account.shmem_when_surveyed for account in group))
        return min(estimate, resident, sum(segments.values()))
