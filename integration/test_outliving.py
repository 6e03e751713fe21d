"""What outlives a trial, or is there before it."""

import subprocess
import sys
import time

import numpy as np
import pytest
import ray
from ray import tune

from integration import trainables
from integration.contract_trainables import with_data
from integration.lab import finished
from integration.test_several_cards import notes
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import GiB, MiB

slow = pytest.mark.slow


@pytest.mark.parametrize("plugin", [True, pytest.param(False, marks=slow, id="stock")])
def test_a_model_that_a_reused_actor_keeps_does_not_fail_the_next_trial(lab, with_cards, plugin):
    def train(config):
        from integration.fakegpu import cuda

        cuda.allocate(5 * GiB)
        for _, metrics in trainables.steps(config):
            tune.report(metrics)

    cards = with_cards([8])
    options = {"num_samples": 2, "reuse_actors": True}
    scheduler = MemoryAwareScheduler() if plugin else None
    lab.fit(
        tune.with_resources(train, {"gpu": 1}), {"seconds": 0.1}, scheduler=scheduler, **options
    )
    assert bool(cards.failures) != plugin
    assert not plugin or "of GPU 0" in notes(lab, "leak")[0]


@slow
def test_a_class_that_drops_its_model_as_it_is_reset_keeps_its_actor(lab, with_cards):
    class Model(tune.Trainable):
        def setup(self, config):
            from integration.fakegpu import cuda

            trainables.log(config, "start", self.trial_id)
            # The card has room for the next beside it, even with the widest margin.
            self.model = cuda.allocate(2 * GiB)

        def step(self):
            time.sleep(0.3)
            return {"loss": 1, "done": self.iteration == 3}

        def reset_config(self, config):
            self.model.__exit__()
            self.setup(config)
            return True

    with_cards([8])
    options = {"num_samples": 5, "reuse_actors": True, "scheduler": MemoryAwareScheduler()}
    options["run"] = {"checkpoint_config": tune.CheckpointConfig(checkpoint_at_end=False)}
    assert finished(lab.fit(tune.with_resources(Model, {"gpu": 1}), {}, **options)) == 5
    assert len({start["pid"] for start in lab.events("start")}) == 1


@slow
def test_children_that_train_on_under_a_reused_actor_cost_no_trial(cluster, lab):
    def train(config):
        trainables.log(config, "start")
        code = "import time; block = b'x' * (400 << 20); print(flush=True); time.sleep(60)"
        child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        child.stdout.readline()
        for _, metrics in trainables.steps({**config, "steps": 100}):
            tune.report(metrics)

    results = lab.fit(
        train,
        {"seconds": 0.2},
        run={"stop": {"training_iteration": 4}},
        num_samples=5,
        max_concurrent_trials=1,
        reuse_actors=True,
        scheduler=MemoryAwareScheduler(config={"host": {"limit": "800MiB"}}),
    )
    assert finished(results) == len(lab.events("start")) == 5
    assert "child process" in notes(lab, "leak")[0]


@slow
def test_the_first_trials_have_room_to_copy_their_parameters(clusters, lab):
    clusters.start(object_store_memory=400 * MiB)
    results = lab.fit(
        tune.with_parameters(with_data, data=np.ones(300 * MiB // 8)),
        {"copy": True},
        num_samples=4,
        scheduler=MemoryAwareScheduler(config={"host": {"limit": "950MiB"}}),
    )
    assert finished(results, 3) == len(lab.events("start")) == 4
    assert lab.most_at_once == 2


@slow
def test_actors_that_a_callback_leaks_are_named(cluster, lab, monkeypatch):
    monkeypatch.setattr("tune_headroom.diagnostics.outside.worth_saying", lambda _: 500 * MiB)
    leaked = []

    class Uploader:
        def __init__(self):
            self.block = trainables.touch(100)

    class Leaky(tune.Callback):
        def on_trial_result(self, **info):
            leaked.append(ray.remote(num_cpus=0)(Uploader).remote())

        def __reduce__(self):
            return tune.Callback, ()

    space = {"mib": 1, "steps": 7, "seconds": 2}
    try:
        lab.fit(
            trainables.steady, space, run={"callbacks": [Leaky()]}, scheduler=MemoryAwareScheduler()
        )
    finally:
        for actor in leaked:
            ray.kill(actor)
    assert "named Uploader" in notes(lab, "outside")[0]


@slow
def test_a_placement_group_that_a_stopped_trial_left_is_named(cluster, lab):
    def train(config):
        if config["leaves"]:
            ray.get(ray.util.placement_group([{"CPU": 3}], name="ranks").ready())
        else:
            deadline = time.monotonic() + 30
            while not notes(lab, "left-group") and time.monotonic() < deadline:
                time.sleep(0.5)
        while True:
            tune.report({"loss": 1})

    results = lab.fit(
        train,
        {"leaves": tune.grid_search([True, False])},
        run={"stop": {"training_iteration": 1}},
        max_concurrent_trials=1,
        reuse_actors=True,
        scheduler=MemoryAwareScheduler(),
    )
    [note] = notes(lab, "left-group")
    assert f"{results[0].metrics['trial_id']} left placement group ranks behind, with 3 CPU" in note
