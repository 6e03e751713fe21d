"""Runs a sweep, and tells what really happened from the trainables' own log."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
from ray import tune

from tune_headroom import journal

CHATTY = {"verbose": None}
"""Tune's default, at which its reporters read each result too."""


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log.jsonl"
        self.log.touch()
        self.experiment = folder / "sweep"

    def tuner(self, trainable, space, *, run=None, **options):
        options = {"metric": "loss", "mode": "min", **options}
        run = {"storage_path": str(self.folder), "name": "sweep", "verbose": 0, **(run or {})}
        return tune.Tuner(
            trainable,
            param_space={**space, "log": str(self.log)},
            tune_config=tune.TuneConfig(**options),
            run_config=tune.RunConfig(**run),
        )

    def fit(self, trainable, space, **options):
        return self.tuner(trainable, space, **options).fit()

    def events(self, event):
        records = map(json.loads, self.log.read_text().splitlines())
        return [record for record in records if record["event"] == event]

    def signal(self, name):
        self.log.with_name(name).touch()

    def journal(self, event):
        if not any(self.experiment.glob("headroom-*.jsonl")):
            return []
        return [record for record in journal.read(str(self.experiment)) if record["event"] == event]

    @property
    def repeated_steps(self):
        counts = Counter((record["trial"], record["step"]) for record in self.events("step"))
        return sum(counts.values()) - len(counts)

    @property
    def most_at_once(self):
        began = {(record["trial"], record["pid"]): record["at"] for record in self.events("start")}
        ended = {(record["trial"], record["pid"]): record["at"] for record in self.events("step")}
        spans = [(began[attempt], end) for attempt, end in ended.items()]
        return max(sum(start <= now < end for start, end in spans) for now, _ in spans)

    def stopped_processes(self):
        """Those among the trials' processes that are suspended."""
        pids = {record["pid"] for record in self.events("start")}
        return [
            process.pid
            for process in psutil.process_iter(["status"])
            if process.pid in pids and process.info["status"] == psutil.STATUS_STOPPED
        ]


def _descendants_named(text):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(text in word for word in process.cmdline()[:2]):
                found.append(process)
    return found


def agents():
    """Those on the raylets that this process started, like the fork servers below."""
    return _descendants_named("ray::HeadroomAgent")


def fork_servers():
    named = _descendants_named("forkserver/server.py")
    return [process for process in named if process.parent() not in named]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)


def finished(results, steps=4):
    """How many trials ran to their last step without an error."""
    return sum(not r.error and r.metrics.get("training_iteration") == steps for r in results)


@contextmanager
def when(condition, action):
    """Does `action` in the background as soon as `condition` holds, which it must come to."""
    over, happened = threading.Event(), threading.Event()

    def wait():
        while not over.wait(0.05):
            if condition():
                happened.set()
                action()
                return

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    assert happened.is_set()


class BetweenSteps(tune.Callback):
    """Acts on the driver's own thread. A raylet dies with the thread that started it."""

    def __init__(self, action):
        self.action = action

    def on_step_end(self, **info):
        self.action()

    def __reduce__(self):
        return tune.Callback, ()


def outsider(mib, seconds):
    """Another program, which holds memory for a while."""
    code = f"import time; block = b'x' * ({mib} << 20); print(flush=True); time.sleep({seconds})"
    process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
    with process.stdout:
        process.stdout.readline()
    return process
