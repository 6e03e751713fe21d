"""Trainables with the habits of real ones. Their reports depend on their seed alone."""

import json
import multiprocessing
import random
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import filelock
from ray import tune

from integration import trainables
from integration.contract_trainables import checkpoint_of, saved_step

LARGEST_MIB = 480
STEPS = 6
SHM_PREFIX = "habit-"
_TIMEOUT_S = 3
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Habits:
    mib: int
    shares: tuple[float, ...]
    lock: str | None
    waits_on: str | None
    saves: str | None
    every: int
    counts: str | None
    makes_folder: bool
    fails_at: int | None

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        rising = tuple((step + 1) / STEPS for step in range(STEPS))
        saves = rng.choice([None, "tune", "tune", "never loads", "own file"])
        return cls(
            mib=rng.randint(LARGEST_MIB // 3, LARGEST_MIB),
            shares=rng.choice([rising, rising, (0.2, 0.2, 0.2, 1, 1, 1), (0.3, 1, 0.3, 0.3, 1, 1)]),
            lock=rng.choice([None, None, "FileLock", "SoftFileLock"]),
            waits_on=rng.choice([None, "subprocess", "pool"]),
            saves=saves,
            every=rng.choice([1, 3]),
            # Nothing else could show where it takes up from a file of its own.
            counts=rng.choice(["epoch", "training_iteration", *[None] * (saves != "own file")]),
            makes_folder=saves is None and rng.random() < 0.6,
            fails_at=rng.randint(2, STEPS) if rng.random() < 0.1 else None,
        )


class Training(ExitStack):
    def __init__(self, config, trial=None):
        super().__init__()
        self.seed, self.habits = config["seed"], Habits.of(config["seed"])
        self.own_file = Path(config["log"]).with_name(f"{self.seed}.last")
        self._blocks = []
        lock = self.habits.lock
        self._lock = lock and getattr(filelock, lock)(Path(config["log"]).with_name(lock))
        self.callback(self._unlock)
        self.callback(self._blocks.clear)
        trainables.log(config, "start", trial)
        if self.habits.makes_folder:
            Path("plots").mkdir()

    def step(self, step):
        habits = self.habits
        if self._lock and step == 2:
            self._lock.acquire()
        wanted = round(habits.mib * habits.shares[step - 1] / 10)
        del self._blocks[wanted:]
        with self._helper():
            while len(self._blocks) < wanted:
                self._blocks.append(trainables.touch(10))
                time.sleep(0.01)
            trainables.work(0.15)
        if step == 3:
            self._unlock()
        if step == habits.fails_at:
            raise ValueError(f"seed {self.seed} diverged")
        count = {habits.counts: step - 1} if habits.counts else {}
        return {"loss": random.Random(f"{self.seed}/{step}").random(), **count}

    def _unlock(self):
        if self._lock:
            self._lock.release(force=True)

    def _helper(self):
        """Starts something beside the step, and waits for it with a time limit afterwards."""
        with ExitStack() as stack:
            if self.habits.waits_on == "subprocess":
                stack.callback(subprocess.run, ["sleep", "0.1"], timeout=_TIMEOUT_S, check=True)
            elif self.habits.waits_on == "pool":
                name = f"{SHM_PREFIX}{random.SystemRandom().getrandbits(64):x}"
                shared = SharedMemory(name, create=True, size=2**20)
                stack.callback(shared.unlink)
                stack.callback(shared.close)
                pool = stack.enter_context(ProcessPoolExecutor(1, _FORK))
                stack.callback(pool.submit(trainables.work, 0.2).result, _TIMEOUT_S)
            return stack.pop_all()


def as_function(config):
    with Training(config) as training:
        habits, own_file = training.habits, training.own_file
        done = saved_step() if habits.saves == "tune" else 0
        if own_file.exists():
            done = json.loads(own_file.read_text())
        for step in range(done + 1, STEPS + 1):
            metrics, due = training.step(step), step % habits.every == 0
            with checkpoint_of(step) as checkpoint:
                attached = due and habits.saves in ("tune", "never loads")
                tune.report(metrics, checkpoint=checkpoint if attached else None)
            if due and habits.saves == "own file":
                own_file.with_suffix(".new").write_text(json.dumps(step))
                own_file.with_suffix(".new").replace(own_file)


class AsClass(tune.Trainable):
    def setup(self, config):
        self.training = Training(config, self.trial_id)

    def step(self):
        try:
            metrics = self.training.step(self.iteration + 1)
        except ValueError:
            self.cleanup()
            raise
        return {**metrics, "done": self.iteration + 1 == STEPS}

    def save_checkpoint(self, folder):
        return {"step": self.iteration}

    def load_checkpoint(self, checkpoint):
        pass

    def cleanup(self):
        self.training.close()
