import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from ray import cloudpickle, tune

from tune_headroom import largest_captures
from tune_headroom.diagnostics.captures import Scale
from tune_headroom.units import MiB

PRELUDE = """
import functools, types, numpy
from ray import tune
def big(): return numpy.ones(1 << 19)
"""


def define(text):
    names = {"__name__": "__main__"}
    exec(PRELUDE + text, names)
    return names["objective"]


@pytest.mark.parametrize(
    ("text", "path"),
    [
        (
            "model = types.SimpleNamespace(cache={'train': big()}); unused = big()\n"
            "def objective(config): return [model for _ in config]",
            'objective -> global model -> .cache["train"]',
        ),
        (
            "def make(data):\n  def objective(config): data\n  return objective\n"
            "objective = make([0, big()])",
            "objective -> closure data -> [1]",
        ),
        ("def objective(config, data=big(), n=1): pass", "objective -> default data"),
        ("def objective(config, *, data=big()): pass", "objective -> default data"),
        (
            "def fit(config, data): pass\nobjective = functools.partial(fit, data=big())",
            "fit -> keyword data",
        ),
        (
            "class Job:\n  __slots__ = ['data']\n  def fit(self, config): pass\n"
            "job = Job(); job.data = big(); objective = job.fit",
            "fit -> self -> .data",
        ),
        (
            "data = big()\nclass Base(tune.Trainable):\n  def step(self): data\n"
            "class objective(Base): pass",
            "objective -> method step -> global data",
        ),
        (
            "loop = {'data': big()}; loop['again'] = loop\ndef helper(): loop, objective\n"
            "def objective(config): helper()",
            'objective -> global helper -> global loop -> ["data"]',
        ),
        (
            "rows = [bytes([n % 256]) * 4096 for n in range(1024)]\ndef objective(config): rows",
            "objective -> global rows",
        ),
        (
            "class Lazy:\n  def __getstate__(self): return {'model': bytes(4 << 20)}\n"
            "lazy = Lazy(); lazy.dropped = big()\ndef objective(config): lazy",
            "objective -> global lazy -> .model",
        ),
    ],
)
def test_the_path_and_the_size_are_cloudpickles(text, path):
    objective = define(text)
    [capture] = largest_captures(objective)
    assert capture.path == path
    assert capture.bytes == pytest.approx(len(cloudpickle.dumps(objective)), rel=0.01)


def test_what_is_shipped_by_name_weighs_nothing(monkeypatch):
    monkeypatch.setattr(pickle.whichmodule, "cache", np.ones(MiB), raising=False)
    objective = define("from pickle import whichmodule\ndef objective(config): whichmodule")
    assert str(largest_captures(objective)) == "objective captures nothing of 1 MiB or more."


def test_param_space_is_covered_and_a_shared_object_counts_once():
    frame = pd.DataFrame({"a": np.ones(MiB)})
    space = {"data": tune.choice([frame]), "again": frame, "\x1b[2J": bytes(2 * MiB)}
    assert str(largest_captures(define("def objective(config): pass"), space)).splitlines()[:2] == [
        '  param_space -> ["data"].categories[0]: 8 MiB',
        '  param_space -> ["\\u001b[2J"]: 2 MiB',
    ]


def test_nothing_is_copied_and_what_cannot_be_pickled_is_no_obstacle():
    space = {"data": np.ones(4 * MiB), "lock": threading.Lock(), "deep": []}
    for _ in range(3000):
        space["deep"] = [space["deep"]]
    tracemalloc.start()
    [capture] = largest_captures(print, space)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < capture.bytes / 4


def test_a_sample_stands_for_a_long_container():
    rows = [bytes(2000) for _ in range(5000)]
    assert Scale(shipped=False, sample=50).weigh("", rows)[0] == pytest.approx(1e7, rel=0.01)


@pytest.mark.parametrize("arguments", [("objective",), (print, [1])])
def test_bad_arguments(arguments):
    with pytest.raises(TypeError, match="must be"):
        largest_captures(*arguments)
