"""Sweeps on several real raylets, under a head that has no CPUs."""

import os
import time
from collections import Counter

import pytest
import ray
from ray import tune

import tune_headroom
from integration import trainables
from integration.fakegpu import FakeCards
from integration.lab import BetweenSteps, agents, finished, when
from integration.nodes import headed_by_a_node_without_cpus
from tune_headroom import HeadroomError, MemoryAwareScheduler
from tune_headroom.units import GiB

slow = pytest.mark.slow
PLUGIN_AND_STOCK = [True, pytest.param(False, marks=slow, id="stock")]


@pytest.fixture
def nodes(no_cluster):
    with headed_by_a_node_without_cpus() as nodes:
        yield nodes


def nodes_of(lab, results, **config):
    """Where the trials with these settings ran their last steps."""
    wanted = {r.metrics["trial_id"] for r in results if config.items() <= r.config.items()}
    last = {step["trial"]: step["node"] for step in lab.events("step")}
    return {node for trial, node in last.items() if trial in wanted}


@pytest.mark.parametrize("plugin", PLUGIN_AND_STOCK)
@slow
def test_unequal_cards(lab, nodes, plugin):
    cards = FakeCards(lab.folder / "cards", [2 * GiB, 8 * GiB])
    small, large = (
        nodes.add(env={**cards.env, "CUDA_VISIBLE_DEVICES": card}, num_gpus=1) for card in "01"
    )
    results = lab.fit(
        tune.with_resources(lambda config: trainables.on_card(config), {"cpu": 1, "gpu": 0.25}),
        {"gib": tune.grid_search([0.5, 3])},
        num_samples=8,
        scheduler=MemoryAwareScheduler() if plugin else None,
    )
    print(f"{finished(results)} of 16 finished; {cards.failures} allocations failed")
    assert (finished(results) == 16) == plugin
    if plugin:
        assert nodes_of(lab, results, gib=3) == {large.node_id}
        assert small.node_id in nodes_of(lab, results, gib=0.5)


@pytest.mark.parametrize("plugin", PLUGIN_AND_STOCK)
@slow
def test_unequal_host_limits(lab, nodes, plugin):
    _, large = nodes.add_with_rooms(1100, 3300)
    space = {"mib": tune.grid_search([100, 1200]), "seconds": 0.3}
    if not plugin:
        with pytest.raises(RuntimeError, match=r"low on memory|OOM"):
            lab.fit(trainables.steady, space, num_samples=8)
        return
    results = lab.fit(trainables.steady, space, num_samples=8, scheduler=MemoryAwareScheduler())
    assert finished(results) == 16
    assert nodes_of(lab, results, mib=1200) == {large.node_id}


@pytest.mark.parametrize("near_its_limit", [True, pytest.param(False, marks=slow)])
def test_a_node_is_lost_and_another_joins(lab, nodes, near_its_limit):
    """Only a loss for memory is ours to make good. Otherwise `max_failures` decides."""
    [doomed] = nodes.add_with_rooms(1500, cpus=2) if near_its_limit else [nodes.add(cpus=2)]
    added = []

    def replace_it():
        if len(lab.events("step")) == 6 and doomed.any_processes_alive():
            nodes.remove(doomed)
        elif not added and len(lab.journal("end")) >= 2:
            added.append(nodes.add(cpus=2))
            lab.signal("replaced")

    space = {"mib": 450, "seconds": 0.2, "last_step_awaits": "replaced"}
    options = {
        "scheduler": MemoryAwareScheduler(),
        "run": {"callbacks": [BetweenSteps(replace_it)]},
    }
    results = lab.fit(trainables.steady, space, num_samples=4, **options)
    assert finished(results) == (4 if near_its_limit else 2)
    assert {step["node"] for step in lab.events("step") if step["step"] == 4} == {added[0].node_id}
    reasons = [record["reason"] for record in lab.journal("requeue")]
    assert reasons == ["its node was lost near its memory limit"] * 2 * near_its_limit


@slow
def test_trials_that_select_a_label_run_there_also_on_a_node_that_joins(lab, nodes):
    nodes.add(cpus=2)
    wanted = [nodes.add(cpus=1, labels={"pool": "big"})]

    def add_another():
        if lab.events("step") and not wanted[1:]:
            wanted.append(nodes.add(cpus=1, labels={"pool": "big"}))

    request = tune.PlacementGroupFactory([{"CPU": 1}], bundle_label_selector=[{"pool": "big"}])
    results = lab.fit(
        tune.with_resources(lambda config: trainables.steady(config), request),
        {"mib": 10, "seconds": 1},
        num_samples=4,
        scheduler=MemoryAwareScheduler(config={"wait_timeout": 30}),
        run={"callbacks": [BetweenSteps(add_another)]},
    )
    assert finished(results) == 4
    assert nodes_of(lab, results) == {node.node_id for node in wanted}


