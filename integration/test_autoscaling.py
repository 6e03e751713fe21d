"""Sweeps under Ray's autoscaler."""

import time

import pytest
import ray
from ray import tune

from integration import trainables
from integration.fake_cloud import autoscaling
from integration.lab import finished
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import GiB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_cluster")]


def workers():
    return [node for node in ray.nodes() if node["Resources"].get("CPU")]


def test_a_cluster_grows_from_zero_then_for_memory_and_gives_an_idle_node_back(lab, monkeypatch):
    monkeypatch.setattr("tune_headroom._ray.scaling._IDLE_S", 2)

    def trial(config):
        """The first to start lasts until some node has been taken back."""
        trainables.log(config, "start")
        with trainables.touch(500), open(config["log"]) as log:  # noqa: PTH123
            deadline = time.monotonic() + (90 if len(log.readlines()) == 1 else 1)
            while time.monotonic() < deadline and all(node["Alive"] for node in ray.nodes()):
                time.sleep(0.5)
        return {"loss": 1, "gone": sum(not node["Alive"] for node in ray.nodes())}

    # Each node has CPUs for all trials, and memory for one.
    kind = {"resources": {"CPU": 4, "memory": GiB}, "max_workers": 3}
    scheduler = MemoryAwareScheduler(config={"host": {"limit": "1GiB", "hint": "650MiB"}})
    with autoscaling(lab.folder, small=kind):
        results = lab.fit(trial, {}, num_samples=2, scheduler=scheduler)
        assert len(ray.nodes()) == 3
        groups = ray.util.placement_group_table().values()
        assert {group["state"] for group in groups} == {"REMOVED"}
    assert len({start["node"] for start in lab.events("start")}) == 2
    assert sorted(result.metrics["gone"] for result in results) == [0, 1]


def test_a_larger_node_is_asked_for_when_none_could_hold_the_trial(lab):
    small = {"resources": {"CPU": 2, "memory": GiB}, "min_workers": 1, "max_workers": 3}
    large = {"resources": {"CPU": 2, "memory": 4096 * GiB}, "max_workers": 1}
    scheduler = MemoryAwareScheduler(config={"host": {"hint": "2TiB"}, "wait_timeout": 40})
    with autoscaling(lab.folder, small=small, large=large):
        while not workers():
            time.sleep(0.2)
        results = lab.fit(trainables.steady, {"mib": 1, "seconds": 0.1}, scheduler=scheduler)
        assert sorted(node["Resources"]["memory"] for node in workers()) == [GiB, 4096 * GiB]
    assert finished(results) == 1


def test_the_older_autoscaler_adds_a_node_though_cpus_are_free(lab):
    def trial(config):
        trainables.log(config, "start")
        deadline = time.monotonic() + 80
        with trainables.touch(500):
            while len(lab.events("start")) < 2 and time.monotonic() < deadline:
                time.sleep(0.5)
                tune.report({"loss": 1})
        return {"loss": 1}

    kind = {"resources": {"CPU": 4, "memory": GiB}, "min_workers": 1, "max_workers": 3}
    config = {"host": {"limit": "1GiB", "hint": "650MiB"}, "wait_timeout": 30}
    scheduler = MemoryAwareScheduler(config=config)
    with autoscaling(lab.folder, version=1, small=kind):
        lab.fit(trial, {}, num_samples=2, scheduler=scheduler)
        assert len(workers()) == 2
    assert len({start["node"] for start in lab.events("start")}) == 2
