"""Sweeps on stand-in cards, which real NVML bindings and real Ray take for NVIDIA's."""

import threading
from contextlib import contextmanager

import pytest
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from integration import trainables
from integration.fakegpu.card_user import CardUser
from integration.lab import finished, when
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler
from tune_headroom.units import GiB

EIGHTH = {"cpu": 1, "gpu": 0.125}


def on_card(resources=EIGHTH):
    return tune.with_resources(lambda config: trainables.on_card(config), resources)


def user_b(lab, limiter, trials=32, **options):
    """Trials of 0.4 to 3.4 GiB, context included."""
    space = {"gib": tune.uniform(0.1, 3.1), "x": tune.uniform(1, 2), "steps": 5, "seconds": 0.2}
    searcher = limiter(OptunaSearch(seed=0), 8)
    return lab.fit(on_card(), space, num_samples=trials, search_alg=searcher, **options)


@pytest.mark.parametrize(
    ("reuse", "switches"),
    [
        pytest.param(False, {}, id="fresh", marks=pytest.mark.slow),
        pytest.param(True, {}, id="reused"),
        pytest.param(True, {"foreign_pids": True}, id="foreign-pids", marks=pytest.mark.slow),
        pytest.param(True, {"no_process_list": True}, id="no-pids", marks=pytest.mark.slow),
    ],
)
def test_fractional_trials_of_mixed_sizes_all_finish(lab, with_cards, reuse, switches):
    cards = with_cards([8], release_lag=0.2, **switches)
    results = user_b(lab, MemoryAwareLimiter, reuse_actors=reuse)
    assert finished(results, 5) == 32
    print(lab.repeated_steps, "steps repeated;", cards.failures, "allocations failed")
    assert lab.repeated_steps < 0.03 * 32 * 5
    assert lab.most_at_once >= 3
    assert cards.peak() > 6 * GiB
    assert all(0.35 * GiB < r.metrics["headroom"]["gpu_peak"] for r in results if not switches)


@pytest.mark.slow
def test_stock_tune_loses_some_of_them(lab, with_cards):
    with_cards([8])
    errors = user_b(lab, ConcurrencyLimiter, reuse_actors=True).errors[:1]
    assert "out of memory" in str(errors)


@contextmanager
def colleague(cards, card, gib):
    user = CardUser({**cards.env, "CUDA_VISIBLE_DEVICES": str(card)})
    try:
        user.run(f"from integration.fakegpu import cuda; held = cuda.allocate({gib * GiB})")
        yield user
    finally:
        user.kill()


def test_trials_go_to_the_card_that_has_room(lab, with_cards):
    cards = with_cards([8, 8])
    options = {"num_samples": 6, "scheduler": MemoryAwareScheduler()}
    with colleague(cards, 0, 7.4):
        results = lab.fit(on_card(), {"gib": 1, "steps": 6}, **options)
        assert finished(results, 6) == 6
        assert {start["card"] for start in lab.events("start")} == {"1"}
        assert lab.most_at_once >= 3
        assert not cards.failures
        assert lab.fit(on_card(), {"gib": 1}, run={"name": "stock"}).errors


@pytest.mark.slow
def test_a_neighbour_whose_use_rises_and_falls_never_fails(lab, with_cards):
    cards = with_cards([8])
    over, validations = threading.Event(), []

    def validate_now_and_then(user):
        while not over.is_set():
            try:
                user.run(f"import time\nwith cuda.allocate({4 * GiB}): time.sleep(2)")
                validations.append(True)
            except RuntimeError:
                validations.append(False)
            over.wait(2.5)

    with colleague(cards, 0, 0.5) as user:
        thread = threading.Thread(target=validate_now_and_then, args=[user])
        space = {"gib": 0.7, "steps": 6}
        options = {"num_samples": 10, "scheduler": MemoryAwareScheduler(), "reuse_actors": True}
        # It first validates while one trial runs: nobody can foresee a peak never shown.
        with when(lambda: lab.journal("admit"), thread.start):
            results = lab.fit(on_card(), space, **options)
        over.set()
        thread.join()
    assert finished(results, 6) == 10
    assert lab.most_at_once >= 2
    assert len(validations) >= 3
    assert all(validations)


