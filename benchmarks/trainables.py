"""What the trials run. Each logs its own progress, so no policy is taken at its word."""

import json
import mmap
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from ray import tune

from benchmarks.workloads import WORKLOADS, Config, Workload, loss

_SLICE_SECONDS = 0.05

Training = Callable[[Workload, Config], Generator[float]]
"""Yields the loss after each step."""


def train(config: Config, *, workload_name: str, log: Path, steps: Training) -> None:
    workload = WORKLOADS[workload_name]
    trial = tune.get_context().get_trial_id()

    def note(event: str, **details: Any) -> None:
        with log.open("a") as file:
            file.write(json.dumps({"trial": trial, "event": event, **details}) + "\n")

    note("start", config=config, time=time.time())
    with closing(steps(workload, config)) as losses:
        try:
            for step, value in enumerate(losses):
                note("step", step=step, time=time.time())
                tune.report({"loss": value})
        except Exception as error:
            note("error", message=str(error), time=time.time())
            raise


def hold_memory(workload: Workload, config: Config) -> Generator[float]:
    allocate = _allocator(workload)
    held = 0
    with ExitStack() as blocks:
        for index, step in enumerate(workload.steps(config)):
            wanted = int(step.mib * 2**20)
            if wanted > held:
                blocks.enter_context(allocate(wanted - held))
                held = wanted
            _work(step.seconds)
            yield loss(config, index)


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
