import threading

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from tune_headroom import HeadroomConfig, MemoryAwareLimiter, protect
from tune_headroom._ray.tune import scheduler_state
from tune_headroom._ray.tune.memo import Memo
from tune_headroom._ray.tune.revivals import might_fit_now
from tune_headroom.core.state import Record


@pytest.mark.parametrize(
    ("floors", "capacities", "expected"),
    [
        ({"host": 101}, {"host": 104, "gpu": 50}, False),
        ({"host": 101}, {"host": 120, "gpu": 50}, True),
        ({"host": 150}, {"host": 120, "gpu": 50}, False),
        ({"gpu": 51}, {"host": 500, "gpu": 50}, False),
        ({}, {"host": 100, "gpu": 50}, False),
        ({}, {"host": 100, "gpu": 60}, True),
        ({"host": 101}, {}, False),
    ],
)
def test_a_trial_is_revived_only_by_more_of_what_it_lacked(floors, capacities, expected):
    memo = Memo(too_large={"host": 100, "gpu": 50}, record=Record(floors=floors))
    assert might_fit_now(memo, capacities) is expected


def test_protect_wraps_once_and_replaces_every_config(tmp_path):
    asha = ASHAScheduler()
    limiter = MemoryAwareLimiter(None, config={"host": {"limit": "1GiB"}})
    settings = tune.TuneConfig(scheduler=asha, search_alg=limiter)
    run = tune.RunConfig(storage_path=str(tmp_path))
    tuner = tune.Tuner(lambda config: None, tune_config=settings, run_config=run)
    larger = HeadroomConfig(host={"limit": "2GiB"})
    assert protect(protect(tuner, larger)) is tuner
    assert settings.scheduler.scheduler is asha
    assert settings.scheduler.config == limiter.config == larger


def test_protect_takes_a_tuner_only():
    with pytest.raises(TypeError, match="must be a Tuner"):
        protect("~/ray_results/sweep")


def test_another_kind_of_scheduler_is_left_as_it_is(tmp_path):
    scheduler_state.save(ASHAScheduler(), [], tmp_path / "state.pkl")
    fifo = FIFOScheduler()
    assert scheduler_state.put_back(fifo, {}, tmp_path / "state.pkl") is None
    assert vars(fifo) == vars(FIFOScheduler())


def test_a_failed_save_leaves_no_half_of_a_file(tmp_path):
    scheduler = FIFOScheduler()
    scheduler.lock = threading.Lock()
    with pytest.raises(TypeError):
        scheduler_state.save(scheduler, [], tmp_path / "state.pkl")
    assert not list(tmp_path.iterdir())