@pytest.mark.slow
def test_a_full_card_is_waited_for_and_its_holder_named(lab, with_cards, capsys):
    cards = with_cards([8])
    with (
        colleague(cards, 0, 7.5) as user,
        when(lambda: lab.journal("note"), user.kill),
    ):
        results = lab.fit(on_card({"gpu": 1}), {"gib": 2}, scheduler=MemoryAwareScheduler())
    assert finished(results) == 1
    assert f"(pid {user.pid}): 7.79 GiB" in capsys.readouterr().out
    assert not cards.failures


@pytest.mark.slow
@pytest.mark.parametrize(("size", "fitting"), [(8, 2), (24, 7)])
def test_the_same_script_fills_a_small_card_and_a_large_one(lab, with_cards, size, fitting):
    with_cards([size], env={"TF_FORCE_GPU_ALLOW_GROWTH": "false"})
    options = {"num_samples": 2 * fitting + 1, "reuse_actors": True}
    space = {"gib": 2.6, "steps": 10, "seconds": 0.4}
    results = lab.fit(on_card(), space, scheduler=MemoryAwareScheduler(), **options)
    assert finished(results, 10) == options["num_samples"]
    assert lab.most_at_once == fitting
    users_own_is_kept = {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **users_own_is_kept}
    assert all(start["env"] == sharing for start in lab.events("start"))


@pytest.mark.slow
def test_the_victim_of_an_overgrown_trial_runs_again(lab, with_cards):
    with_cards([8])

    def train(config):
        from integration.fakegpu import cuda

        trainables.log(config, "start")
        held = [cuda.allocate(0.5 * GiB)]
        for step, metrics in trainables.steps({**config, "steps": 10}):
            tune.report(metrics)
            if step == config["grows_at"]:
                held.append(cuda.allocate(config["by"] * GiB))

    space = {"grows_at": tune.grid_search([3, 7]), "by": 4}
    scheduler = MemoryAwareScheduler(config={"gpu": {"hint": "1GiB"}})
    results = lab.fit(tune.with_resources(train, EIGHTH), space, scheduler=scheduler)
    assert finished(results, 10) == 2
    [requeue] = lab.journal("requeue")
    assert requeue["trial"] == results[1].metrics["trial_id"]
    assert requeue["bytes"] == pytest.approx(4.8 * GiB, rel=0.02)


@pytest.mark.slow
def test_trials_that_ask_for_no_gpu_are_gated_by_the_first_card(lab, with_cards, capsys):
    with_cards([8, 8])
    options = {"num_samples": 8, "scheduler": MemoryAwareScheduler(), "reuse_actors": True}
    results = lab.fit(trainables.on_card, {"gib": 3}, **options)
    assert finished(results) == 8
    assert capsys.readouterr().out.count("without asking for a GPU") == 1


@pytest.mark.slow
def test_advice_on_a_fraction_that_is_the_cap_and_an_actor_that_leaks(lab, with_cards, capsys):
    with_cards([8])

    def leaky(config):
        from integration.fakegpu import cuda

        trainables.log(config, "start")
        cuda.allocate(0.1 * GiB)
        for _, metrics in trainables.steps(config):
            tune.report(metrics)

    options = {"num_samples": 9, "scheduler": MemoryAwareScheduler(), "reuse_actors": True}
    results = lab.fit(tune.with_resources(leaky, {"gpu": 1}), {"seconds": 0.15}, **options)
    assert finished(results) == 9
    assert len({start["pid"] for start in lab.events("start")}) == 3
    assert 'Ask for {"gpu": 0.' in capsys.readouterr().out


@pytest.mark.slow
def test_a_broken_driver_is_told_once_while_recovery_goes_on(lab, with_cards):
    with_cards([8], driver_mismatch=True)
    options = {"num_samples": 3, "scheduler": MemoryAwareScheduler(), "reuse_actors": True}
    results = lab.fit(on_card(), {"gib": 5, "steps": 5}, **options)
    assert finished(results, 5) == 3
    assert lab.journal("requeue")
    assert sum("driver" in note["message"] for note in lab.journal("note")) == 1
