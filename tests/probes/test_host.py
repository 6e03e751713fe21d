"""The host probe, and through it the cgroup reader, against trees shaped like /proc and /sys."""

from types import SimpleNamespace

import psutil
import pytest

from tune_headroom.probes import host
from tune_headroom.probes.host import Ceiling, HostProbe, RayMonitor
from tune_headroom.units import GiB

PHYSICAL = Ceiling("physical memory", 64 * GiB, 24 * GiB)
RAY_ON_HOST = Ceiling("Ray's memory monitor (50% of 64.00 GiB)", 32 * GiB, 24 * GiB)
V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
HYBRID_MOUNTS = (
    "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
)
V1_UNLIMITED = 9223372036854771712


class Machine:
    def __init__(self, root):
        self.root = root
        self.write("proc/vmstat", "pgfault 9\noom_kill 11")
        self.write(
            "proc/meminfo",
            f"MemTotal:   {64 * 2**20} kB\nMemFree:   5 kB\nMemAvailable:   {40 * 2**20} kB\n"
            f"SwapTotal:   {2**30} kB\nSwapFree:   {2**30} kB",
        )

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{content}\n")

    def v2(self, name, *, limit="max", high="max", anon=GiB, shmem=0, kills=0, slab=0):
        """A cgroup that also holds 3 GiB of file cache."""
        base = f"sys/fs/cgroup/{name}/memory"
        self.write(f"{base}.max", limit)
        self.write(f"{base}.high", high)
        self.write(f"{base}.swap.max", 100 * GiB)
        self.write(f"{base}.current", anon + shmem + slab + 3 * GiB)
        self.write(f"{base}.events", f"oom 50\noom_kill {kills}\noom_group_kill 60")
        self.write(
            f"{base}.stat",
            f"anon {anon}\nfile {shmem + 3 * GiB}\nshmem {shmem}\nanon_thp 7\n"
            f"inactive_file {GiB}\nactive_file {2 * GiB}\nslab_reclaimable {slab}",
        )

    def v1(self, name, *, limit=V1_UNLIMITED, inherited=V1_UNLIMITED, used=GiB, kills=0):
        base = f"sys/fs/cgroup/memory/{name}/memory"
        self.write(f"{base}.limit_in_bytes", limit)
        self.write(f"{base}.usage_in_bytes", used + 3 * GiB)
        self.write(f"{base}.oom_control", f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}")
        self.write(
            f"{base}.stat",
            f"inactive_file 1\nactive_file 2\nhierarchical_memory_limit {min(limit, inherited)}\n"
            f"total_inactive_file {GiB}\ntotal_active_file {2 * GiB}",
        )

    def probe(self, membership, mounts=V2_MOUNT, *, enabled=True, pid=None, swap=False):
        self.write(f"proc/{pid or 'self'}/cgroup", membership)
        self.write("proc/self/mountinfo", f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}")
        return HostProbe(RayMonitor(0.5, None, enabled, swap), root=self.root, pid=pid)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", True)
    return Machine(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(host, "time", clock)
    return clock


def test_without_cgroups(machine):
    probe = machine.probe("0::/", mounts="")
    assert probe.ceilings() == [PHYSICAL, RAY_ON_HOST]
    assert (probe.total(), probe.oom_kills(), PHYSICAL.free) == (64 * GiB, 11, 40 * GiB)
    assert machine.probe("0::/", enabled=False).ceilings() == [PHYSICAL]


def test_in_a_container_cache_is_free_and_tmpfs_is_not(machine):
    machine.v2("", limit=8 * GiB, shmem=2 * GiB, kills=3)
    probe = machine.probe("0::/")
    assert probe.ceilings()[1:] == [
        Ceiling("cgroup / memory.max", 8 * GiB, 3 * GiB),
        Ceiling("Ray's memory monitor (50% of 8.00 GiB)", 4 * GiB, 3 * GiB),
    ]
    assert (probe.total(), probe.oom_kills()) == (8 * GiB, 3)


def test_reclaimable_slab_counts_for_ray_but_not_for_the_kernel(machine):
    machine.v2("", limit=8 * GiB, slab=2 * GiB)
    kernel, ray = machine.probe("0::/").ceilings()[1:]
    assert (kernel.used, ray.used) == (GiB, 3 * GiB)


def test_swap_moves_rays_line_where_ray_counts_it_and_is_never_room(machine):
    sizes = {"MemTotal": 64, "MemAvailable": 40, "SwapTotal": 16, "SwapFree": 6}
    machine.write("proc/meminfo", "\n".join(f"{k}: {gib * 2**20} kB" for k, gib in sizes.items()))
    assert machine.probe("0::/", mounts="").ceilings() == [PHYSICAL, RAY_ON_HOST]
    with_swap = Ceiling("Ray's memory monitor (50% of 80.00 GiB)", 40 * GiB, 34 * GiB)
    assert machine.probe("0::/", mounts="", swap=True).ceilings() == [PHYSICAL, with_swap]

    machine.v2("", limit=8 * GiB)
    machine.write("sys/fs/cgroup/memory.swap.max", 4 * GiB)
    machine.write("sys/fs/cgroup/memory.swap.current", 3 * GiB)
    assert machine.probe("0::/", swap=True).ceilings()[1:] == [
        Ceiling("cgroup / memory.max", 8 * GiB, GiB),
        Ceiling("Ray's memory monitor (50% of 12.00 GiB)", 6 * GiB, 4 * GiB),
    ]


def test_swap_under_v1_is_the_difference_of_two_counters(machine):
    machine.v1("", limit=8 * GiB)
    machine.write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", 12 * GiB)
    machine.write("sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", 6 * GiB)
    line = machine.probe("4:memory:/", HYBRID_MOUNTS.format("/"), swap=True).ceilings()[-1]
    assert (line.limit, line.used) == (6 * GiB, 3 * GiB)


def test_only_what_is_under_a_limit_counts_against_it(machine):
    machine.v2("job7", limit=8 * GiB, shmem=GiB)
    for pid, path in {1: "/job7/step_batch", 2: "/job8/step_0"}.items():
        machine.write(f"proc/{pid}/cgroup", f"0::{path}")
    probe = machine.probe("0::/job7/step_0")
    physical, job, _ = probe.ceilings()
    assert [probe.counts_against(job, pid) for pid in (1, 2)] == [True, False]
    assert probe.counts_against(physical, 2)
    assert [probe.files_against(limit, 9 * GiB) for limit in (physical, job)] == [9 * GiB, GiB]


def test_limits_on_ancestors_count_though_ray_misses_them(machine):
    machine.v2("slurm", limit=20 * GiB, anon=16 * GiB, kills=9)
    machine.v2("slurm/job:7", limit=12 * GiB, high=10 * GiB, kills=2)
    probe = machine.probe("0::/slurm/job:7/no_controller_here", pid=77)
    assert probe.ceilings()[1:] == [
        Ceiling("cgroup /slurm/job:7 memory.max", 12 * GiB, GiB),
        Ceiling("cgroup /slurm/job:7 memory.high", 10 * GiB, GiB),
        Ceiling("cgroup /slurm memory.max", 20 * GiB, 16 * GiB),
        RAY_ON_HOST,
    ]
    assert (probe.total(), probe.oom_kills()) == (10 * GiB, 2)


def test_a_limit_above_physical_memory_is_no_limit(machine):
    machine.v2("", limit=100 * GiB)
    assert machine.probe("0::/").ceilings() == [PHYSICAL, RAY_ON_HOST]


def test_v1_beside_an_empty_v2(machine):
    machine.v1("")
    machine.v1("job", limit=6 * GiB, used=2 * GiB)
    machine.v1("job/step", inherited=6 * GiB, kills=4)
    probe = machine.probe("4:memory:/job/step\n1:cpu:/other\n0::/", HYBRID_MOUNTS.format("/"))
    job = Ceiling("cgroup /job memory.limit_in_bytes", 6 * GiB, 2 * GiB)
    assert (probe.ceilings(), probe.oom_kills()) == ([PHYSICAL, job, RAY_ON_HOST], 4)


@pytest.mark.parametrize("path", ["/docker/a b", "/", "/../elsewhere"])
def test_a_mount_of_the_containers_own_cgroup(machine, path):
    machine.v1("", limit=8 * GiB)
    probe = machine.probe(f"4:memory:{path}", HYBRID_MOUNTS.format(r"/docker/a\040b"))
    assert probe.ceilings()[1:] == [
        Ceiling("cgroup /docker/a b memory.limit_in_bytes", 8 * GiB, GiB),
        Ceiling("Ray's memory monitor (50% of 8.00 GiB)", 4 * GiB, GiB),
    ]


def test_a_v1_limit_above_the_containers_view(machine):
    machine.v1("", inherited=5 * GiB)
    probe = machine.probe("4:memory:/", HYBRID_MOUNTS.format("/"))
    assert probe.ceilings()[1:] == [Ceiling("a cgroup above /", 5 * GiB, GiB), RAY_ON_HOST]


def test_resource_isolation_replaces_the_threshold(machine):
    machine.v2("ray-node_ab12/system", anon=5 * GiB, shmem=4 * GiB)
    machine.v2("ray-node_ab12/user", high=57 * GiB, anon=2 * GiB, shmem=GiB)
    assert machine.probe("0::/ray-node_ab12/user/workers").ceilings()[1:] == [
        Ceiling("cgroup /ray-node_ab12/user memory.high", 57 * GiB, 3 * GiB),
        Ceiling("Ray's memory monitor (resource isolation)", 57 * GiB, 7 * GiB),
    ]


def test_use_is_followed_at_once_and_limits_within_a_second(machine, clock):
    machine.v2("job", limit=8 * GiB)
    probe = machine.probe("0::/job", enabled=False)
    assert probe.ceilings()[1].free == 7 * GiB
    machine.v2("job", limit=4 * GiB, anon=2 * GiB)
    assert probe.ceilings()[1].used == 2 * GiB
    clock.now += 1
    assert probe.ceilings()[1].free == 2 * GiB

    machine.v2("other", limit=3 * GiB)
    machine.write("proc/self/cgroup", "0::/other")
    clock.now += 1
    assert probe.total() == 3 * GiB
    (machine.root / "sys/fs/cgroup/other/memory.current").unlink()
    assert probe.ceilings() == [PHYSICAL]


def test_windows_and_macos_use_psutil_alone(machine, monkeypatch):
    machine.v2("", limit=GiB)
    monkeypatch.setattr(psutil, "LINUX", False)
    memory = SimpleNamespace(total=16 * GiB, available=10 * GiB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    probe = machine.probe("0::/")
    assert probe.ceilings() == [Ceiling("physical memory", 16 * GiB, 6 * GiB)]
    assert (probe.total(), probe.oom_kills()) == (16 * GiB, None)


def test_this_machine():
    physical = HostProbe(RayMonitor()).ceilings()[0]
    assert 0 < physical.used < physical.limit == psutil.virtual_memory().total
