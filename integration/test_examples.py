"""The scripts in examples/, run as a user would, with more CPUs than memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tune_headroom import journal
from tune_headroom.units import MiB

EXAMPLES = Path(__file__).parent.parent / "examples"

# The limit in MiB, the number of trials, and what the largest config must be charged at least.
RUNS = {
    "xgboost_optuna": (400, 6, 30),
    "nevergrad_run": (500, 6, 90),
    "lightning_asha_optuna": (620, 3, 30),
    "transformers_search": (620, 3, 30),
    "ray_train": (2000, 1, 700),
}
IN_CI = ("xgboost_optuna", "lightning_asha_optuna")


def test_every_example_is_run():
    assert {script.stem for script in EXAMPLES.glob("*.py")} == set(RUNS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in RUNS]
)
def test_example_finishes_under_scarce_memory(cluster, name):
    run_and_check(name, *RUNS[name])


@pytest.mark.slow
def test_ray_train_trials_take_turns_beside_the_detached_actors_that_they_leave(cluster):
    run_and_check("ray_train", 2000, 2, 700)


def run_and_check(name, limit, trials, least):
    results = Path.home() / "ray_results"
    earlier = set(results.glob("*/headroom-*.jsonl"))
    script = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", f"{limit}MiB", str(trials)],
        env={
            **os.environ,
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert script.returncode == 0, script.stdout[-2000:] + script.stderr[-4000:]
    assert "Best config: {" in script.stdout

    [path] = set(results.glob("*/headroom-*.jsonl")) - earlier
    events = {"finish": [], "end": [], "wait": [], "hold": [], "too_large": [], "summary": []}
    for record in journal.read(str(path)):
        events.get(record["event"], []).append(record)
    peaks = [end["peaks"].get("host", 0) // MiB for end in events["end"]]
    print(name, peaks, *events["summary"][0]["lines"])
    assert [record["status"] for record in events["finish"]] == ["TERMINATED"] * trials
    assert not events["too_large"]
    assert events["wait"] or events["hold"] or trials == 1
    assert least < max(peaks) < limit
