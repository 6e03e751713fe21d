"""Visits seeded faults on sweeps on real Ray, and checks what must hold all the same."""

import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import ray

from integration.chaos.driver import STEPS
from integration.lab import Lab, agents, fork_servers, wait_until

ROOM_MIB = 2200
_WEIGHTS = {"outsider": 7, "agent killed": 5, "fork server killed": 1, "stall": 4, "interrupt": 2}
_HANG_S = 120
_LONGEST_SUSPENSION_S = 30
_OUTSIDER = (
    "import sys, time; block = b'x' * (int(sys.argv[1]) << 20); time.sleep(int(sys.argv[2]))"
)


class Storm:
    """Needs a cluster whose kill line is `ROOM_MIB` above idle."""

    def __init__(self, seed, faults, *, forks=True):
        self.tally = Counter()
        self._seed, self._rng = seed, random.Random(seed)
        weights = {kind: n for kind, n in _WEIGHTS.items() if forks or kind != "fork server killed"}
        kinds = [kind for kind, weight in weights.items() for _ in range(weight)]
        self._to_come = [*weights, *self._rng.choices(kinds, k=faults)][:faults]
        self._rng.shuffle(self._to_come)
        self._outsider = self._driver = self._lab = None
        self._stopped_since = {}
        self._progress = (0, time.monotonic())

    def run(self, folder, trials):
        try:
            while self._to_come:
                number = self.tally["sweeps"]
                (folder / str(number)).mkdir()
                self._lab = Lab(folder / str(number))
                self._sweep(f"{self._seed}/{number}", trials)
        finally:
            for process in filter(None, (self._outsider, self._driver)):
                process.kill()
                process.wait()
        return self.tally

    def _sweep(self, seed, trials):
        lab, ends, interrupted = self._lab, [], True
        address = ray.get_runtime_context().gcs_address
        command = [sys.executable, "-m", "integration.chaos.driver", address, lab.folder, seed]
        while interrupted:
            (lab.folder / "running").unlink(missing_ok=True)
            with (lab.folder / "driver.log").open("a") as log:
                self._driver = subprocess.Popen([*command, str(trials)], stdout=log, stderr=log)
            interrupted = self._harass()
            assert self._driver.returncode == 0, f"the driver failed: see {lab.folder}/driver.log"
            wait_until(lambda: not (lab.stopped_processes() or agents() or fork_servers()))
            ends = json.loads((lab.folder / "ends.json").read_text())
            assert not [end for end in ends if end["error"]], f"a trial was lost in {lab.folder}"
        assert [end["step"] for end in ends] == [STEPS] * trials, f"cut short in {lab.folder}"
        judged = Counter((record["trial"], record["step"]) for record in lab.events("judged"))
        once_each = Counter((end["trial"], n + 1) for end in ends for n in range(STEPS))
        assert judged == once_each, f"doubled {judged - once_each}, missed {once_each - judged}"
        self.tally.update(sweeps=1, trials=trials, results=judged.total())
        self.tally.update(requeues=len(lab.journal("requeue")), holds=len(lab.journal("hold")))

    def _harass(self):
        """Until the driver exits. Tells if it was interrupted."""
        due, interrupted = time.monotonic(), False
        while self._driver.poll() is None:
            time.sleep(0.1)
            self._check_for_hangs()
            running = (self._lab.folder / "running").exists() and not interrupted
            if not running:
                due = time.monotonic() + 2
            elif self._to_come and time.monotonic() >= due and self._inflict(self._to_come[-1]):
                kind = self._to_come.pop()
                self.tally[kind] += 1
                interrupted = kind == "interrupt"
                due = time.monotonic() + self._rng.uniform(0.1, 1.5)
        return interrupted

    def _inflict(self, kind):
        """False if its target is not there just now."""
        if kind == "outsider":
            # One at a time, so that all of them together stay bounded.
            if self._outsider is not None and self._outsider.poll() is None:
                return False
            size, seconds = self._rng.randint(200, ROOM_MIB * 2 // 3), self._rng.randint(0, 2)
            self._outsider = subprocess.Popen(
                [sys.executable, "-c", _OUTSIDER, f"{size}", f"{seconds}"]
            )
        elif kind == "stall":
            self._driver.send_signal(signal.SIGSTOP)
            time.sleep(self._rng.uniform(0.5, 3))
            self._driver.send_signal(signal.SIGCONT)
        elif kind == "interrupt":
            self._driver.send_signal(signal.SIGINT)
        else:
            for target in agents() if kind == "agent killed" else fork_servers():
                with suppress(psutil.NoSuchProcess):
                    target.kill()
                    if kind == "fork server killed":
                        # If it was still importing, Ray waits a minute for the worker that it was.
                        self._progress = (self._progress[0], time.monotonic())
                    return True
            return False
        return True

    def _check_for_hangs(self):
        now, size = time.monotonic(), self._lab.log.stat().st_size
        if size != self._progress[0]:
            self._progress = (size, now)
        assert now - self._progress[1] < _HANG_S, f"nothing moves in {self._lab.folder}"
        stopped = self._lab.stopped_processes()
        self._stopped_since = {pid: self._stopped_since.get(pid, now) for pid in stopped}
        assert now - min(self._stopped_since.values(), default=now) < _LONGEST_SUSPENSION_S
