"""The files in format*/ are frozen: users' experiments hold their like. Never write them anew."""

import copy
import json
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import cloudpickle
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator, Searcher

from tune_headroom import (
    HeadroomConfig,
    HeadroomError,
    MemoryAwareLimiter,
    MemoryAwareScheduler,
    pickling,
)
from tune_headroom._ray.tune import scheduler_state
from tune_headroom._ray.tune.memo import Memo

FROZEN = Path(__file__).with_name("format1")
SETTINGS = {
    "host": {"limit": "24GiB", "reserve": "7%", "hint": "1.5GiB"},
    "gpu": {"limit": "100%", "reserve": 0},
    "wait_timeout": "10m",
    "warm_start": "s3://bucket/earlier",
}
MAKERS = {
    "scheduler": lambda config: MemoryAwareScheduler(ASHAScheduler(max_t=8), config=config),
    "limiter": lambda config: MemoryAwareLimiter(Searcher("loss", "min"), config=config),
    "variants": lambda config: MemoryAwareLimiter(None, 3, config=config),
}
each_kind = pytest.mark.parametrize("kind", MAKERS)


@each_kind
def test_format_1_loads(kind):
    loaded, new = pickle.loads((FROZEN / f"{kind}.pkl").read_bytes()), MAKERS[kind](SETTINGS)
    assert type(loaded) is type(new)
    assert loaded.config == HeadroomConfig(**SETTINGS)
    assert vars(loaded).keys() == vars(new).keys()


@each_kind
def test_a_pickle_names_no_inner_module(kind):
    names = re.findall(rb"tune_headroom[a-z_.]*", cloudpickle.dumps(MAKERS[kind](SETTINGS)))
    assert set(names) == {b"tune_headroom"}


@each_kind
def test_a_newer_format_is_refused(kind, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(pickling, "FORMAT", 2)
        data = pickle.dumps(MAKERS[kind](None))
    with pytest.raises(HeadroomError, match="newer tune-headroom, in format 2"):
        pickle.loads(data)


@each_kind
def test_a_copy_reads_its_file_anew(kind, tmp_path):
    file = tmp_path / "headroom.yaml"
    file.write_text("host: {limit: 1GiB}")
    clone = copy.deepcopy(MAKERS[kind](file))
    file.write_text("host: {limit: 2GiB}")
    assert clone.config_source.current() == HeadroomConfig(host={"limit": "2GiB"})
    assert not copy.deepcopy(MAKERS[kind](None)).config_source.given


def test_a_hint_function_survives():
    scheduler = MemoryAwareScheduler(config={"host": {"hint": lambda config: config["n"] * 2**20}})
    assert pickle.loads(cloudpickle.dumps(scheduler)).config.host.hint_bytes({"n": 3}) == 3 * 2**20


def test_random_search_is_left_unchanged_by_its_limiter():
    search = BasicVariantGenerator()
    MemoryAwareLimiter(search)._live_trials.add("a")
    assert not search._live_trials


def trial_with(saved):
    return SimpleNamespace(run_metadata=SimpleNamespace(headroom=saved))


def test_a_memo_of_format_1_loads_and_a_newer_one_is_refused():
    saved = json.loads((FROZEN / "memo.json").read_text())
    memo = Memo.of(trial_with(saved))
    assert (memo.attempt, memo.too_large, memo.record.floors) == (2, {"host": 400}, {"host": 410})
    with pytest.raises(HeadroomError, match="newer tune-headroom"):
        Memo.of(trial_with({**saved, "format": 3}))


def test_a_memo_of_format_2_loads_whole():
    saved = json.loads((FROZEN.with_name("format2") / "memo.json").read_text())
    trial = trial_with(saved)
    trial.run_metadata.invalidate_cache = lambda: None
    Memo.of(trial).save(trial)
    assert trial.run_metadata.headroom == saved


def test_scheduler_state_of_format_1_comes_back_with_the_restored_trials():
    scheduler, trial = ASHAScheduler(), object()
    known = scheduler_state.put_back(scheduler, {"a": trial}, FROZEN / "scheduler_state.pkl")
    assert known == {"a"}
    assert scheduler.remembered == {trial: 1}
