import copy
import pickle
import re
from datetime import timedelta
from pathlib import Path

import pytest

from tune_headroom.config import ConfigError, HeadroomConfig, PoolRule, PoolSettings, Size
from tune_headroom.units import GiB, MiB


def peak_of(config):
    return config["peak"]


def test_equal_settings_are_equal_and_survive_copies():
    config = HeadroomConfig(host={"limit": "2g", "hint": peak_of}, gpu={"reserve": 0.1})
    same = HeadroomConfig(
        mode="enforce", host=PoolSettings(limit=2 * GiB, hint=peak_of), gpu={"reserve": "10%"}
    )
    others = (same, copy.deepcopy(config), pickle.loads(pickle.dumps(config)))
    assert {config, *others, HeadroomConfig.coerce(config.model_dump())} == {config}
    assert config != HeadroomConfig()
    assert config.host.rule == PoolRule(limit=Size(2 * GiB))
    with pytest.raises(ValueError, match="frozen"):
        config.mode = "observe"


def test_a_pickle_from_before_a_setting_existed_gets_its_default(monkeypatch):
    with monkeypatch.context() as older_release:
        older_release.setattr(HeadroomConfig, "__getstate__", lambda self: {"mode": self.mode})
        saved = pickle.dumps(HeadroomConfig(mode="observe", wait_timeout=5))
    assert pickle.loads(saved) == HeadroomConfig(mode="observe")


def test_coerce(tmp_path):
    path = tmp_path / "headroom.yaml"
    path.write_text("mode: observe")
    config = HeadroomConfig(mode="observe")
    for value in (path, str(path), {"mode": "Observe", "host": None}, config):
        assert HeadroomConfig.coerce(value) == config
    assert HeadroomConfig.coerce(None) == HeadroomConfig()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (7, "config: 7 is not usable"),
        ({"host": {"limit": 16}}, "host.limit: 16 has no unit; write 16GiB"),
        ({"host": {"limit": 0}}, "lets no trial run"),
        ({"gpu": {"reserve": "100%"}}, "gpu.reserve: '100%' leaves no room"),
        ({"gpu": {"hint": "10%"}}, "is a share"),
        ({"host": {"Limt": None}}, "did you mean limit?"),
        ({"host": {"version": 1}}, "move it to the top level"),
        ({"limit": "2GiB"}, "indent it under host or gpu"),
        ({"host": {3: 4}}, "the settings here are limit, reserve, hint"),
        ({"self": 1}, "self: unknown setting"),
        ({"host": "2GiB"}, "host: '2GiB' is not a section"),
        ({"mode": False}, "write enforce or observe"),
        ({"version": True}, "not a format version"),
        ({"warm_start": ""}, "not a path or URI"),
        *[({"wait_timeout": bad}, "90s, 30m or 2h") for bad in (0, -1, True, "1:30", "5ms", "inf")],
    ],
)
def test_a_bad_value_gets_its_name_and_a_remedy(value, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        HeadroomConfig.coerce(value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_newer_format_is_the_only_complaint():
    with pytest.raises(ConfigError, match="upgrade tune-headroom") as caught:
        HeadroomConfig(version=2, future_setting=1)
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize("value", [5400, "5400", "90m", "1.5H", "1h 30min", timedelta(minutes=90)])
def test_durations(value):
    assert HeadroomConfig(wait_timeout=value).wait_timeout == 5400


def test_hints():
    assert PoolSettings().hint_bytes({}) is None
    assert PoolSettings(hint="1GiB").hint_bytes({}) == GiB
    by_config = PoolSettings(hint=peak_of)
    for peak, expected in [("3MiB", 3 * MiB), (5000, 5000), (2.5 * GiB, 2560 * MiB), (None, None)]:
        assert by_config.hint_bytes({"peak": peak}) == expected
    for peak in (2.5, "10%", -GiB, float("nan"), float("inf")):
        with pytest.raises(ConfigError, match="hint: the function returned"):
            by_config.hint_bytes({"peak": peak})


def test_the_manual_lists_every_setting_and_its_example_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
    table = manual.split("## Every setting")[1].split("\n## ")[0]
    listed = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    assert sorted(listed) == sorted([*HeadroomConfig.model_fields, *PoolSettings.model_fields])
    example = tmp_path / "headroom.yaml"
    example.write_text(manual.split("```yaml")[1].split("```")[0])
    assert HeadroomConfig.from_yaml(example).host.limit == Size(24 * GiB)


@pytest.mark.parametrize(
    ("text", "on"), [("off", False), ("No", False), ("false", False), ("ON", True), ("", True)]
)
def test_a_switch_is_read_as_people_write_it(tmp_path, text, on):
    (tmp_path / "headroom.yaml").write_text(f"fork: {text}")
    assert HeadroomConfig.from_yaml(tmp_path / "headroom.yaml").fork is on


def test_a_switch_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(ConfigError, match=r"fork: .*maybe.* is neither on nor off"):
        HeadroomConfig(fork="maybe")
