"""What the trials run. Each logs its own progress, so no policy is taken at its word."""

import json
import mmap
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from ray import tune

from benchmarks.workloads import WORKLOADS, Config, Workload, loss

_SLICE_SECONDS = 0.05


class Progress:
    def __init__(self, log: Path) -> None:
        self._log, self._trial, self._step = log, tune.get_context().get_trial_id(), 0

    def note(self, event: str, **details: Any) -> None:
        entry = {"trial": self._trial, "event": event, "time": time.time(), **details}
        with self._log.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def worked(self, seconds: float) -> None:
        """For steps so long that it matters how far into one a trial was killed."""
        self.note("work", seconds=seconds)

    def report(self, loss: float) -> None:
        self.note("step", step=self._step)
        self._step += 1
        tune.report({"loss": loss})


Training = Callable[[Workload, Config, Progress], None]


def train(config: Config, *, workload_name: str, log: Path, fit: Training) -> None:
    progress = Progress(log)
    progress.note("start", config=config)
    try:
        fit(WORKLOADS[workload_name], config, progress)
    except Exception as error:
        progress.note("error", message=str(error))
        raise


def hold_memory(workload: Workload, config: Config, progress: Progress) -> None:
    allocate = _allocator(workload)
    held = 0
    with ExitStack() as blocks:
        for index, step in enumerate(workload.steps(config)):
            wanted = int(step.mib * 2**20)
            if wanted > held:
                blocks.enter_context(allocate(wanted - held))
                held = wanted
            _work(step.seconds)
            progress.report(loss(config, index))


def _allocator(workload: Workload) -> Callable[[int], AbstractContextManager[Any]]:
    if workload.pool == "host":
        return _touched_pages
    from integration.fakegpu import cuda

    return cuda.allocate


def _touched_pages(size: int) -> mmap.mmap:
    """Unlike the heap, a mapping goes back to the kernel the moment it is closed."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    np.frombuffer(pages, dtype=np.uint8)[:: mmap.PAGESIZE] = 1
    return pages


def _work(seconds: float) -> None:
    """Wait in slices: one long sleep would count time spent suspended as progress."""
    while seconds > 0:
        before = time.monotonic()
        time.sleep(min(seconds, _SLICE_SECONDS))
        seconds -= min(time.monotonic() - before, 2 * _SLICE_SECONDS)
