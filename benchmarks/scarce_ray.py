"""Start a Ray whose kill line lies a chosen distance above idle use.

Run as a module, it writes the bytes that an idle Ray takes to the file named.
"""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.run_folder import publish
from tune_headroom.units import MiB

# Limit, usage and the prefix of memory.stat's keys, for cgroup v2 and v1.
_CGROUP_ROOTS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", ""),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def used_and_total() -> tuple[int, int]:
    """Memory as Ray's monitor counts it."""
    machine = psutil.virtual_memory()
    for root, limit_file, usage_file, prefix in _CGROUP_ROOTS:
        limit = (root / limit_file).read_text().strip() if (root / limit_file).exists() else "max"
        if limit != "max" and int(limit) < machine.total:
            stat = dict(line.split() for line in (root / "memory.stat").read_text().splitlines())
            cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
            return int((root / usage_file).read_text()) - cache, int(limit)
    return machine.total - machine.available, machine.total


def start_ray(**options: Any) -> None:
    # Tune's actors cannot use prestarted workers, which would only blur what idle means.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    ray.init(include_dashboard=False, object_store_memory=100 * MiB, **options)


def start_scarce_ray(*, room: int, ray_footprint: int, **options: Any) -> int:
    """Call with all imports done. Returns the room that there turned out to be."""
    used, total = used_and_total()
    line = used + ray_footprint + room
    if line > 0.95 * total:
        raise SystemExit(
            f"This workload needs {(ray_footprint + room) // MiB} MiB, "
            f"and only {int(0.95 * total - used) // MiB} MiB are free."
        )
    os.environ.update(RAY_memory_usage_threshold=str(line / total))
    start_ray(**options)
    return line - used_and_total()[0]


def _measure_footprint() -> int:
    before, _ = used_and_total()
    start_ray(num_cpus=1)
    time.sleep(2)  # Ray's agents are still importing when init returns.
    readings = []
    for _ in range(9):
        time.sleep(0.1)
        readings.append(used_and_total()[0])
    return statistics.median_low(readings) - before


if __name__ == "__main__":
    publish(Path(sys.argv[1]), {"bytes": _measure_footprint()})
    sys.stdin.read()  # The launcher ends this process together with its Ray.
