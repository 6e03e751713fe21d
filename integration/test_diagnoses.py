"""Each diagnosis names its culprit on real Ray, and the fix that it advises works."""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.air._internal.mlflow import _MLflowLoggerUtil
from ray.tune.search.optuna import OptunaSearch
from ray.tune.utils import flatten_dict
from ray.util.metrics import Gauge

from integration import trainables
from integration.lab import finished
from tune_headroom import (
    MemoryAwareLimiter,
    MemoryAwareScheduler,
    StalledError,
    TooLargeToShipError,
    trial_table,
)
from tune_headroom.diagnostics import watch
from tune_headroom.units import GiB, MiB

QUICK = {"mib": 1, "seconds": 0.05}
FIGURES = ("headroom/host_peak", "headroom/waited_s", "headroom/held_s")


def fit(lab, trainable=trainables.steady, space=QUICK, config=None, **options):
    return lab.fit(trainable, space, scheduler=MemoryAwareScheduler(config=config), **options)


def asking(resources):
    """`with_resources` changes the function that it is given."""
    return tune.with_resources(lambda config: trainables.steady(config), resources)


def said(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.startswith("tune-headroom:")]


def notes(lab, code):
    return [note["message"] for note in lab.journal("note") if note["code"] == code]


def script(text):
    """What a user's own file defines, which Ray ships by value."""
    names = {"__name__": "__main__"}
    exec(text, names)
    return names


def test_a_healthy_sweep_says_two_things_and_its_figures_reach_tunes_outputs(
    lab, cluster, capsys, monkeypatch
):
    gauges, set_gauge = {}, Gauge.set

    def record(gauge, value, tags):
        gauges.setdefault(gauge.info["name"], []).append(value)
        set_gauge(gauge, value, tags)

    monkeypatch.setattr(Gauge, "set", record)
    monkeypatch.setattr(watch, "_SURVEY_EVERY_S", 0)
    space = {"mib": 100, "seconds": 0.5, "x": tune.choice(list(range(1, 500)))}
    results = fit(lab, space=space, num_samples=2, run={"verbose": 1})

    output = capsys.readouterr().out
    opening, summary = re.findall("^tune-headroom: .*", output, re.MULTILINE)
    assert "trials may use" in opening
    assert "2 trials in" in summary
    assert "Waiting for memory" not in output

    assert (results.get_dataframe()["headroom/host_peak"] > 100 * MiB).all()
    folder = Path(results[0].path)
    with (folder / "progress.csv").open() as file:
        assert all(row[name] for row in csv.DictReader(file) for name in FIGURES)
    events = b"".join(file.read_bytes() for file in folder.glob("events.out.tfevents*"))
    assert all(f"ray/tune/{name}".encode() in events for name in FIGURES)
    assert set(FIGURES) <= set(
        _MLflowLoggerUtil._parse_dict(None, flatten_dict(results[0].metrics))
    )

    assert max(gauges["tune_headroom_pool_used_bytes"]) > 100 * MiB
    assert gauges["tune_headroom_pool_used_bytes"][-1] == 0


def test_a_second_sweep_starts_warm_though_its_data_has_doubled(lab, cluster, capfd):
    data = lab.folder / "data"

    def train(config):
        mib = config["mib"] * int(data.read_text())
        trainables.steady({**config, "mib": mib, "steps": 3, "seconds": 0.15})

    def sweep(name, size, sizes=(100, 150, 200, 250), **settings):
        data.write_text(str(size))
        scheduler = MemoryAwareScheduler(config={"host": {"limit": "1GiB"}, **settings})
        space = {"mib": tune.grid_search(list(sizes))}
        results = lab.fit(train, space, scheduler=scheduler, run={"name": name})
        assert finished(results, 3) == len(sizes)
        return trial_table(results.experiment_path), said(capfd)[0]

    first, opening = sweep("first", 1)
    assert "First guesses" not in opening
    doubled, opening = sweep("first", 2)
    assert "First guesses come from the sweep first" in opening
    assert doubled["host_expected"].iloc[0] == pytest.approx(first["host_peak"].iloc[0], rel=0.15)
    assert "First guesses" not in sweep("other space", 1, sizes=[100])[1]
    assert "First guesses" not in sweep("off", 1, sizes=[100], warm_start=False)[1]


