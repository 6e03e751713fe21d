import csv

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.replay_table import Run, main, ponder
from tests.estimate.families import mixed
from tune_headroom.units import GiB, MiB


@pytest.fixture
def table(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "runs.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["dim", "layer", "batch", "lr", "peak", "status"])
        for config, peak in (mixed(rng) for _ in range(30)):
            writer.writerow([*config.values(), min(peak, 1000), "ok" if peak < 1000 else "oom"])
    return path


def replay(table, *options):
    return CliRunner().invoke(main, [str(table), "--unit", "MiB", "--orders", "1", *options])


def test_ponder_follows_a_correlated_setting_or_else_the_largest():
    past = [Run({"up": x, "down": -x}, x * GiB, True) for x in (1.0, 2.0, 3.0)]
    assert ponder(past, {"up": 5.0, "down": 0.0}) == pytest.approx(5 * GiB + 128 * MiB)
    assert ponder(past, {"up": None, "down": 0.0}) == 3 * GiB + 128 * MiB


def test_a_table_is_replayed_and_judged(table):
    result = replay(table, "--value", "peak", "--failed-if", "status=oom")
    assert result.exit_code == 0
    assert "Config: ['dim', 'layer', 'batch', 'lr']" in result.output
    assert "learned, risk 0.02: target" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--value", "memory"], "has no column 'memory'"),
        (["--value", "status"], "Row 1: status must be a size"),
        (["--value", "peak", "--config", "dim,peak"], "'peak' is an outcome"),
        (["--value", "peak", "--failed-if", "status"], "takes COLUMN=TEXT"),
        (["--value", "peak", "--capacity", "10"], "below the largest peak"),
    ],
)
def test_bad_options_are_explained(table, options, message):
    result = replay(table, *options)
    assert result.exit_code != 0
    assert message in result.output
