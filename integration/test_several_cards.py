"""Trials whose bytes are elsewhere than on one card of their own: Ray Train, and the like."""

import os
import time

import pytest
import ray
from ray import tune

from integration import trainables
from integration.lab import finished, when
from integration.test_cards import colleague
from tune_headroom import MemoryAwareScheduler, NothingFitsError
from tune_headroom.units import GiB

slow = pytest.mark.slow


def notes(lab, code):
    return [note["message"] for note in lab.journal("note") if note["code"] == code]


def work_on_card(config, trial):
    from integration.fakegpu import cuda

    with cuda.allocate(config["gib"] * GiB):
        trainables.log(config, "start", trial, card=str(ray.get_gpu_ids()[0]))
        time.sleep(config["seconds"])
        trainables.log(config, "step", trial, step=1)


def with_ray_train(config):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    trial = tune.get_context().get_trial_id()
    DataParallelTrainer(
        lambda: work_on_card(config, trial),
        scaling_config=ray.train.ScalingConfig(num_workers=1, use_gpu=True),
        run_config=ray.train.RunConfig(name=trial, storage_path=os.path.dirname(config["log"])),  # noqa: PTH120
    ).fit()
    tune.report({"loss": 1})


def with_actor(config):
    class Helper:
        def work(self, trial):
            work_on_card(config, trial)

    where = {} if config.get("in_bundle") else {"scheduling_strategy": "DEFAULT"}
    helper = ray.remote(num_cpus=0, num_gpus=config["share"], **where)(Helper).remote()
    ray.get(helper.work.remote(tune.get_context().get_trial_id()))
    tune.report({"loss": 1})


@slow
def test_ray_train_runs_a_trial_on_each_card_and_each_is_charged_there(lab, with_cards):
    with_cards([8, 8], foreign_pids=True, env={"RAY_TRAIN_V2_ENABLED": "1"})
    options = {"num_samples": 4, "max_concurrent_trials": 2, "scheduler": MemoryAwareScheduler()}
    results = lab.fit(with_ray_train, {"gib": 5, "seconds": 6}, **options)
    assert finished(results, 1) == 4
    third, fourth = lab.events("start")[2:]
    assert third["card"] != fourth["card"]
    assert all(5 * GiB < result.metrics["headroom"]["gpu_peak"] for result in results)
    assert not notes(lab, "cards-unasked")


@slow
def test_a_trials_workers_are_kept_off_a_card_that_is_full(lab, with_cards):
    cards = with_cards([8, 8], foreign_pids=True)
    space, scheduler = {"gib": 5, "seconds": 0.5, "share": 1}, MemoryAwareScheduler()
    with colleague(cards, 0, 6):
        results = lab.fit(
            with_actor, space, num_samples=2, max_concurrent_trials=1, scheduler=scheduler
        )
    assert finished(results, 1) == 2
    assert {start["card"] for start in lab.events("start")} == {"1"}
    # Nothing told beforehand that the first would start a worker.
    [requeue] = lab.journal("requeue")
    assert "on GPU 0" in requeue["reason"]
    assert {g["state"] for g in ray.util.placement_group_table().values()} == {"REMOVED"}


@slow
def test_workers_with_a_part_of_a_card_do_not_overflow_it(lab, with_cards):
    cards = with_cards([8, 8])
    space = {"gib": 3, "seconds": 8, "share": 0.25}
    results = lab.fit(with_actor, space, num_samples=10, scheduler=MemoryAwareScheduler())
    assert finished(results, 1) == 10
    print(cards.failures, "allocations failed")
    assert cards.failures <= 4
    assert min(cards.peak(0), cards.peak(1)) > 6 * GiB


@slow
def test_a_card_in_a_trials_second_bundle_is_chosen_by_its_room(lab, with_cards):
    cards = with_cards([8, 8], foreign_pids=True)
    bundles = tune.PlacementGroupFactory([{"CPU": 1}, {"GPU": 1}])
    trainable = tune.with_resources(lambda config: with_actor(config), bundles)
    space = {"gib": 5, "seconds": 1.5, "share": 1, "in_bundle": True}
    with colleague(cards, 0, 6):
        results = lab.fit(trainable, space, num_samples=2, scheduler=MemoryAwareScheduler())
    assert (finished(results, 1), cards.failures) == (2, 0)
    assert all(5 * GiB < result.metrics["headroom"]["gpu_peak"] for result in results)


def on_cards(config):
    """`sizes` are GiB by device. With `device` it goes there, whatever it was given."""
    from integration.fakegpu import cuda

    trainables.log(config, "start")
    if "device" in config:
        os.environ["CUDA_VISIBLE_DEVICES"] = config["device"]
    first = int(ray.get_gpu_ids()[0]) if config.get("sees_all") else 0
    for device, gib in enumerate(config["sizes"], first):
        cuda.allocate(gib * GiB, device)
    for _, metrics in trainables.steps(config):
        tune.report(metrics)


def fit(lab, gpus, space, trials):
    trainable = tune.with_resources(lambda config: on_cards(config), {"gpu": gpus})
    return lab.fit(trainable, space, num_samples=trials, scheduler=MemoryAwareScheduler())


def test_trials_run_where_ray_leaves_every_card_visible(lab, with_cards):
    env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    cards = with_cards([8, 8], env=env)
    results = fit(lab, 0.5, {"sizes": [1], "sees_all": True, "seconds": 0.1}, 2)
    assert finished(results) == 2
    assert min(cards.peak(0), cards.peak(1)) > GiB
    assert not notes(lab, "card-picked")


@slow
@pytest.mark.parametrize("foreign", [False, True])
def test_trials_that_pick_their_own_card_are_admitted_by_it(lab, with_cards, foreign):
    cards = with_cards([8, 8], foreign_pids=foreign)
    results = fit(lab, 0.25, {"sizes": [3], "device": "1", "seconds": 0.6}, 7)
    assert finished(results) == 7
    assert (cards.failures, lab.most_at_once) == (0, 2)
    [note] = notes(lab, "card-picked")
    assert "was given GPU 0 but uses GPU 1" in note


@slow
def test_the_card_that_overflowed_is_named_with_its_holder_and_waited_for(lab, with_cards):
    cards = with_cards([8, 8])
    with (
        colleague(cards, 1, 3) as user,
        when(lambda: notes(lab, "stall"), user.kill),
    ):
        results = fit(lab, 2, {"sizes": [0.1, 6]}, 1)
    assert finished(results) == 1
    [requeue], [stall] = lab.journal("requeue"), notes(lab, "stall")
    for message in (requeue["reason"], stall):
        assert "GPU 1" in message and f"(pid {user.pid})" in message
    assert "leaves 1 of them empty" in notes(lab, "cards-empty")[0]


@slow
def test_the_script_is_named_when_its_own_memory_keeps_trials_out(lab, with_cards):
    from integration.fakegpu import cuda

    with_cards([8])
    with cuda.allocate(GiB), pytest.raises(NothingFitsError, match="own script"):
        fit(lab, 1, {"sizes": [7.2]}, 1)
    assert len(lab.events("start")) == len(notes(lab, "driver-on-card")) == 1
