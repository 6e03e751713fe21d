"""Sweeps that are interrupted, killed or begun without the plugin, and then restored."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler

from integration import trainables
from integration.contract_trainables import LIMIT, TOO_MUCH, resumable
from integration.lab import Lab, finished, when
from integration.test_contract import RANGE, nevergrad, optuna, pbt
from tune_headroom import (
    HeadroomError,
    MemoryAwareLimiter,
    MemoryAwareScheduler,
    pickling,
    protect,
)

slow = pytest.mark.slow


def ctrl_c_after(lab, steps):
    return when(
        lambda: len(lab.events("step")) >= steps, lambda: os.kill(os.getpid(), signal.SIGINT)
    )


def restored(lab, trainable=resumable, **options):
    return tune.Tuner.restore(str(lab.experiment), trainable, **options)


def since_restore(lab, event):
    began = lab.journal("start")[-1]["t"]
    return [record for record in lab.journal(event) if record["t"] >= began]


def steps_by_x(results):
    return {result.config["x"]: result.metrics["training_iteration"] for result in results}


@pytest.mark.parametrize("entry", ["Tuner", pytest.param("tune.run", marks=slow)])
def test_asha_remembers_its_rungs(cluster, lab, entry):
    space = {"x": tune.grid_search([1, 2, 3, 4]), "steps": 4, "seconds": 0.3, "log": str(lab.log)}
    options = {"max_concurrent_trials": 1, "reuse_actors": True, "metric": "loss", "mode": "min"}

    def asha():
        return MemoryAwareScheduler(ASHAScheduler(max_t=4, reduction_factor=2))

    def run(resume):
        if entry == "Tuner":
            tuner = (
                restored(lab)
                if resume
                else lab.tuner(resumable, space, scheduler=asha(), **options)
            )
            return {r.config["x"]: r.metrics.get("step") for r in tuner.fit() if r.config}
        place = {"storage_path": str(lab.folder), "name": "sweep", "verbose": 0}
        sweep = tune.run(
            resumable, config=space, scheduler=asha(), resume=resume, **place, **options
        )
        return {trial.config["x"]: trial.last_result.get("step") for trial in sweep.trials}

    with ctrl_c_after(lab, steps=3):
        assert 2 not in run(resume=False)
    # An ASHA that had forgotten the first trial would let the second run to its end.
    assert run(resume=True) == {1: 4, 2: 1, 3: 1, 4: 1}


@pytest.mark.parametrize("kind", ["hyperband", pytest.param("pbt", marks=slow)])
def test_paused_trials_go_on_waiting_for_their_rung(cluster, lab, kind):
    scheduler = (
        HyperBandScheduler(max_t=4, reduction_factor=2) if kind == "hyperband" else pbt(synch=True)
    )
    space = {"x": tune.grid_search([1, 2, 3, 4, 5, 6]), "steps": 4, "seconds": 0.15}
    trainable = tune.with_resources(resumable, {"cpu": 8})
    # HyperBand's second bracket runs its three trials for two steps, and keeps two of them.
    with ctrl_c_after(lab, steps=12 + 3 if kind == "hyperband" else 5):
        lab.fit(trainable, space, scheduler=MemoryAwareScheduler(scheduler), reuse_actors=True)
    tuner = restored(lab, trainable)
    assert any(result.checkpoint and not result.metrics["done"] for result in tuner.get_results())
    results = tuner.fit()
    assert not results.errors
    if kind == "hyperband":
        assert steps_by_x(results) == {1: 4, 2: 4, 3: 4, 4: 4, 5: 4, 6: 2}
    else:
        assert finished(results) == 6
        assert max(steps_by_x(results)) < 5
    assert lab.repeated_steps <= 1


class KillDriver(tune.Callback):
    def __init__(self, lab, steps):
        self.lab, self.steps, self.driver = lab, steps, os.getpid()

    def on_step_end(self, iteration, trials, **info):
        if os.getpid() == self.driver and len(self.lab.events("step")) >= self.steps:
            # Tune copies its state to storage in place, and cannot restore from half a copy.
            trials[0].storage.syncer.wait()
            os.kill(self.driver, signal.SIGKILL)


def doomed_driver(address, folder):
    ray.init(address=address)
    lab = Lab(Path(folder))
    lab.fit(
        resumable,
        {**RANGE, "steps": 3, "mib": 60, "seconds": 0.3},
        search_alg=MemoryAwareLimiter(optuna(), 4, config=LIMIT),
        num_samples=6,
        reuse_actors=True,
        run={"callbacks": [KillDriver(lab, steps=11)]},
    )


@slow
def test_a_killed_driver_with_the_limiter_alone(cluster, lab):
    code = "import sys, integration.test_restore as test; test.doomed_driver(*sys.argv[1:])"
    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen(
        [sys.executable, "-c", code, address, str(lab.folder)],
        env={**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0"},
    ) as driver:
        try:
            assert driver.wait(60) == -signal.SIGKILL
        finally:
            driver.kill()
    results = restored(lab).fit()
    assert finished(results, 3) == len(results) == 6
    assert not lab.journal("requeue")
    assert since_restore(lab, "admit")[0]["expected"]


@slow
@pytest.mark.parametrize(
    ("searcher", "how"),
    [(optuna, "restart_errored"), (optuna, "resume_errored"), (nevergrad, "resume_errored")],
)
def test_a_failed_trial_runs_again_though_the_searcher_has_closed_it(cluster, lab, searcher, how):
    first = lab.fit(
        resumable,
        {**RANGE, "steps": 3, "error": "bug"},
        search_alg=MemoryAwareLimiter(searcher(), 1),
        scheduler=MemoryAwareScheduler(ASHAScheduler(max_t=3, grace_period=3)),
        num_samples=2,
        reuse_actors=True,
    )
    assert len(first.errors) == 1
    tuner = restored(lab, **{how: True})
    assert finished(tuner.fit(), 3) == 2
    if searcher is optuna:
        study = tuner._local_tuner._tune_config.search_alg.searcher._ot_study
        assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE", "COMPLETE"]
        assert study.trials[2].params == study.trials[0].params


def test_a_raised_limit_revives_what_was_too_large(cluster, lab, capsys):
    settings = lab.folder / "headroom.yaml"
    settings.write_text("host: {limit: 400MiB}")
    space = {"x": 1.0, "heavy_x": 1.0, "heavy_step": 2, "steps": 3}
    lab.fit(resumable, space, scheduler=MemoryAwareScheduler(ASHAScheduler(), config=settings))

    capsys.readouterr()
    assert "400 MiB under host.limit" in restored(lab).fit()[0].metrics["headroom"]["reason"]
    assert "1 too large" in capsys.readouterr().out
    assert len(lab.events("start")) == 1

    settings.write_text(f"host: {{limit: {2 * TOO_MUCH}MiB}}")
    results = restored(lab).fit()
    assert finished(results, 3) == 1
    assert "too_large" not in results.get_best_result().metrics["headroom"]
    assert not lab.repeated_steps


def test_protect_runs_again_what_ran_out_of_memory_without_the_plugin(cluster, lab):
    assert lab.fit(resumable, {"x": 1.0, "steps": 3, "error": "memory"}).errors
    assert finished(protect(restored(lab), LIMIT).fit(), 3) == 1
    assert lab.journal("pool")[0]["cap"] == 480 * 2**20


@slow
def test_the_switch_turns_a_restored_sweep_into_a_stock_one(cluster, lab, monkeypatch):
    space = {**RANGE, "steps": 4, "seconds": 0.2}
    options = {"scheduler": MemoryAwareScheduler(), "search_alg": MemoryAwareLimiter(optuna(), 1)}
    with ctrl_c_after(lab, steps=2):
        lab.fit(resumable, space, num_samples=2, reuse_actors=True, **options)
    monkeypatch.setenv("TUNE_HEADROOM", "off")
    results = restored(lab).fit()
    assert finished(results) == 2
    assert "headroom" not in results[-1].metrics
    assert len(lab.journal("start")) == 1


@slow
def test_a_newer_format_is_refused_and_left_as_it_is(cluster, lab, monkeypatch):
    tuner = lab.tuner(resumable, {"x": 1.0, "steps": 1}, scheduler=MemoryAwareScheduler())
    with monkeypatch.context() as newer:
        newer.setattr(pickling, "FORMAT", 2)
        tuner.fit()
    before = set(lab.experiment.glob("experiment_state*"))
    with pytest.raises(HeadroomError, match="newer tune-headroom, in format 2"):
        restored(lab).fit()
    assert set(lab.experiment.glob("experiment_state*")) == before


def crowd(cluster):
    """Room for three of these under Ray's kill line."""
    return {"mib": cluster.room // 3.8 - 110, "x": tune.uniform(1, 2), "seconds": 0.4}


@slow
def test_a_crowded_sweep_interrupted_half_way_ends_whole_with_no_kill(clusters, lab):
    space = crowd(clusters.start(room=2000))
    options = {"scheduler": MemoryAwareScheduler(), "num_samples": 8, "reuse_actors": True}
    with ctrl_c_after(lab, steps=16):
        assert finished(lab.fit(trainables.steady, space, **options)) < 8
    assert finished(restored(lab, trainables.steady).fit()) == 8
    assert not lab.journal("requeue")
    assert since_restore(lab, "admit")[0]["expected"]


@slow
def test_protect_finishes_a_sweep_that_a_kill_by_ray_ended(clusters, lab):
    space = {**crowd(clusters.start(room=2000)), "seconds": 0.8}
    with pytest.raises(RuntimeError, match=r"low on memory|OOM"):
        lab.fit(trainables.steady, space, num_samples=8, reuse_actors=True)
    assert finished(protect(restored(lab, trainables.steady)).fit()) == 8
