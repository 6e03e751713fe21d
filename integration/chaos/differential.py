"""Runs the same trainables under stock Tune with a safe cap, and under us with scarce memory."""

import random
from collections import Counter
from pathlib import Path

from ray import tune

from integration import logs
from integration.chaos import habits
from integration.lab import Lab, wait_until
from tune_headroom import MemoryAwareScheduler

_SAFE_CAP = 2
_LIMIT = {"host": {"limit": f"{habits.LARGEST_MIB * 3 // 2}MiB"}}
"""Stock Tune has the whole machine, so its cap is safe."""
_TRIALS_PER_SWEEP = 10
_HANG_S = 280
_REMEDIES = ("hold", "turn", "pause", "evict", "rerun")


def compare(folder, seed, trials):
    """Raises at the first difference. Gives a tally of what it took."""
    tally = Counter()
    for first in range(0, trials, _TRIALS_PER_SWEEP):
        rng = random.Random(f"{seed}/{first}")
        trainable = rng.choice([habits.as_function] * 3 + [habits.AsClass])
        reuse = trainable is habits.as_function and rng.random() < 0.5
        seeds = [rng.getrandbits(32) for _ in range(min(_TRIALS_PER_SWEEP, trials - first))]
        stock, ours = (_lab(folder / f"{first}-{name}") for name in ("stock", "ours"))
        expected = _outcome(stock, trainable, seeds, reuse, max_concurrent_trials=_SAFE_CAP)
        found = _outcome(
            ours, trainable, seeds, reuse, scheduler=MemoryAwareScheduler(config=_LIMIT)
        )
        for key, value in expected.items():
            assert found[key] == value, f"{key} in {ours.folder}: {found[key]}, and not {value}"
        wait_until(lambda: not any(Path("/dev/shm").glob(f"{habits.SHM_PREFIX}*")), seconds=10)
        tally.update({remedy: len(ours.journal(remedy)) for remedy in _REMEDIES}, trials=len(seeds))
        tally["errors"] += sum(bool(expected[seed, "error"]) for seed in seeds)
    return tally


def _lab(folder):
    folder.mkdir()
    return Lab(folder)


def _outcome(lab, trainable, seeds, reuse, **options):
    heard = logs.Heard()
    results = lab.fit(
        trainable,
        {"seed": tune.grid_search(seeds)},
        reuse_actors=reuse,
        time_budget_s=_HANG_S,
        run={"callbacks": [heard]},
        **options,
    )
    outcome = {}
    for seed, result in zip(seeds, results, strict=True):
        names = ("training_iteration", "epoch", "loss")
        outcome[seed, "error"] = result.error and str(result.error).strip().splitlines()[-1]
        outcome[seed, "result.json"] = [logs.in_json(result, name) for name in names]
        outcome[seed, "progress.csv"] = logs.in_csv(result, "loss")
        outcome[seed, "TensorBoard"] = logs.in_tensorboard(result, "loss")
        outcome[seed, "final metrics"] = [result.metrics.get(name) for name in names]
        outcome[seed, "callbacks"] = {
            r["loss"] for r in heard.results if r["config"]["seed"] == seed
        }
    for scope in ("last", "all"):
        outcome["best", scope] = results.get_best_result(scope=scope).config["seed"]
    return outcome