@pytest.mark.parametrize("ours", [True, False])
def test_ray_tells_of_a_dead_worker_unless_the_guard_ended_it(lab, cluster, capsys, ours):
    def train(config):
        if config["dies"]:
            block = b"x" * (600 << 20) if ours else os._exit(1)
            time.sleep(len(block))
        trainables.steady({**config, "mib": 1})

    scheduler = MemoryAwareScheduler(config={"host": {"limit": "400MiB"}})
    lab.fit(train, {"dies": tune.grid_search([True, False])}, scheduler=scheduler)
    output = capsys.readouterr().out
    assert ("as too large" in output) == ours
    assert ("A worker died" in output) != ours


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["class", "saves", "neither"])
def test_the_advice_on_checkpoints_suits_the_trainable(lab, cluster, kind):
    def result(step):
        if step == 2 and not (failed := lab.folder / "failed").exists():
            failed.touch()
            raise MemoryError
        return {"loss": 1, "epoch": step, "done": step == 3}

    class Steps(tune.Trainable):
        def step(self):
            return result(self.iteration)

    def train(config):
        for step in range(4):
            saved = tune.Checkpoint(tempfile.mkdtemp(dir=lab.folder)) if kind == "saves" else None
            tune.report(result(step), checkpoint=saved)

    fit(lab, Steps if kind == "class" else train)
    [advice] = notes(lab, "no-checkpoint")
    assert ("save_checkpoint" in advice) == (kind == "class")
    assert ("checkpoint=" in advice) == (kind == "neither")


def test_observing_tells_what_enforcing_would_have_changed(lab, cluster, capsys):
    config = {"mode": "observe", "host": {"limit": "600MiB"}}
    fit(lab, space={"mib": 300, "steps": 6}, config=config, num_samples=2)
    output = capsys.readouterr().out
    assert "and may use 600 MiB of host memory, set by host.limit" in output
    assert re.search("was passed after .* would have made about 1 trial wait", output)
    assert "a fixed cap of 1 would have been safe" in output


def test_a_trainable_too_large_to_ship_names_its_global(lab, cluster):
    names = script(
        "import types, numpy\n"
        "model = types.SimpleNamespace(cache={'train': numpy.ones(100 << 17), 'test': [1]})\n"
        "def objective(config): return {'loss': len(model.cache)}\n"
        "def fixed(config, model): return {'loss': len(model.cache)}\n"
    )
    with pytest.raises(TooLargeToShipError) as raised:
        fit(lab, tune.with_resources(names["objective"], {"cpu": 1}))
    assert '  objective -> global model -> .cache["train"]: 100 MiB\n' in str(raised.value)
    assert "tune.with_parameters(objective, model=model)" in str(raised.value)

    fixed = tune.with_parameters(names["fixed"], model=names["model"])
    assert fit(lab, fixed, run={"name": "fixed"})[0].metrics["loss"] == 2


@pytest.mark.slow
def test_a_long_choice_is_named_before_the_first_trial_and_its_range_works(lab, cluster, capsys):
    def sweep(domain, name):
        searcher = MemoryAwareLimiter(OptunaSearch())
        space = {**QUICK, "x": domain, "steps": 1}
        return lab.fit(trainables.steady, space, search_alg=searcher, run={"name": name})

    sweep(tune.choice([step / 100 for step in range(100, 10_000)]), "sweep")
    [message] = notes(lab, "long-choice")
    assert "x (9,900 values): tune.quniform(1, 99.99, 0.01)" in message
    assert "OptunaSearch takes each value" in said(capsys)[0]

    assert finished(sweep(eval(message.rpartition(": ")[2]), "fixed"), 1) == 1
    assert len(said(capsys)) == 2


