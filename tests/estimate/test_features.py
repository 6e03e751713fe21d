import dataclasses
import enum
import functools
import json
import math
from fractions import Fraction
from pathlib import PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest

from tune_headroom.estimate import flatten
from tune_headroom.estimate.features import MAX_SETTINGS, MAX_TEXT


class Precision(enum.IntEnum):
    HALF = 16


@dataclasses.dataclass
class Encoder:
    width: int
    kernel: tuple


class Hostile:
    @property
    def shape(self):
        raise RuntimeError("not loaded")


def test_nested_values_get_path_keys():
    config = {"model": {"layers": [{"width": 64}, {"width": 32}], "bias": True}, 3: None}
    assert flatten(config) == {
        "model/bias": True,
        "model/layers/length": 2,
        "model/layers/0/width": 64,
        "model/layers/1/width": 32,
        "3": None,
    }


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), {"x": 0.5}),
        (np.bool_(True), {"x": True}),
        (np.array(7), {"x": 7}),
        (Fraction(1, 4), {"x": 0.25}),
        (math.nan, {"x": "nan"}),
        (-math.inf, {"x": "-inf"}),
        pytest.param(10**5000, {"x": 2**63}, id="huge"),
        ((64, np.int64(32)), {"x": [64, 32]}),
        ({"b", "a"}, {"x": ["a", "b"]}),
        (np.arange(3), {"x": [0, 1, 2]}),
        (np.zeros((900, 4)), {"x": "ndarray", "x/shape": [900, 4]}),
        (range(10**12), {"x/length": 10**12}),
        (b"abc", {"x/length": 3}),
        (Precision.HALF, {"x": "Precision.HALF"}),
        (PurePosixPath("a/b"), {"x": "a/b"}),
        (np.dtype("float16"), {"x": "float16"}),
        (Encoder, {"x": "Encoder"}),
        (Encoder(8, (3, 3)), {"x": "Encoder", "x/width": 8, "x/kernel": [3, 3]}),
        (math.sqrt, {"x": "sqrt"}),
        (functools.partial(Encoder, width=4), {"x": "Encoder", "x/width": 4}),
        (SimpleNamespace(depth=3, token="secret"), {"x": "SimpleNamespace", "x/depth": 3}),
        (object(), {"x": "object"}),
        (Hostile(), {"x": "Hostile"}),
    ],
)
def test_any_value_becomes_plain_json(value, expected):
    assert json.loads(json.dumps(flatten({"x": value}), allow_nan=False)) == expected


def test_cycles_end():
    config = {"batch": 4}
    config["self"] = config
    assert flatten(config) == {"batch": 4, "self": "dict"}


def test_a_huge_config_keeps_its_shallow_settings():
    tree = 1
    for _ in range(30):
        tree = dict.fromkeys(range(100), tree)
    wide = {str(group): dict.fromkeys(range(200), 1) for group in range(200)}
    settings = flatten({"tree": tree, "wide": wide, "batch": 4})
    assert settings["batch"] == 4
    assert len(settings) <= MAX_SETTINGS


def test_long_texts_are_cut_but_stay_distinct():
    first, second = (flatten({"x": "a" * 10**6 + end})["x"] for end in "12")
    assert first != second
    assert len(first) == MAX_TEXT


def test_a_config_must_be_a_mapping():
    with pytest.raises(TypeError, match="mapping, got list"):
        flatten([1])
