"""Trainables that touch real pages, and log what they do where a test can read it."""

import json
import mmap
import os
import time
from pathlib import Path

import psutil
import ray
from ray import tune

MiB = 2**20


def touch(mib):
    """Pages that go back to the system as soon as the result is dropped."""
    block = mmap.mmap(-1, max(int(mib * MiB), 1), flags=mmap.MAP_PRIVATE)
    for offset in range(0, len(block), MiB):
        block[offset : offset + MiB] = b"x" * min(MiB, len(block) - offset)
    return block


def log(config, event, trial=None, **fields):
    trial = trial or tune.get_context().get_trial_id()
    record = {"event": event, "trial": trial, "at": time.time(), "pid": os.getpid(), **fields}
    record["node"] = ray.get_runtime_context().get_node_id()
    record["forked"] = "server.py" in " ".join(psutil.Process().parent().cmdline()[:2])
    with Path(config["log"]).open("a") as file:
        file.write(json.dumps(record) + "\n")


def times_logged(config, event, trial=None):
    """How often this trial has logged `event`, in all its attempts."""
    trial = trial or tune.get_context().get_trial_id()
    records = map(json.loads, Path(config["log"]).read_text().splitlines())
    return sum(record["event"] == event and record["trial"] == trial for record in records)


def work(seconds):
    """In slices, so that time spent suspended is no progress."""
    for _ in range(round(seconds / 0.05)):
        time.sleep(0.05)


def wait_for(config, signal):
    while not Path(config["log"]).with_name(signal).exists():
        time.sleep(0.05)


def steps(config, first=1):
    for step in range(first, config.get("steps", 4) + 1):
        work(config.get("seconds", 0.4))
        if step == config.get("steps", 4) and "last_step_awaits" in config:
            wait_for(config, config["last_step_awaits"])
        log(config, "step", step=step)
        yield step, {"loss": config.get("x", 1.0) / step, "step": step}


def steady(config):
    """Takes `mib` at once, and holds it to the end."""
    log(config, "start")
    with touch(config["mib"]):
        for _, metrics in steps(config):
            tune.report(metrics)


def growing(config):
    """Reaches `mib` only at its last step."""
    log(config, "start")
    blocks = []
    for _, metrics in steps(config):
        blocks.append(touch(config["mib"] / config.get("steps", 4)))
        tune.report(metrics)


def with_lingering_loader(config):
    """Forks a loader that holds `loader_mib`, and outlives the trial by `linger` seconds."""
    log(config, "start")
    trial = os.getpid()
    ready, tell = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.read(ready, 1)
    else:
        # Ray ends a worker's own children and its process group, but not these.
        os.setsid()
        if not os.fork():
            os.write(tell, b"!" if (block := touch(config["loader_mib"])) else b"")
            os.closerange(0, 4096)
            deadline = time.monotonic() + 120
            while Path(f"/proc/{trial}").exists() and time.monotonic() < deadline:
                time.sleep(0.1)
            deadline, over = (
                time.monotonic() + config["linger"],
                Path(config["log"]).with_name("over"),
            )
            while not over.exists() and time.monotonic() < deadline:
                time.sleep(0.1)
            block.close()
        os._exit(0)
    with touch(config["mib"]):
        for _, metrics in steps(config):
            tune.report(metrics)


class Holder:
    def take(self, mib):
        self.block = touch(mib)


class Steady(tune.Trainable):
    def setup(self, config):
        log(config, "start", self.trial_id)
        self.block = touch(config["mib"])

    def step(self):
        config, step = self.config, self.iteration + 1
        work(config.get("seconds", 0.4))
        log(config, "step", self.trial_id, step=step)
        return {"loss": config.get("x", 1.0) / step, "done": step >= config.get("steps", 4)}

    def reset_config(self, config):
        self.block.close()
        self.setup(config)
        return True


class Growing(tune.Trainable):
    """Can be saved at any step, and takes back on loading what it had then."""

    def setup(self, config):
        log(config, "start", self.trial_id)
        self.blocks = []

    def grow_to(self, step):
        while len(self.blocks) < step:
            self.blocks.append(touch(self.config["mib"] / self.config["steps"]))

    def step(self):
        step = self.iteration + 1
        self.grow_to(step)
        work(self.config["seconds"])
        log(self.config, "step", self.trial_id, step=step)
        return {"loss": 1 / step, "done": step >= self.config["steps"]}

    def save_checkpoint(self, folder):
        return {"step": self.iteration}

    def load_checkpoint(self, checkpoint):
        self.grow_to(checkpoint["step"])


def on_card(config):
    """Takes `gib` of a stand-in card."""
    from integration.fakegpu import cuda

    log(
        config,
        "start",
        card=os.environ.get("CUDA_VISIBLE_DEVICES"),
        env=dict(
            item for item in os.environ.items() if item[0].startswith(("TF_FORCE", "XLA_PYTHON"))
        ),
    )
    with cuda.allocate(config["gib"] * 1024 * MiB):
        for _, metrics in steps(config):
            tune.report(metrics)
