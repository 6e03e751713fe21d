"""The driver that chaos is visited on. It begins the sweep in its folder, or restores it."""

import json
import random
import signal
import sys
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

from integration import trainables
from integration.contract_trainables import checkpoint_of, saved_step
from integration.lab import BetweenSteps, Lab
from tune_headroom import MemoryAwareScheduler

STEPS = 6


def train(config):
    """Half of the trials grow to their last step, and half of each kind save checkpoints."""
    trainables.log(config, "start")
    blocks, held = [], 0
    for step, metrics in trainables.steps(config, saved_step() + 1 if config["saves"] else 1):
        wanted = config["mib"] * (step if config["grows"] else STEPS) // STEPS
        blocks.append(trainables.touch(wanted - held))
        held = wanted
        with checkpoint_of(step) as checkpoint:
            tune.report(metrics, checkpoint=checkpoint if config["saves"] else None)


class Witness(FIFOScheduler):
    """Logs each result that a user's scheduler would judge."""

    def on_trial_result(self, tune_controller, trial, result):
        with Path(trial.config["log"]).open("a") as file:
            record = {"event": "judged", "trial": trial.trial_id, "step": result["step"]}
            file.write(json.dumps(record) + "\n")
        return self.CONTINUE


def main(address, folder, seed, trials):
    # Tune listens for this only while it runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    ray.init(address=address, log_to_driver=False)
    lab, rng = Lab(Path(folder)), random.Random(seed)
    if tune.Tuner.can_restore(str(lab.experiment)):
        tuner = tune.Tuner.restore(str(lab.experiment), train)
    else:
        sizes = [rng.randint(50, 700) for _ in range(int(trials) // 4)]
        space = {"mib": sizes, "grows": [False, True], "saves": [False, True]}
        space = {name: tune.grid_search(values) for name, values in space.items()}
        options = {"scheduler": MemoryAwareScheduler(Witness()), "reuse_actors": rng.random() < 0.5}
        tuner = lab.tuner(train, {**space, "steps": STEPS, "seconds": 0.2}, **options)
    tuner._local_tuner._run_config.callbacks = [BetweenSteps(lambda: lab.signal("running"))]
    results = tuner.fit()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    (lab.folder / "running").unlink(missing_ok=True)
    ends = [
        {
            "trial": result.metrics.get("trial_id"),
            "step": result.metrics.get("step"),
            "error": repr(result.error) if result.error else None,
        }
        for result in results
    ]
    (lab.folder / "ends.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
