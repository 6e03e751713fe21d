"""Forked actors, beside the ones that Ray starts by itself."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import threadpoolctl
from ray import tune

from integration import trainables
from integration.lab import CHATTY, finished, fork_servers, wait_until, when
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import GiB


@pytest.fixture(autouse=True)
def only_where_ray_allows_it(forks):
    if not forks:
        pytest.skip("this Ray would give two forks the same ids")


def surroundings(config):
    import pyarrow

    environ = {k: v for k, v in os.environ.items() if not k.startswith("TUNE_HEADROOM")}
    blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    same = {
        "environ": environ,
        "path": sys.path,
        "main": sys.modules["__main__"].__file__,
        "threads": [blas, pyarrow.cpu_count()],
        "leads_group": os.getpgrp() == os.getpid(),
        "customized": getattr(sys, "customized", False),
    }
    group = ray.util.placement_group([{"CPU": 0.001}])
    ray.util.remove_placement_group(group)
    own = [os.getpid(), random.random(), np.random.rand(), group.id.hex()]
    trainables.log(config, "start", same=same, own=own)


@pytest.mark.parametrize("with_job", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fork_has_what_a_stock_actor_has_and_its_own_random_numbers(lab, clusters, with_job):
    job = {}
    if with_job:
        for name in ("code", "site"):
            (lab.folder / name).mkdir()
        (lab.folder / "code/data.txt").write_text("a working directory must not be empty")
        (lab.folder / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
        variables = {"PYTHONPATH": str(lab.folder / "site")}
        job = {"runtime_env": {"working_dir": str(lab.folder / "code"), "env_vars": variables}}
    clusters.start(**job)
    trainable = tune.with_resources(surroundings, {"cpu": 1 + with_job})
    lab.fit(trainable, {}, num_samples=3, scheduler=MemoryAwareScheduler())
    # This is also a sweep without the plugin, in a driver that has used it.
    stock = lab.fit(trainable, {}, run={"name": "stock"})
    *forks, usual = lab.events("start")
    assert [start["forked"] for start in (*forks, usual)] == [True, True, True, False]
    assert "headroom" not in stock[0].metrics
    assert not list(lab.folder.glob("stock/headroom*"))
    assert usual["same"]["customized"] == with_job
    if with_job:
        # Ray repeats the raylet's path behind the job's.
        for start in (*forks, usual):
            path = start["same"]["environ"]["PYTHONPATH"]
            start["same"]["environ"]["PYTHONPATH"] = list(dict.fromkeys(path.split(os.pathsep)))
    assert all(fork["same"] == usual["same"] for fork in forks)
    assert all(len(set(values)) == 3 for values in zip(*(f["own"] for f in forks), strict=True))
    wait_until(lambda: not fork_servers())


def test_a_suspended_trial_outlives_its_fork_server_and_the_next_gets_a_new_one(lab, cluster):
    def kill_it():
        [server] = fork_servers()
        trial = psutil.Process(lab.events("start")[0]["pid"])
        trial.suspend()
        wait_until(lab.stopped_processes)
        server.kill()
        wait_until(lambda: not lab.stopped_processes())
        lab.signal("killed")

    space = {"mib": 1, "seconds": 0.1, "last_step_awaits": "killed"}
    options = {"scheduler": MemoryAwareScheduler(), "max_concurrent_trials": 1}
    with when(lambda: lab.events("step"), kill_it):
        assert finished(lab.fit(trainables.steady, space, num_samples=2, **options)) == 2
    assert [start["forked"] for start in lab.events("start")] == [True, True]


def test_a_fork_is_charged_for_its_own_pages_and_the_setting_turns_it_off(lab, cluster):
    def train(config):
        trainables.log(config, "start")
        with trainables.touch(100):
            trainables.work(0.3)
            tune.report({"loss": 1, "private": psutil.Process().memory_full_info().uss})

    forked, fresh = (
        lab.fit(train, {}, scheduler=MemoryAwareScheduler(config={"fork": fork}))[0].metrics
        for fork in (True, False)
    )
    assert [start["forked"] for start in lab.events("start")] == [True, False]
    assert forked["headroom"]["host_peak"] == pytest.approx(forked["private"], rel=0.1)
    assert forked["headroom"]["host_peak"] < 0.8 * fresh["headroom"]["host_peak"]


def test_a_library_is_imported_once_counts_towards_the_limit_and_draws_anew(lab, cluster):
    def train(config):
        import torch

        # Enough work to be split among threads, which hangs in a fork that has lost its pool.
        weights = torch.rand(1024, 1024).exp()
        tune.report({"loss": weights[0, 0].item(), "preloaded": "torch._dynamo" in sys.modules})

    scheduler = MemoryAwareScheduler(config={"host": {"limit": "1GiB"}})
    trainable = tune.with_resources(train, {"cpu": 2})
    results = [r.metrics for r in lab.fit(trainable, {}, num_samples=3, scheduler=scheduler)]
    assert all(result["preloaded"] for result in results)
    assert len({result["loss"] for result in results}) == 3
    taken = GiB - min(pool["cap"] for pool in lab.journal("pool"))
    assert all(result["headroom"]["host_peak"] < taken for result in results)


@pytest.mark.slow
def test_where_importing_starts_a_thread_actors_start_the_usual_way(lab, clusters):
    code = (
        "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=1).start()"
    )
    (lab.folder / "sitecustomize.py").write_text(code)
    clusters.start(runtime_env={"env_vars": {"PYTHONPATH": f"{lab.folder}:${{PYTHONPATH}}"}})
    results = lab.fit(
        trainables.steady, {"mib": 1}, num_samples=3, scheduler=MemoryAwareScheduler()
    )
    assert finished(results) == 3
    assert not any(start["forked"] for start in lab.events("start"))


SHADOWING = """
import sys, ray, sklearn
from ray import tune
from tune_headroom import MemoryAwareScheduler

