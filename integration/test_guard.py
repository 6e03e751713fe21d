"""Trials that grow past what was reserved for them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from ray import tune

from integration import trainables
from integration.lab import agents, finished, when
from tune_headroom import MemoryAwareScheduler, trial_table


def limited(limit, **settings):
    return MemoryAwareScheduler(config={"host": {"limit": f"{limit}MiB", **settings}})


def highest_use(lab):
    return max(sample["ours"] for sample in lab.journal("sample")) / 2**20


def test_twelve_trials_that_grow_to_a_third_of_the_room_each(lab, clusters):
    clusters.start(cpus=12)
    space = {"mib": 400, "steps": 10, "seconds": 0.2}
    results = lab.fit(trainables.growing, space, num_samples=12, scheduler=limited(1536))
    assert finished(results, 10) == 12
    assert lab.repeated_steps <= 12
    assert lab.most_at_once >= 3
    assert highest_use(lab) <= 1536
    assert len(lab.journal("hold")) <= 3 * 12


def test_held_trials_that_can_be_saved_lose_no_step(lab, cluster):
    space = {"mib": 640, "steps": 16, "seconds": 0.2}
    scheduler = limited(1000, hint="150MiB")
    results = lab.fit(trainables.Growing, space, num_samples=2, scheduler=scheduler)
    assert finished(results, 16) == 2
    assert lab.journal("hold")
    assert lab.journal("pause")
    assert not lab.repeated_steps
    assert highest_use(lab) <= 1000


def test_a_held_class_that_cannot_be_saved_is_not_asked_to(lab, cluster):
    class Unsavable(trainables.Growing):
        save_checkpoint = tune.Trainable.save_checkpoint

    space = {"mib": 520, "steps": 8, "seconds": 0.1}
    run = {"checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=False)}
    scheduler = limited(1000, hint="150MiB", reserve="200MiB")
    assert finished(lab.fit(Unsavable, space, num_samples=2, scheduler=scheduler, run=run), 8) == 2
    assert lab.journal("hold")


def hold_the_second(lab, **options):
    """The first trial takes long. The second grows deep into the reserve, at whatever speed."""

    def train(config):
        trainables.log(config, "start")
        while config["second"] and '"step": 3' not in Path(config["log"]).read_text():
            time.sleep(0.05)
        with trainables.touch(350):
            for _, metrics in trainables.steps({**config, "steps": 1 if config["second"] else 10}):
                tune.report(metrics)

    space = {"second": tune.grid_search([False, True]), "seconds": 0.4}
    return lab.fit(train, space, scheduler=limited(800, hint="150MiB", reserve="200MiB"), **options)


def test_the_agent_runs_ahead_of_the_trials(lab, cluster):
    niceness = []

    def compare():
        niceness.extend([agents()[0].nice(), psutil.Process(lab.events("start")[0]["pid"]).nice()])

    with when(lab.stopped_processes, compare):
        hold_the_second(lab)
    assert niceness[0] < niceness[1]


def test_time_held_does_not_count_against_a_trial(lab, cluster):
    with when(lab.stopped_processes, lambda: None):
        results = hold_the_second(lab)
    # A fast grower is braked early and let go again, so there may be several holds.
    holds, releases = lab.journal("hold"), lab.journal("release")
    [second] = {hold["trial"] for hold in holds}
    held = sum(release["t"] - hold["t"] for hold, release in zip(holds, releases, strict=True))
    start, step = (
        next(r["at"] for r in lab.events(event) if r["trial"] == second)
        for event in ("start", "step")
    )
    assert results[1].metrics["time_total_s"] < step - start - held / 2
    assert not lab.repeated_steps


@pytest.mark.parametrize(
    "error", [RuntimeError, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)]
)
def test_nothing_stays_suspended_when_the_driver_raises(lab, clusters, cluster, error):
    class Saboteur(tune.Callback):
        def on_step_end(self, **info):
            if lab.stopped_processes():
                raise error

    with pytest.raises(error):
        hold_the_second(lab, run={"callbacks": [Saboteur()]})
    assert not lab.stopped_processes()
    assert set(trial_table(str(lab.experiment))["state"]) == {"interrupted"}
    if error is KeyboardInterrupt:
        clusters.stop()  # Tune leaves its actors behind.


@pytest.mark.slow
def test_a_killed_agent_is_replaced_and_leaves_nothing_suspended(lab, cluster):
    with when(lab.stopped_processes, lambda: os.kill(agents()[0].pid, signal.SIGKILL)):
        results = hold_the_second(lab)
    assert [result.metrics["training_iteration"] for result in results] == [10, 1]
    assert not results.errors
    assert not lab.stopped_processes()


@pytest.mark.slow
def test_an_idle_leftover_is_ended_and_a_busy_one_is_not(lab, cluster):
    """The third trial fits once the immortal loader is gone, beside the uploader."""
    script = (
        "import os, sys, time\n"
        "if os.fork(): os._exit(0)\n"
        "block = b'x' * (250 << 20); print(os.getpid(), flush=True)\n"
        "for _ in range(150):\n"
        "    time.sleep(1 if sys.argv[1] == 'uploader' else 150); sum(range(10**6))\n"
    )

    def train(config):
        if config["leaves"]:
            command = [sys.executable, "-c", script, config["leaves"]]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            trainables.log(config, config["leaves"], leftover=int(child.stdout.readline()))
        with trainables.touch(0 if config["leaves"] else 500):
            time.sleep(0.5)
            tune.report({"loss": 1})

    scheduler = limited(1000)
    space = {"leaves": tune.grid_search(["loader", "uploader", None])}
    results = lab.fit(train, space, scheduler=scheduler, max_concurrent_trials=1)
    [loader], [uploader] = lab.events("loader"), lab.events("uploader")
    survivor = psutil.Process(uploader["leftover"])
    survivor.kill()
    assert finished(results, 1) == 3
    assert not psutil.pid_exists(loader["leftover"])
    [ended] = lab.journal("terminate")
    assert str(loader["leftover"]) in ended["reason"]
