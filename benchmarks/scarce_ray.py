"""Start a Ray whose kill line lies a chosen distance above idle use.

Run as a module, it writes the bytes that an idle Ray takes to the file named.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.run_folder import publish
from integration.clusters import NO_PRESTART, uncounted
from tune_headroom.probes.cgroup import Hierarchy
from tune_headroom.units import MiB


def used_and_total() -> tuple[int, int]:
    """Memory as Ray's monitor counts it, once the last run's pages have drained."""
    machine = psutil.virtual_memory()
    container = Hierarchy(Path("/")).standard_top()
    limit, used = container.hard_limit(), container.use()
    if limit and limit < machine.total and used is not None:
        return used.counted, limit
    return machine.total - machine.available - uncounted(), machine.total


def start_ray(**options: Any) -> None:
    # Tune's actors cannot use prestarted workers, which would only blur what idle means.
    os.environ.update(NO_PRESTART)
    ray.init("local", include_dashboard=False, object_store_memory=100 * MiB, **options)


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
    """Summed over Ray's processes, since the machine's total moves with everything else on it."""
    before = _private_bytes_of_tree()
    start_ray(num_cpus=1)
    time.sleep(2)  # Ray's agents are still importing when init returns.
    return _private_bytes_of_tree() - before


def _private_bytes_of_tree() -> int:
    root = psutil.Process()
    readings = [process.memory_info() for process in (root, *root.children(recursive=True))]
    return sum(reading.rss - reading.shared for reading in readings)


if __name__ == "__main__":
    publish(Path(sys.argv[1]), {"bytes": _measure_footprint()})
    sys.stdin.read()  # The launcher ends this process together with its Ray.
