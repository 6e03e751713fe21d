"""What happens to a trial that fails: for memory at any point in its life, or otherwise."""

import ctypes
import os
import random
import signal
import tempfile
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from integration import trainables
from integration.lab import finished
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler, NothingFitsError


def make_fragile():
    """Built here, so that workers need not import pytest."""
    log, times_logged = trainables.log, trainables.times_logged

    class Fragile(tune.Trainable):
        """Runs out of memory once, in the method that the config names."""

        def fail_in(self, method):
            if method == self.config["fails_in"]:
                log(self.config, method, self.trial_id)
                if times_logged(self.config, method, self.trial_id) == 1:
                    raise MemoryError

        def setup(self, config):
            self.fail_in("setup")

        def reset_config(self, config):
            self.fail_in("reset")
            return True

        def step(self):
            if self.iteration == 2:
                self.fail_in("step")
            return {"loss": 1.0, "done": self.iteration == 3}

        def save_checkpoint(self, folder):
            self.fail_in("save")
            return {"step": self.iteration}

        def load_checkpoint(self, checkpoint):
            self.fail_in("restore")

    return Fragile


def test_memory_errors_anywhere_use_up_no_failures(lab, cluster):
    class PausesOnce(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            due = trial.config["fails_in"] == "restore" and result["training_iteration"] == 2
            return self.PAUSE if due else self.CONTINUE

    places = ["setup", "save", "step", "restore", "reset"]
    results = lab.fit(
        make_fragile(),
        {"fails_in": tune.grid_search(places)},
        scheduler=MemoryAwareScheduler(PausesOnce()),
        reuse_actors=True,
        max_concurrent_trials=1,
        run={
            "failure_config": tune.FailureConfig(fail_fast=True),
            "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1),
        },
    )
    assert finished(results) == 5
    assert [result.metrics["headroom"]["attempt"] for result in results] == [2] * 5


def test_other_failures_stay_the_users(lab, cluster):
    def broken(config):
        trainables.log(config, "start")
        if config["how"] == "segfault":
            ctypes.string_at(0)
        if config["how"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("my data is out of memory-mapped files")

    space = {"how": tune.grid_search(["segfault", "kill", "raise"])}
    results = lab.fit(broken, space, scheduler=MemoryAwareScheduler())
    assert len(results.errors) == len(lab.events("start")) == 3
    assert not lab.journal("requeue")


def test_the_users_retries_are_gated_and_counted_by_tune(lab, cluster):
    def flaky(config):
        trainables.log(config, "start")
        raise ValueError

    run = {"failure_config": tune.FailureConfig(max_failures=1)}
    results = lab.fit(flaky, {}, scheduler=MemoryAwareScheduler(), run=run)
    assert len(results.errors) == 1
    assert len(lab.events("start")) == len(lab.journal("admit")) == 2


class Witness(FIFOScheduler):
    def __init__(self):
        super().__init__()
        self.added, self.seen = [], []

    def on_trial_add(self, tune_controller, trial):
        self.added.append(trial.trial_id)

    def on_trial_result(self, tune_controller, trial, result):
        self.seen.append((result["config/kind"], result["training_iteration"]))
        return self.CONTINUE


class Listener(Searcher):
    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.seen, self.completed = list(kinds), [], []

    def set_search_properties(self, metric, mode, config, **spec):
        return True

    def suggest(self, trial_id):
        return {"kind": self.kinds.pop()}

    def on_trial_result(self, trial_id, result):
        self.seen.append((result["config/kind"], result["training_iteration"]))

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completed.append(error)

    def save(self, checkpoint_path):
        Path(checkpoint_path).touch()


def test_starting_over_shows_each_iteration_once(lab, cluster):
    def unseeded(config):
        """Fails once after its third report. One kind saves checkpoints that it never loads."""
        first, model = 1, random.random()
        if config["kind"] == "resumes" and (checkpoint := tune.get_checkpoint()):
            with checkpoint.as_directory() as folder:
                step, model = map(float, Path(folder, "state").read_text().split())
                first = int(step) + 1
        for step in range(first, 6):
            if step == 4:
                trainables.log(config, "risk")
                if trainables.times_logged(config, "risk") == 1:
                    raise MemoryError
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").write_text(f"{step} {model}")
                saves = config["kind"] != "plain" and step == 2
                checkpoint = tune.Checkpoint.from_directory(folder) if saves else None
                tune.report({"loss": model, "step": step}, checkpoint=checkpoint)

    kinds = ["plain", "forgets", "resumes"]
    scheduler, searcher, stopped = Witness(), Listener(kinds), []

    class Stopper(tune.Stopper):
        def __call__(self, trial_id, result):
            if not result["done"]:
                stopped.append((result["config"]["kind"], result["training_iteration"]))
            return False

        def stop_all(self):
            return False

    results = lab.fit(
        unseeded,
        {},
        num_samples=3,
        scheduler=MemoryAwareScheduler(scheduler),
        search_alg=MemoryAwareLimiter(searcher),
        run={"stop": Stopper()},
    )
    each_once = sorted((kind, step) for kind in kinds for step in range(1, 6))
    assert sorted(scheduler.seen) == sorted(searcher.seen) == sorted(stopped) == each_once
    assert len(scheduler.added) == 3
    assert searcher.completed == [False] * 3
    for result in results:
        frame = result.metrics_dataframe
        assert list(frame["step"]) == list(frame["training_iteration"]) == [1, 2, 3, 4, 5]
        kept = 2 * (result.config["kind"] == "resumes")
        assert list(frame["headroom/attempt"]) == [1] * kept + [2] * (5 - kept)
        for checkpoint, metrics in result.best_checkpoints:
            saved = float(Path(checkpoint.path, "state").read_text().split()[1])
            assert saved == metrics["loss"] == result.metrics["loss"]
        assert len(result.best_checkpoints) == (result.config["kind"] != "plain")


def test_a_too_large_trial_keeps_its_traces_and_is_never_best(lab, cluster):
    def train(config):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weights").touch()
            checkpoint = tune.Checkpoint.from_directory(folder)
            tune.report({"loss": config["loss"]}, checkpoint=checkpoint)
        if not config["loss"]:
            raise MemoryError("Unable to allocate 3.00 TiB for an array")

    analysis = tune.run(
        train,
        config={"loss": tune.grid_search([0, 1])},
        metric="loss",
        mode="min",
        scheduler=MemoryAwareScheduler(config={"host": {"limit": "1GiB"}}),
        storage_path=str(lab.folder),
        verbose=0,
    )
    large = analysis.trials[0]
    assert analysis.best_config == {"loss": 1}
    reloaded = tune.ExperimentAnalysis(analysis.experiment_path)
    assert reloaded.get_best_config("loss", "min", scope="all") == {"loss": 1}
    assert "3.00 TiB" in large.last_result["headroom"]["reason"]
    assert "1.00 GiB under host.limit" in large.last_result["headroom"]["reason"]
    assert "raise MemoryError" in Path(large.path, "error.txt").read_text()
    assert Path(large.checkpoint.path, "weights").exists()


def test_fit_raises_when_nothing_fits(lab, cluster):
    scheduler = MemoryAwareScheduler(config={"host": {"limit": "300MiB"}})
    with pytest.raises(NothingFitsError, match=r"300 MiB under host\.limit"):
        lab.fit(trainables.Steady, {"mib": 600}, scheduler=scheduler)
    assert not lab.events("step")