@pytest.mark.slow
def test_a_request_that_no_node_can_meet_raises(lab, cluster):
    with pytest.raises(StalledError, match=r"asks for 9 CPU.*the most that a node has is 8 CPU"):
        fit(lab, asking({"cpu": 9}))
    assert not lab.events("start")


@pytest.mark.slow
def test_the_task_that_holds_the_gpu_is_named_and_the_sweep_restores(lab, clusters):
    clusters.start(num_gpus=1)
    trainable = tune.with_resources(lambda config: {"loss": 1}, {"cpu": 1, "gpu": 1})
    folder = str(lab.experiment)

    @ray.remote(num_gpus=1)
    def train_all():
        lab.fit(trainable, {}, scheduler=MemoryAwareScheduler())

    @ray.remote(num_gpus=0)
    def go_on():
        return tune.Tuner.restore(folder, trainable).fit()[0].metrics["loss"]

    with pytest.raises(ray.exceptions.RayTaskError) as raised:
        ray.get(train_all.remote())
    assert isinstance(raised.value.cause, StalledError)
    message = str(raised.value.cause)
    assert re.search(r"task \S*train_all that runs this sweep holds 1 GPU.*num_gpus=0", message)
    assert int(re.search(r"nothing has run for (\d+) s", message)[1]) < 30
    assert ray.get(go_on.remote()) == 1


class Hoarder(tune.Callback):
    """Keeps something of every result, as far as `budget` allows."""

    budget = 0

    def __init__(self):
        self.history = []

    def on_trial_result(self, **info):
        if Hoarder.budget > 0:
            Hoarder.budget -= 50
            self.history.append(b"x" * (50 * MiB))


@pytest.mark.slow
def test_a_driver_that_leaves_no_room_ends_the_sweep_restorably(lab, clusters, monkeypatch, capsys):
    monkeypatch.setattr("ray.tune.experimental.output.ProgressReporter._heartbeat_freq", 0.5)
    room = clusters.start(room=1800).room
    hoarder = Hoarder()
    monkeypatch.setattr(Hoarder, "budget", 0.5 * room)
    space = {"mib": tune.grid_search([10, 0.6 * room - 110]), "steps": 20, "seconds": 0.1}
    with pytest.raises(StalledError, match=r"driver leaves trials only.*callback Hoarder"):
        fit(lab, space=space, max_concurrent_trials=1, run={"callbacks": [hoarder], "verbose": 1})
    heartbeat = r"Logical resource usage: .*\nWaiting for memory: steady_\w+: it (needs|may need) "
    assert re.search(heartbeat, capsys.readouterr().out)
    assert "callback Hoarder -> .history" in notes(lab, "driver")[0]
    assert not lab.journal("too_large")

    hoarder.history.clear()
    assert finished(tune.Tuner.restore(str(lab.experiment), trainables.steady).fit(), 20) == 2


@pytest.mark.slow
def test_an_actor_that_holds_the_cpus_is_named(lab, clusters):
    clusters.start(cpus=2)

    @ray.remote(num_cpus=2)
    class Pipeline:
        def run(self):
            lab.fit(lambda config: {"loss": 1}, {}, scheduler=MemoryAwareScheduler())

    with pytest.raises(ray.exceptions.RayTaskError, match=r"Pipeline that runs this sweep holds 2"):
        ray.get(Pipeline.remote().run.remote())


