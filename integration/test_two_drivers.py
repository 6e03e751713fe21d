"""A second driver on the same node: one that shares it, and one that is killed."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import ray

from integration import trainables
from integration.lab import Lab, agents, finished, fork_servers, wait_until
from integration.test_guard import hold_the_second
from tune_headroom import MemoryAwareScheduler

TRIALS = 10


def sweep(lab, mib):
    space = {"mib": mib, "seconds": 0.2}
    return lab.fit(trainables.steady, space, num_samples=TRIALS, scheduler=MemoryAwareScheduler())


def main(address, folder, mib):
    ray.init(address=address)
    lab = Lab(Path(folder))
    if not mib:
        hold_the_second(lab)
    lab.signal("connected")
    trainables.wait_for({"log": lab.log}, "go")
    sys.exit(finished(sweep(lab, mib)) != TRIALS)


@contextmanager
def other_driver(folder, mib=0):
    folder.mkdir()
    arguments = json.dumps([ray.get_runtime_context().gcs_address, str(folder), mib])
    code = f"import integration.test_two_drivers as test; test.main(*{arguments})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield process, Lab(folder)
        finally:
            process.kill()


@pytest.mark.slow
def test_two_sweeps_share_one_kill_line_and_take_turns_to_the_end(lab, clusters):
    """Either alone would fill the room, and Ray has CPUs for all of both."""
    clusters.start(cpus=16, room=3000)
    with other_driver(lab.folder / "other", mib=500) as (driver, other):
        wait_until((other.folder / "connected").exists)
        other.signal("go")
        assert finished(sweep(lab, 500)) == TRIALS
        assert driver.wait(120) == 0
    assert "memory" not in {end["outcome"] for each in (lab, other) for end in each.journal("end")}
    starts = [[start["at"] for start in each.events("start")] for each in (lab, other)]
    # From when the later one begins until either has started its last trial.
    since, until = max(map(min, starts)), min(map(max, starts))
    turns = [sum(since <= at <= until for at in times) for times in starts]
    assert min(turns) >= max(3, max(turns) / 2)


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_a_killed_driver_leaves_nothing_suspended_and_nothing_running(lab, forks):
    with other_driver(lab.folder / "other") as (driver, other):
        wait_until(other.stopped_processes)
        assert agents()
        assert bool(fork_servers()) == forks
        driver.kill()
        wait_until(lambda: not (other.stopped_processes() or agents() or fork_servers()))
