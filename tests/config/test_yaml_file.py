import pytest

from tune_headroom.config import ConfigError, HeadroomConfig
from tune_headroom.units import MiB

ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "headroom.yaml").write_bytes(text.encode(encoding))
        return HeadroomConfig.from_yaml(tmp_path / "headroom.yaml")

    return load


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "host:\ngpu: {}", "host: {limit: ~}"])
def test_empty_means_the_defaults(load, text):
    assert load(text) == HeadroomConfig()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(load, encoding):
    assert load("host:\r\n  limit: 2GiB\r\n", encoding) == HeadroomConfig(host={"limit": "2g"})


def test_sections_may_share_settings(load):
    config = load("host: &pool {limit: 0.5, reserve: 1g}\ngpu:\n  limit: 90%\n  <<: *pool")
    assert config.gpu == HeadroomConfig(gpu={"limit": "90%", "reserve": "1GiB"}).gpu


def test_warm_start_is_relative_to_the_file(load, tmp_path):
    assert load("warm_start: 2026-01-02").warm_start == str(tmp_path / "2026-01-02")
    assert load("warm_start: ../old").warm_start == str(tmp_path.parent / "old")
    assert load("warm_start: ./off").warm_start == str(tmp_path / "off")
    assert [load(f"warm_start: {text}").warm_start for text in ("Off", "true", "")] == [0, 1, 1]
    assert load("warm_start: s3://bucket/old").warm_start == "s3://bucket/old"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host:\n\n  limit: 16", ", line 3: host.limit: '16' has no unit; write 16GiB"),
        ("gpu:\n  limit: 150%", ", line 2: gpu.limit: '150%' is more than the whole"),
        ("host:\n  limt: 2g", ", line 2: host.limt: unknown setting, given '2g'; did you mean"),
        (
            "host:\n  limit: 2g\n  limit: 3g",
            ", line 3: host.limit: is repeated, first set on line 2",
        ),
        ("host:\n  limit:2g", ", line 1: host: 'limit:2g' is not a section"),
        ("mode: off", ", line 1: mode: 'off' is not a mode"),
        ('"\\e[2J": 1', ", line 1: '\\x1b[2J': unknown setting"),
        ("- host", ", line 1: ['host'] is not a set of settings"),
        ("host:\n\tlimit: 2g", ", line 2: is not valid YAML"),
        ("mode: observe\n---\nmode: enforce", ", line 2: is not valid YAML"),
        ("host: *missing", ", line 1: is not valid YAML"),
        ("host: {<<: 3}", ", line 1: host: `<<` merges a section"),
        ("mode: !!python/name:os.getcwd", ", line 1: mode: the tag"),
        ("%YAML 1.9\n---\n", ": is not valid YAML"),
        ('warm_start: "\\U99999999"', ": is not valid YAML"),
        ('warm_start: "a\\0b"', ", line 1: warm_start: "),
        ("\0", ": is not text"),
        ("host: &loop {limit: *loop}", ", line 1: holds over 200"),
        pytest.param(ALIAS_BOMB, ", line 3: holds over 200", id="alias bomb"),
        pytest.param("- " * 5000, ", line 1: holds over 200", id="deep nesting"),
        pytest.param("#" * (MiB + 1), ": is over 1 MiB", id="too long"),
    ],
)
def test_an_error_gives_the_file_and_line(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith(f"{tmp_path / 'headroom.yaml'}{message}")


def test_all_bad_values_are_reported_in_the_order_of_the_file(load):
    with pytest.raises(ConfigError) as caught:
        load("gpu: {limit: -1g}\nhost: {hint: x}\nmode: y")
    assert [problem.line for problem in caught.value.problems] == [1, 2, 3]
