"""The plugin when it only watches, and when it is at fault itself."""

import time
from dataclasses import replace

import pytest
import ray
from ray import tune

from integration import trainables
from integration.lab import CHATTY, finished
from tune_headroom import MemoryAwareScheduler, StalledError
from tune_headroom._ray import fleet
from tune_headroom._ray.tune.launcher import Launcher
from tune_headroom.core.backfill import Round
from tune_headroom.diagnostics.stalls import Stalls
from tune_headroom.estimate import LearnedEstimator
from tune_headroom.node.agent import HeadroomAgent
from tune_headroom.units import MiB


def test_observing_measures_and_holds_nothing_back(lab, cluster):
    scheduler = MemoryAwareScheduler(config={"mode": "observe", "host": {"limit": "200MiB"}})
    results = lab.fit(trainables.steady, {"mib": 200}, num_samples=2, scheduler=scheduler)
    assert finished(results) == 2
    assert lab.most_at_once == 2
    assert all(end["peaks"]["host"] > 250 * MiB for end in lab.journal("end"))


def test_a_fault_in_the_estimator_is_told_once_and_ends_no_sweep(lab, cluster, monkeypatch):
    monkeypatch.setattr(LearnedEstimator, "observe", lambda *args, **kwargs: 1 / 0)
    space = {"mib": tune.grid_search([10, 20, 30]), "seconds": 0.1}
    options = {"scheduler": MemoryAwareScheduler(), "max_concurrent_trials": 2}
    assert finished(lab.fit(trainables.steady, space, reuse_actors=True, **options)) == 3
    assert [note["code"] for note in lab.journal("note")] == ["fault"]


def three_trials(lab):
    space = {"mib": 10, "seconds": 0.1}
    options = {"scheduler": MemoryAwareScheduler(), "num_samples": 3, "time_budget_s": 60}
    return lab.fit(trainables.steady, space, run=CHATTY, **options)


def said(lab, cause):
    return sum(cause in note["message"] for note in lab.journal("note"))


def failing_once(monkeypatch, owner, name, *, after):
    real, calls = getattr(owner, name), []

    def method(*args, **kwargs):
        calls.append(None)
        result = real(*args, **kwargs)
        if len(calls) == after:
            raise RuntimeError("planted")
        return result

    monkeypatch.setattr(owner, name, method)


def test_a_fault_in_mid_round_strands_no_trial(lab, cluster, monkeypatch):
    failing_once(monkeypatch, Round, "_launch", after=2)
    assert finished(three_trials(lab)) == 3
    assert said(lab, "RuntimeError: planted") == 1


def test_a_guard_that_keeps_failing_is_named_once_and_ends_no_sweep(lab, cluster, monkeypatch):
    class Broken(HeadroomAgent):
        def _tick(self):
            self._rounds.platform.look = lambda *_: 1 / 0
            return super()._tick()

    monkeypatch.setattr(fleet, "_RemoteAgent", ray.remote(num_cpus=0)(Broken))
    assert finished(three_trials(lab)) == 3
    assert said(lab, "ZeroDivisionError") == 1


def test_a_trial_that_runs_unguarded_says_so(lab, cluster, monkeypatch):
    real = Launcher.pass_for
    monkeypatch.setattr(Launcher, "pass_for", lambda *args: replace(real(*args), sweep="no/such"))
    assert finished(three_trials(lab)) == 3
    assert said(lab, "FileNotFoundError") == 1


@pytest.mark.slow
def test_a_sweep_stuck_behind_a_running_trial_times_out_even_after_a_fault(
    lab, cluster, monkeypatch
):
    failing_once(monkeypatch, Stalls, "look", after=1)
    scheduler = MemoryAwareScheduler(config={"wait_timeout": "3s"})
    stuck = tune.with_resources(lambda config: time.sleep(60), {"cpu": 8})
    with pytest.raises(StalledError, match=r"No report and no work from \w+_00000"):
        lab.fit(stuck, {}, num_samples=2, scheduler=scheduler, run=CHATTY)
    assert said(lab, "RuntimeError: planted") == 1


@pytest.mark.slow
def test_a_hung_gpu_driver_does_not_stop_the_hosts_guard(lab, with_cards):
    cards = with_cards([8])
    hang = cards.directory / "hung"

    def train(config):
        hang.touch()
        trainables.growing(config)

    scheduler = MemoryAwareScheduler(config={"host": {"limit": "400MiB"}})
    space = {"mib": 600, "steps": 20, "seconds": 0.5}
    [result] = lab.fit(train, space, scheduler=scheduler, run=CHATTY)
    assert result.metrics["headroom"]["too_large"]
    assert said(lab, "NVML has hung") == 1
