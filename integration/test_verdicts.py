"""Which trials are given up, after how many runs, and which are never started."""

import math
import re
import time

import pytest
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from integration import trainables
from integration.lab import CHATTY, finished, when
from integration.test_cards import EIGHTH, colleague, on_card
from tune_headroom import MemoryAwareLimiter, MemoryAwareScheduler, NothingFitsError
from tune_headroom.units import MiB


def limited(mib):
    return MemoryAwareScheduler(config={"host": {"limit": f"{mib}MiB"}})


def too_large(results):
    return [result for result in results if result.metrics["headroom"].get("too_large")]


def test_one_absurd_request_or_diverging_trial_costs_no_other_config(lab, cluster, capsys):
    def train(config):
        trainables.log(config, "start")
        tune.report({"loss": 1 / config["lr"]})
        if config["width"] == 2 and config["lr"] == 3:
            raise MemoryError("Unable to allocate 72.8 TiB for an array")
        if config["width"] == 1 and config["lr"] == 2:
            return [0] * 10**13

    space = {"lr": tune.grid_search([1, 2, 3]), "width": tune.grid_search([1, 2, 3, 4])}
    options = {"max_concurrent_trials": 2, "reuse_actors": True}
    results = lab.fit(train, space, scheduler=limited(1000), run=CHATTY, **options)
    [large] = too_large(results)
    assert (large.config["width"], large.config["lr"]) == (2, 3)
    assert math.isnan(large.metrics["loss"])
    assert "MemoryError" in repr(results.errors)
    assert not lab.journal("decline")
    assert len(lab.events("start")) == 12 + 1
    best = re.findall(r"Current best trial: (\w+)", capsys.readouterr().out)[-1]
    assert best == results.get_best_result().metrics["trial_id"] != large.metrics["trial_id"]


def test_two_oversized_trials_end_and_a_repeat_is_not_run(lab, cluster):
    space = {"mib": tune.grid_search([700, 800, 50, 700]), "steps": 10, "seconds": 0.05}
    options = {"max_concurrent_trials": 2, "run": CHATTY}
    results = lab.fit(trainables.growing, space, scheduler=limited(600), **options)
    assert [result.config["mib"] for result in too_large(results)] == [700, 800, 700]
    assert finished(results, 10) == 1
    assert len(lab.events("start")) <= 1 + 3 * 3


def test_a_request_larger_than_the_card_ends_at_once_beside_a_desktop(lab, with_cards):
    cards = with_cards([8])
    with colleague(cards, 0, 0.01), pytest.raises(NothingFitsError, match=r"at least 16\.\d+ GiB"):
        lab.fit(on_card(), {"gib": 16.2}, scheduler=MemoryAwareScheduler(), run=CHATTY)
    assert len(lab.events("start")) == 1


@pytest.mark.slow
def test_a_trial_that_a_standing_program_crowds_out_runs_once_it_has_gone(lab, with_cards):
    cards = with_cards([8])
    with colleague(cards, 0, 1) as user, when(lambda: lab.journal("note"), user.kill):
        results = lab.fit(
            on_card({"gpu": 1}), {"gib": 7}, scheduler=MemoryAwareScheduler(), run=CHATTY
        )
    assert finished(results) == 1
    assert not lab.journal("too_large")
    assert f"pid {user.pid}" in lab.journal("crowded_out")[0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_search_whose_best_lies_beyond_the_card_runs_few_trials_in_vain(lab, with_cards, seed):
    with_cards([8])

    def train(config):
        from integration.fakegpu import cuda

        trainables.log(config, "start", width=config["width"])
        with cuda.allocate(config["width"] ** 2 * MiB):
            time.sleep(0.3)
            tune.report({"loss": 1 / config["width"]})

    results = lab.fit(
        tune.with_resources(train, EIGHTH),
        {"width": tune.randint(10, 181)},
        search_alg=MemoryAwareLimiter(OptunaSearch(seed=seed)),
        num_samples=60,
        run=CHATTY,
    )
    widest = math.isqrt(8 * 1024 - 300)
    in_vain = {start["trial"] for start in lab.events("start") if start["width"] > widest}
    print(f"{len(in_vain)} ran in vain, {len(lab.journal('decline'))} were declined")
    assert len(in_vain) <= 12
    assert all(result.config["width"] > widest for result in too_large(results))
