"""Trainables that a hold or an eviction could hurt."""

import os
import subprocess
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import filelock
import pytest
from ray import tune

from integration import trainables
from integration.lab import CHATTY, finished, wait_until
from tune_headroom import MemoryAwareScheduler


def two_that_seem_small(lab, train, limit=800, **space):
    """The first is ahead in the guard's order."""
    host = {"limit": f"{limit}MiB", "hint": "150MiB", "reserve": "200MiB"}
    return lab.fit(
        train,
        {"second": tune.grid_search([False, True]), **space},
        scheduler=MemoryAwareScheduler(config={"host": host}),
        time_budget_s=60,
        run=CHATTY,
    )


def helpers():
    """Built here, so that workers need not import pytest."""

    def after(config, event):
        while f'"{event}"' not in Path(config["log"]).read_text():
            time.sleep(0.05)

    def grow(mib):
        return [time.sleep(0.02) or trainables.touch(10) for _ in range(mib // 10)]

    return after, grow


def test_a_held_trial_that_owns_a_lock_is_let_through(lab, cluster):
    after, grow = helpers()

    def train(config):
        lock = filelock.FileLock(config["log"] + ".lock")
        if config["second"]:
            after(config, "loaded")
            with lock:
                trainables.log(config, "locked")
                grow(380)
        else:
            with trainables.touch(330):
                trainables.log(config, "loaded")
                after(config, "locked")
                with lock:
                    pass
        tune.report({"loss": 1})

    assert finished(two_that_seem_small(lab, train), 1) == 2
    assert lab.journal("turn")


def test_a_timeout_that_a_hold_trips_is_not_the_users_and_uses_no_retry(lab, cluster):
    after, _ = helpers()
    loader = "import time; [time.sleep(0.01) or b'x' * (10 << 20) for _ in range(36)]"

    def train(config):
        if config["second"]:
            after(config, "loaded")
            subprocess.run([sys.executable, "-c", loader], timeout=4)
        else:
            with trainables.touch(330):
                trainables.log(config, "loaded")
                for _ in range(config["reports"] - 1):
                    trainables.work(0.3)
                    tune.report({"loss": 1})
        tune.report({"loss": 1})

    results = two_that_seem_small(lab, train, reports=25)
    assert not results.errors
    assert [result.metrics["training_iteration"] for result in results] == [25, 1]
    [rerun] = lab.journal("rerun")
    assert "TimeoutExpired" in rerun["reason"]
    assert all(hold["t"] < rerun["t"] for hold in lab.journal("hold"))


def test_a_trial_that_starts_over_does_not_fail_on_its_old_folder(lab, cluster):
    def train(config):
        trainables.log(config, "start")
        Path("plots").mkdir()
        if trainables.times_logged(config, "start") == 1:
            raise MemoryError
        if config["has_a_bug"]:
            raise ValueError("a bug")
        tune.report({"loss": 1})

    space = {"has_a_bug": tune.grid_search([False, True])}
    sound, buggy = lab.fit(train, space, scheduler=MemoryAwareScheduler(), run=CHATTY)
    assert not sound.error
    assert "a bug" in str(buggy.error)
    assert len(lab.events("start")) == 6


@pytest.mark.parametrize("cleans_up", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_eviction_leaves_no_shared_memory_and_no_lock_file(lab, cluster, cleans_up):
    _, grow = helpers()
    name = f"evicted-{os.getpid()}"

    def train(config):
        shared = SharedMemory(name, create=True, size=2**20)
        trainables.log(config, "start")
        try:
            with filelock.SoftFileLock(config["log"] + ".lock"):
                tune.report({"loss": 1})
                grow(600)
        finally:
            if cleans_up:
                shared.unlink()

    scheduler = MemoryAwareScheduler(config={"host": {"limit": "400MiB"}})
    lab.fit(train, {}, scheduler=scheduler, run=CHATTY)
    assert lab.journal("evict")
    wait_until(lambda: not Path("/dev/shm", name).exists(), seconds=10)
    assert not Path(f"{lab.log}.lock").exists()
