"""The drain, on a /proc whose stat_refresh gives back 8 MiB of each CPU's list for each read."""

import mmap
import threading
from pathlib import Path

import pytest

from tune_headroom.node.drain import NOTHING, Drain, Unreturned
from tune_headroom.probes.free_lists import unreturned_bytes
from tune_headroom.units import GiB, MiB

KEPT_MIB = 60
ZONE = "Node 0, zone   Normal\n  pages free     9\n        low      {low}\n        high     7\n"
CPU = "    cpu: 0\n              count:    {}\n              high:     5\n              batch: 63\n"


def pages(mib):
    return mib * MiB // mmap.PAGESIZE


class Kernel:
    def __init__(self, root, monkeypatch):
        self.root, self.reads, self.gives, self.refuses = root, 0, 8, False
        (root / "proc").mkdir()
        self.park(0, 0)
        read_bytes = Path.read_bytes
        monkeypatch.setattr(
            Path,
            "read_bytes",
            lambda path: self.refresh() if path.name == "stat_refresh" else read_bytes(path),
        )

    def park(self, *mib):
        self.lists = mib
        cpus = "".join(CPU.format(pages(count + KEPT_MIB // 2)) for count in mib)
        nearly_empty = ZONE.format(low=27) + CPU.format(200) * 2
        text = nearly_empty + ZONE.format(low=pages(KEPT_MIB)) + cpus
        (self.root / "proc/zoneinfo").write_text(text)

    def refresh(self):
        self.reads += 1
        if self.refuses:
            raise PermissionError
        self.park(*(max(count - self.gives, 0) for count in self.lists))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return Kernel(tmp_path, monkeypatch)


def watch(drain, now, room, free=200 * MiB):
    before = set(threading.enumerate())
    unreturned = drain.watch(now, room, free)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    return unreturned


def test_only_what_the_lists_will_give_back_counts(kernel):
    assert unreturned_bytes(kernel.root) == 0
    kernel.park(300, 20)
    assert unreturned_bytes(kernel.root) == 320 * MiB
    assert unreturned_bytes(kernel.root / "elsewhere") == 0


def test_parked_pages_are_drained_when_the_room_falls(kernel):
    drain = Drain(kernel.root)
    assert watch(drain, 0, GiB) == NOTHING
    kernel.park(500, 0)
    assert watch(drain, 1, GiB - 500 * MiB) == Unreturned(500 * MiB, 500 * MiB)
    assert unreturned_bytes(kernel.root) == 0
    assert watch(drain, 1.1, GiB) == NOTHING


def test_the_kernel_is_left_alone_where_memory_is_plentiful(kernel):
    kernel.park(500, 0)
    assert watch(Drain(kernel.root), 0, 20 * GiB, free=20 * GiB) == NOTHING
    assert not kernel.reads


@pytest.mark.parametrize("hindrance", [{"refuses": True}, {"gives": 0}])
def test_pages_that_cannot_be_drained_are_awaited_for_a_while_only(kernel, hindrance):
    vars(kernel).update(hindrance)
    kernel.park(500, 0)
    drain = Drain(kernel.root)
    watch(drain, 0, GiB)
    reads = kernel.reads
    assert watch(drain, 0.1, GiB + 50 * MiB) == Unreturned(returning=500 * MiB, imminent=0)
    assert watch(drain, 30, GiB + 50 * MiB) == NOTHING
    assert kernel.reads == reads


def test_the_hosts_cpus_are_interrupted_only_so_often(kernel):
    drain = Drain(kernel.root)
    for tick in range(100):
        kernel.park(500, 0)
        watch(drain, tick / 10, GiB + tick % 2 * 500 * MiB)
    assert 128 < kernel.reads <= 128 + 10 * 16


@pytest.mark.parametrize(
    ("namespace", "drained"),
    [("pid:[4026531836]", True), ("pid:[4026532999]", False), (None, False)],
)
def test_a_container_leaves_the_hosts_cpus_alone(kernel, namespace, drained):
    (kernel.root / ".dockerenv").touch()
    if namespace:
        (kernel.root / "proc/self/ns").mkdir(parents=True)
        (kernel.root / "proc/self/ns/pid").symlink_to(namespace)
    kernel.park(500, 0)
    assert watch(Drain(kernel.root), 0, GiB) == Unreturned(500 * MiB, 500 * MiB * drained)
    assert bool(kernel.reads) == drained