@pytest.mark.slow
def test_another_job_is_named_until_the_timeout(lab, cluster):
    code = (
        "import ray, sys; ray.init(address=sys.argv[1])\n"
        "@ray.remote(num_cpus=8)\n"
        "class Server: pass\n"
        "server = Server.remote(); ray.get(server.__ray_ready__.remote())\n"
        "print('ready', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", code, ray.get_runtime_context().gcs_address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(StalledError, match="wait_timeout has passed"):
            fit(lab, config={"wait_timeout": 13})
    first, _ = notes(lab, "stall")
    assert re.search(rf"actor Server \(pid \d+\) of job \w+ \(driver pid {job.pid}\): 8 CPU", first)


@pytest.mark.slow
def test_a_spill_to_tmpfs_is_named(lab, clusters, monkeypatch):
    monkeypatch.setattr(watch, "_NO_REPORT_S", 1)
    monkeypatch.setattr(watch, "_SURVEY_EVERY_S", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        clusters.start(object_spilling_directory=folder)
        kept = [ray.put(b"x" * (70 * MiB)) for _ in range(4)]
        fit(lab, space={"mib": 1, "steps": 1, "seconds": 2})
        del kept
        clusters.stop()
    assert re.search(f"spilled .* to {folder}, a tmpfs", notes(lab, "object-store")[0])


@pytest.mark.slow
def test_a_leaking_trial_is_named(lab, cluster):
    space = {"mib": 600, "steps": 40, "seconds": 0.1}
    [result] = fit(lab, trainables.growing, space, config={"host": {"limit": "2GiB"}})
    [message] = notes(lab, "trial-leak")
    assert result.metrics["trial_id"] in message
    assert 12 <= int(re.search(r"grown by (\d+) MiB a report", message)[1]) <= 18


@pytest.mark.slow
def test_a_large_value_in_param_space_is_named(lab, cluster):
    fit(lab, space={**QUICK, "steps": 1, "table": bytearray(12 * MiB)})
    assert 'param_space -> ["table"]: 12 MiB' in notes(lab, "large-param-space")[0]


class Diarist(tune.Callback):
    def __init__(self):
        self.pages = []

    def on_trial_result(self, **info):
        self.pages.append(b"x" * (4 * MiB))

    def get_state(self):
        return {"pages": self.pages}


@pytest.mark.slow
def test_a_growing_checkpoint_names_its_callback(lab, cluster, monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1")
    monkeypatch.setattr(watch, "_SURVEY_EVERY_S", 0)
    fit(lab, space={"mib": 1, "steps": 18, "seconds": 0.4}, run={"callbacks": [Diarist()]})
    assert "is from callback Diarist" in notes(lab, "checkpoint")[0]


@pytest.mark.slow
def test_idle_cpus_are_named_as_the_real_cap(lab, cluster, monkeypatch):
    monkeypatch.setattr(watch, "_CAPPED_S", 0)
    monkeypatch.setattr(watch, "_SURVEY_EVERY_S", 0)
    trainable = asking({"cpu": 4})
    fit(lab, trainable, {"mib": 1, "seconds": 0.3}, num_samples=10, reuse_actors=True)
    assert 'Ask for {"cpu": ' in notes(lab, "cap")[0]


@pytest.mark.slow
@pytest.mark.parametrize("reporter", ["air", "cli", "notebook"])
def test_a_wait_shows_in_tunes_progress(lab, cluster, capsys, monkeypatch, reporter):
    run, pages = {"verbose": 1}, []
    if reporter == "air":
        monkeypatch.setattr("ray.tune.experimental.output.ProgressReporter._heartbeat_freq", 0.5)
    else:
        monkeypatch.setenv("RAY_AIR_NEW_OUTPUT", "0")
        kind = tune.CLIReporter if reporter == "cli" else tune.JupyterNotebookReporter
        monkeypatch.setattr(tune.JupyterNotebookReporter, "display", lambda _, it: pages.append(it))
        run["progress_reporter"] = kind(max_report_frequency=0.5)
    config = {"host": {"limit": GiB, "hint": 600 * MiB}}
    began = time.monotonic()
    results = fit(
        lab,
        space={"mib": 450, "seconds": 0.4},
        config=config,
        num_samples=2,
        trial_name_creator=lambda trial: f"<b>{trial.trial_id}",
        run=run,
    )
    name = "&lt;b&gt;" if reporter == "notebook" else "<b>"
    shown = "".join(pages) or capsys.readouterr().out
    assert re.search(rf"Waiting for memory: {name}\w+: it needs \d+ MiB of host memory", shown)
    assert 1 < max(r.metrics["headroom"]["waited_s"] for r in results) < time.monotonic() - began
