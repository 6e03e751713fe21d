"""Starts the embedded cluster that a test asks for, and ends the one before it."""

import mmap
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import ray

from tune_headroom.units import MiB

RAY_ITSELF = 550 * MiB
NO_PRESTART = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def uncounted():
    """Freed pages on the kernel's per-CPU lists, which read as used: up to a GiB after a test."""
    counts = re.findall(r"^\s+count:\s+(\d+)", Path("/proc/zoneinfo").read_text(), re.M)
    return sum(map(int, counts)) * mmap.PAGESIZE


def used():
    memory = psutil.virtual_memory()
    return memory.total - memory.available - uncounted()


def kill_line_at(line):
    return {"RAY_memory_usage_threshold": str(line / psutil.virtual_memory().total)}


def settle():
    """Ray counts those pages against its kill line, until they have drained."""
    deadline = time.monotonic() + 15
    while uncounted() > 200 * MiB and time.monotonic() < deadline:
        time.sleep(0.25)


@dataclass
class Cluster:
    kill_line: int | None

    @property
    def room(self):
        """MiB under the kill line, now."""
        return (self.kill_line - used()) // MiB


class Clusters:
    def __init__(self):
        self._spec = self._cluster = self._environment = None

    def start(self, *, cpus=8, room=None, env=None, **options):
        """`room` puts Ray's kill line about that many MiB above an idle cluster's use."""
        spec = (cpus, room, env, options)
        if spec == self._spec and room is None and ray.is_initialized():
            return self._cluster
        self.stop()
        env = {**NO_PRESTART, **(env or {})}
        kill_line = None
        if room is not None:
            kill_line = used() + RAY_ITSELF + room * MiB
            env |= kill_line_at(kill_line)
        self._environment = mock.patch.dict(os.environ, env)
        self._environment.start()
        options = {"object_store_memory": 200 * MiB, "include_dashboard": False, **options}
        ray.init(address="local", num_cpus=cpus, **options)
        if room is not None:
            settle()
        self._spec, self._cluster = spec, Cluster(kill_line)
        return self._cluster

    def stop(self):
        ray.shutdown()
        if self._environment is not None:
            self._environment.stop()
        self._spec = self._cluster = self._environment = None
