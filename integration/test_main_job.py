"""Sweeps that stock Tune loses to Ray's memory monitor, and that finish with the plugin."""

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from integration import trainables
from integration.lab import finished, outsider, when
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler

ROOM = 2000


def crowded(lab, cluster, **options):
    """Eight slots, and room for three or four trials."""
    space = {"mib": cluster.room // 3.8 - 110, "x": tune.uniform(1, 2), "seconds": 0.8}
    results = lab.fit(trainables.steady, space, num_samples=8, **options)
    assert finished(results) == 8
    return results


def lingering_loaders(lab, cluster, *, scheduler, search_alg):
    space = {
        "mib": 20,
        "loader_mib": cluster.room // 5.5,
        "linger": 10,
        "x": tune.uniform(1, 9),
        "seconds": 0.3,
    }
    try:
        results = lab.fit(
            trainables.with_lingering_loader,
            space,
            num_samples=8,
            scheduler=scheduler,
            search_alg=search_alg,
        )
    finally:
        # Or the next test would take their memory for part of the machine's idle use.
        lab.signal("over")
    assert not results.errors
    assert not lab.repeated_steps
    return results


def asha():
    return ASHAScheduler(max_t=4, reduction_factor=2)


def optuna():
    # Ever worse, so that ASHA has something to prune.
    return OptunaSearch(points_to_evaluate=[{"x": x} for x in range(1, 9)])


def squeezed(lab, cluster, **options):
    room = cluster.room

    def squeeze():
        outsider(room, 3).wait()
        lab.signal("over")

    space = {"mib": 100, "last_step_awaits": "over"}
    with when(lambda: len(lab.events("step")) >= 4, squeeze):
        results = lab.fit(trainables.steady, space, num_samples=4, **options)
    assert finished(results) == 4


def one_too_large(lab, cluster, **options):
    space = {"mib": tune.grid_search([100, cluster.room + 1000, 150]), "x": 1.0}
    results = lab.fit(trainables.steady, space, **options)
    assert finished(results) == 2
    return results


def test_scheduler_alone_finishes_a_crowded_sweep(lab, clusters):
    results = crowded(lab, clusters.start(room=ROOM), scheduler=MemoryAwareScheduler())
    # A fifth may begin on memory that is lent, and be held until that is free.
    assert 3 <= lab.most_at_once < 8
    assert not lab.repeated_steps
    assert {result.metrics["headroom"]["attempt"] for result in results} == {1}
    assert all(wait["bytes"] and wait["reason"] for wait in lab.journal("wait"))
    assert lab.journal("wait")


@pytest.mark.slow
def test_limiter_alone_finishes_a_crowded_sweep(lab, clusters):
    crowded(lab, clusters.start(room=ROOM), search_alg=MemoryAwareLimiter(OptunaSearch(), 8))
    assert 3 <= lab.most_at_once < 8


@pytest.mark.slow
def test_loaders_that_outlive_their_trials_stay_charged(lab, clusters):
    results = lingering_loaders(
        lab,
        clusters.start(room=ROOM),
        scheduler=MemoryAwareScheduler(asha()),
        search_alg=MemoryAwareLimiter(optuna(), 8),
    )
    assert 0 < finished(results) < 8
    assert any("left behind" in wait["reason"] for wait in lab.journal("wait"))


@pytest.mark.slow
def test_another_program_takes_all_the_room_for_a_while(lab, clusters):
    squeezed(lab, clusters.start(room=ROOM), scheduler=MemoryAwareScheduler())
    assert lab.journal("requeue")
    assert not lab.journal("too_large")


@pytest.mark.slow
def test_a_trial_too_large_for_the_machine_is_stopped(lab, clusters, capsys):
    results = one_too_large(lab, clusters.start(room=ROOM), scheduler=MemoryAwareScheduler())
    assert [bool(r.metrics["headroom"].get("too_large")) for r in results] == [False, True, False]
    assert not results.errors
    [message] = [line for line in capsys.readouterr().out.splitlines() if "as too large" in line]
    assert "GiB of host memory" in message
    assert "GiB under Ray's memory monitor" in message


@pytest.mark.parametrize(
    "scenario",
    [
        crowded,
        *(
            pytest.param(s, marks=pytest.mark.slow)
            for s in (lingering_loaders, squeezed, one_too_large)
        ),
    ],
)
def test_stock_tune_loses_the_same_sweep(lab, clusters, scenario):
    options = {}
    if scenario is lingering_loaders:
        options = {"scheduler": asha(), "search_alg": ConcurrencyLimiter(optuna(), 8)}
    with pytest.raises((RuntimeError, AssertionError)) as failure:
        scenario(lab, clusters.start(room=ROOM), **options)
    # A kill aborts the sweep, or fails the trial if its actor was still starting.
    errors = [path.read_text() for path in lab.experiment.glob("*/error.txt")]
    assert "low on memory" in " ".join([str(failure.value), *errors])
