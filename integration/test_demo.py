"""`tune-headroom demo`, from a wheel's contents and away from the checkout."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tune_headroom.demo import TRIALS
from tune_headroom.journal.history import History
from tune_headroom.report.page import FILE_NAME
from tune_headroom.units import GiB, MiB

ROOT = Path(__file__).parent.parent


def test_the_demo_runs_from_a_wheel(no_cluster, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(tmp_path / "site")
    output = subprocess.check_output(
        [sys.executable, "-c", "from tune_headroom.cli import main; main()", "demo", "--storage=."],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    print(output)
    assert str(tmp_path / "site/tune_headroom/demo/headroom.yaml") in output
    assert re.search(r"\d+ waited for memory", output)
    assert f"{TRIALS} trials in" in output
    assert len(re.findall(r"^ *\d+ .* (complete|stopped early) .*B", output, re.M)) == TRIALS
    assert "limit 1.50 GiB" in output
    assert len(output.splitlines()) < 40
    assert float(re.search(r"Best config: .*\(accuracy (.*)\)", output)[1]) > 0.9

    (folder,) = tmp_path.glob("headroom-demo-*")
    assert (folder / FILE_NAME).as_uri() in output
    assert (folder / FILE_NAME).exists()
    history = History.read(folder)
    assert history.pools[0].fullest().peak <= 1.5 * GiB
    for trial in history.trials.values():
        features = trial.settings["rows"] * trial.settings["features"] * 4
        assert trial.peaks["host"] > features + 50 * MiB
