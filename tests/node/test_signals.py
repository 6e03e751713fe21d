import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.puppet import end, has_exited, linux_only, spawn_fixture, wait_until  # noqa: F401
from tune_headroom.node import watchdog
from tune_headroom.node.signals import Suspender, kill, terminate

pytestmark = linux_only


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def stop(process):
    process.suspend()
    wait_until(lambda: is_stopped(process))


@pytest.fixture
def suspender():
    suspender = Suspender()
    yield suspender
    suspender.close()


@pytest.fixture
def trial(spawn):
    return spawn().process


@pytest.fixture
def owner(spawn, trial):
    """Another process, which has suspended the trial."""
    owner = spawn()
    source = str(Path(watchdog.__file__).parents[2])
    owner.run(f"sys.path[:] = {[source, *sys.path]!r}; import psutil")
    owner.run("from tune_headroom.node.signals import Suspender; suspender = Suspender()")
    owner.run(f"suspender.suspend('trial', [psutil.Process({trial.pid})], 0)")
    wait_until(lambda: is_stopped(trial))
    return owner


def test_keys_are_suspended_and_resumed_separately(suspender, spawn):
    first, late, other = (spawn().process for _ in range(3))
    assert suspender.suspend("a", [first], now=1)
    suspender.suspend("a", [first, late], now=2)
    suspender.suspend("b", [other], now=3)
    wait_until(lambda: all(map(is_stopped, (first, late, other))))
    assert suspender.suspended_since("a") == 1
    suspender.resume("a")
    assert [is_stopped(process) for process in (first, late, other)] == [False, False, True]
    assert (suspender.suspended_since("a"), suspender.suspended_since("b")) == (None, 3)


def test_closing_resumes_and_ends_the_watchdog(suspender, trial):
    dog = psutil.Process(suspender.watchdog_pid)
    suspender.suspend("trial", [trial], now=0)
    wait_until(lambda: is_stopped(trial))
    suspender.close()
    assert not is_stopped(trial)
    wait_until(lambda: has_exited(dog))
    assert not suspender.suspend("trial", [trial], now=1)


def test_the_watchdog_is_out_of_reach_of_rays_cleanup(suspender):
    assert psutil.Process(suspender.watchdog_pid).ppid() != os.getpid()
    assert os.getpgid(suspender.watchdog_pid) != os.getpgid(0)


def test_a_killed_owner_leaves_nothing_stopped(owner, trial):
    dog = owner.start("suspender.watchdog_pid")
    end(owner.process)
    wait_until(lambda: has_exited(dog))
    assert not is_stopped(trial)


def test_a_replacement_watchdog_knows_what_is_stopped(owner, trial):
    first = owner.start("suspender.watchdog_pid")
    end(first)
    wait_until(lambda: owner.run("result = suspender.watchdog_pid") not in ("None", str(first.pid)))
    assert is_stopped(trial)
    end(owner.process)
    wait_until(lambda: not is_stopped(trial))


def test_a_suspension_expires(trial):
    suspender = Suspender(longest=0.05)
    assert suspender.suspend("trial", [trial], now=0)
    wait_until(lambda: suspender.suspended_since("trial") is None)
    suspender.close()
    assert not is_stopped(trial)


def test_the_watchdog_acts_while_its_owner_is_frozen(owner, spawn):
    victim = spawn().process
    stop(victim)
    owner.run("hasty = Suspender(longest=0.2)")
    owner.run(f"hasty.suspend('trial', [psutil.Process({victim.pid})], 0)")
    stop(owner.process)
    wait_until(lambda: not is_stopped(victim))


def test_a_reused_pid_is_never_signalled(suspender, spawn, monkeypatch):
    puppet = spawn()
    monkeypatch.setattr(psutil.Process, "_get_ident", lambda self: (self.pid, -1.0))
    suspender.suspend("trial", [puppet.process], now=0)
    kill([puppet.process])
    terminate([puppet.process])
    monkeypatch.undo()
    assert puppet.run("result = 'running'") == "running"


@pytest.mark.parametrize("finish", [kill, terminate])
def test_stopped_and_dead_processes_can_be_ended(spawn, finish):
    dead, stopped = spawn(), spawn().process
    dead.close()
    stop(stopped)
    finish([dead.process, stopped])
    expected = signal.SIGKILL if finish is kill else signal.SIGTERM
    assert stopped.wait(timeout=20) == -expected


def test_a_watchdog_that_cannot_start_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(watchdog, "__file__", str(tmp_path / "missing.py"))
    with pytest.raises(OSError, match="exited as it started"):
        Suspender()


@pytest.mark.parametrize("has_procfs", [True, False])
def test_the_watchdog_resumes_only_the_process_it_was_told_of(trial, monkeypatch, has_procfs):
    monkeypatch.setattr(watchdog, "HAS_PROCFS", has_procfs)
    stop(trial)
    watchdog.resume(trial.pid, "an earlier process")
    assert is_stopped(trial)
    watchdog.resume(trial.pid, watchdog.identity(trial.pid))
    assert not is_stopped(trial)