def train(config):
    assert sklearn.__version__
    return {"found": sys.modules["threadpoolctl"].__file__}

ray.init(address=sys.argv[1])
settings = tune.TuneConfig(scheduler=MemoryAwareScheduler())
run = tune.RunConfig(storage_path=sys.argv[2])
[result] = tune.Tuner(train, tune_config=settings, run_config=run).fit()
print("found", result.metrics["found"])
"""


@pytest.mark.slow
def test_a_copy_beside_the_script_of_what_a_preloaded_library_imports_is_used(lab, cluster):
    copy = lab.folder / "threadpoolctl.py"
    copy.write_text(Path(threadpoolctl.__file__).read_text())
    (lab.folder / "main.py").write_text(SHADOWING)
    command = [sys.executable, lab.folder / "main.py", ray.get_runtime_context().gcs_address]
    assert f"found {copy}\n" in subprocess.check_output([*command, lab.folder], text=True)


@pytest.mark.slow
def test_forks_under_a_launcher_lead_their_own_groups_and_are_measured(lab, clusters):
    launcher = lab.folder / "launcher"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')  # As `uv run` stays.
    launcher.chmod(0o755)
    clusters.start(runtime_env={"py_executable": str(launcher)})

    def train(config):
        trainables.log(config, "group", leads=os.getpgrp() == os.getpid())
        trainables.steady(config)

    options = {"num_samples": 4, "max_concurrent_trials": 2, "scheduler": MemoryAwareScheduler()}
    assert finished(lab.fit(train, {"mib": 100}, run=CHATTY, **options)) == 4
    assert [(event["forked"], event["leads"]) for event in lab.events("group")] == [
        (True, True)
    ] * 4
    assert max(sample["ours"] for sample in lab.journal("sample")) > 200 * 2**20
    wait_until(lambda: not fork_servers())
