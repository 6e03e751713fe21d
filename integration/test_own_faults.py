"""The plugin when it only watches, and when it is at fault itself."""

from ray import tune

from integration import trainables
from integration.lab import finished
from tune_headroom import MemoryAwareScheduler
from tune_headroom.estimate import LearnedEstimator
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
