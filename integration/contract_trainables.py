"""Trainables for the tests of schedulers, searchers, restoring and nested work."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import ray
from ray import tune

from integration.trainables import log, touch, work

LIMIT = {"host": {"limit": "480MiB"}}
"""Room for a few trials of 60 MiB, each with its actor."""
TOO_MUCH = 520


@contextmanager
def checkpoint_of(step):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        yield tune.Checkpoint.from_directory(folder)


def saved_step():
    checkpoint = tune.get_checkpoint()
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step").read_text())


def is_nth_config(config, place):
    records = map(json.loads, Path(config["log"]).read_text().splitlines())
    seen = list(dict.fromkeys(record["x"] for record in records if record["event"] == "start"))
    return seen.index(config["x"]) == place


def resumable(config):
    """Saves a checkpoint at every step. The loss is `x` over the step.

    The config that starts in place `heavy_place`, or whose `x` is `heavy_x`, takes too much
    memory at `heavy_step`. The first to reach its second step raises `error`, if given.
    """
    x = config["x"]
    log(config, "start", x=x, cpus=tune.get_context().get_trial_resources().head_cpus)
    heavy = x == config.get("heavy_x") or is_nth_config(config, config.get("heavy_place"))
    with touch(config.get("mib", 0)):
        for step in range(saved_step() + 1, config["steps"] + 1):
            work(config.get("seconds", 0))
            if heavy and step == config.get("heavy_step", 1):
                with touch(TOO_MUCH):
                    work(1.5)
            if "error" in config and step == 2:
                raise_once(config)
            log(config, "step", step=step, x=x)
            with checkpoint_of(step) as checkpoint:
                tune.report({"loss": x / step, "step": step}, checkpoint=checkpoint)


def raise_once(config):
    """Once in the whole experiment, since a restarted trial has a new id."""
    marker = Path(config["log"]).with_name("raised")
    if not marker.exists():
        marker.touch()
        raise {"memory": MemoryError, "bug": ValueError}[config["error"]]("first time")


def larger_is_better(config):
    """Takes `width` x `depth` MiB, and does the better the more it takes."""
    mib = config["width"] * config["depth"]
    log(config, "start", mib=mib)
    with touch(mib):
        work(0.3)
        log(config, "step", step=1, mib=mib)
        tune.report({"loss": 1000 / mib, "depth": config["depth"]})


class _Holder:
    def hold(self, config, trial):
        _hold(config, trial)


def _hold(config, trial):
    log(config, "helper", trial)
    with touch(config["mib"]):
        work(config["seconds"])


def with_actor(config):
    """Holds `mib` in an actor of its own."""
    log(config, "start")
    holder = ray.remote(num_cpus=0)(_Holder).remote()
    ray.get(holder.hold.remote(config, tune.get_context().get_trial_id()))
    log(config, "step", step=1)
    tune.report({"loss": 1.0})


def with_task(config):
    """Holds `mib` in a task."""
    log(config, "start")
    ray.get(ray.remote(num_cpus=0)(_hold).remote(config, tune.get_context().get_trial_id()))
    log(config, "step", step=1)
    tune.report({"loss": 1.0})


def with_data(config, data):
    """Reads all of `data`, and copies it first if `copy` is set."""
    log(config, "start")
    own = np.array(data) if config["copy"] else data
    for step in (1, 2, 3):
        loss = float(own.sum())
        work(0.5)
        log(config, "step", step=step)
        tune.report({"loss": loss})