@slow
def test_bundles_on_other_nodes_are_admitted_by_their_memory(lab, nodes):
    """CPUs would allow four at once. Each node has memory for one trial's second bundle."""
    nodes.add(resources={"front": 4})
    nodes.add(resources={"back": 4})
    request = tune.PlacementGroupFactory([{"CPU": 1, "front": 1}, {"CPU": 1, "back": 1}])

    def train(config):
        trainables.log(config, "start")
        helper = ray.remote(resources={"back": 1})(trainables.Holder).remote()
        ray.get(helper.take.remote(400))
        for _, metrics in trainables.steps(config):
            tune.report(metrics)

    scheduler = MemoryAwareScheduler(config={"host": {"limit": "800MiB"}})
    results = lab.fit(tune.with_resources(train, request), {}, num_samples=3, scheduler=scheduler)
    assert finished(results) == 3
    assert lab.most_at_once == 1
    assert any("its other bundles need" in wait["reason"] for wait in lab.journal("wait"))


@slow
def test_bundles_that_must_be_spread_take_turns_with_the_clusters_cpus(lab, nodes):
    nodes.add(cpus=2)
    nodes.add(cpus=2)
    request = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}], "STRICT_SPREAD")
    trainable = tune.with_resources(lambda config: trainables.steady(config), request)
    results = lab.fit(trainable, {"mib": 10}, num_samples=6, scheduler=MemoryAwareScheduler())
    assert finished(results) == 6
    assert lab.most_at_once == 2
    assert not lab.journal("withdraw")


@slow
def test_a_silent_node_gets_no_trials_and_is_named(lab, nodes, monkeypatch):
    monkeypatch.setattr("tune_headroom.diagnostics.watch._SILENT_S", 3)
    both = {nodes.add(cpus=1).node_id, nodes.add(cpus=1).node_id}
    silenced = []

    def silence_one():
        agent = agents()[0]
        agent.suspend()
        silenced.append((agent, time.time()))
        while not any(note["code"] == "silent-node" for note in lab.journal("note")):
            time.sleep(0.2)
        time.sleep(3)
        silenced.append(time.time())
        agent.resume()

    with when(lambda: {step["node"] for step in lab.events("step")} == both, silence_one):
        space = {"mib": 10, "steps": 1, "seconds": 0.5}
        results = lab.fit(
            trainables.steady, space, num_samples=10, scheduler=MemoryAwareScheduler()
        )
    (_, since), until = silenced
    meanwhile = Counter(s["node"] for s in lab.events("start") if since + 0.5 < s["at"] < until)
    assert finished(results, 1) == 10
    assert len(meanwhile) == 1
    assert meanwhile.total() >= 2


def without_the_package(folder):
    shadow = folder / "shadow" / "tune_headroom"
    shadow.mkdir(parents=True)
    (shadow / "__init__.py").write_text(
        "raise ModuleNotFoundError(\"No module named 'tune_headroom'\", name='tune_headroom')"
    )
    return {"PYTHONPATH": f"{shadow.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}


@slow
def test_a_node_without_the_package_is_named_unless_the_job_brings_it(lab, nodes, forks):
    node = nodes.add(env=without_the_package(lab.folder))
    with pytest.raises(HeadroomError, match=rf"not installed on node .*{node.node_id[:6]}"):
        lab.fit(trainables.steady, {"mib": 1}, scheduler=MemoryAwareScheduler())
    ray.shutdown()
    ray.init(nodes.address, runtime_env={"py_modules": [tune_headroom]})

    def sweep():
        options = {"scheduler": MemoryAwareScheduler(), "run": {"name": "second"}}
        return finished(lab.fit(trainables.steady, {"mib": 1}, num_samples=2, **options))

    # The driver, too, runs on that node: inside a task.
    task = ray.remote(num_cpus=1)(sweep)
    assert ray.get(task.remote()) == 2
    assert {start["forked"] for start in lab.events("start")} == {forks}


@slow
def test_a_sharing_variable_in_the_drivers_shell_reaches_other_nodes(lab, nodes, monkeypatch):
    nodes.add(env=FakeCards(lab.folder / "cards").env, num_gpus=1)
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    trainable = tune.with_resources(lambda config: trainables.on_card(config), {"gpu": 0.5})
    lab.fit(trainable, {"gib": 1, "seconds": 0}, scheduler=MemoryAwareScheduler())
    assert lab.events("start")[0]["env"]["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
