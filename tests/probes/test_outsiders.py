from types import SimpleNamespace

import psutil
import pytest

from tests.puppet import about, end, linux_only, spawn_fixture  # noqa: F401
from tune_headroom.probes import footprint, outsiders
from tune_headroom.probes.outsiders import PEAK_WINDOW, Outsiders, is_ray_overhead
from tune_headroom.units import MiB

pytestmark = linux_only


@pytest.fixture(autouse=True)
def only_our_processes(monkeypatch):
    """Whatever else runs on the machine must not push the puppets off the list."""
    ours = psutil.Process()
    monkeypatch.setattr(
        outsiders,
        "psutil",
        SimpleNamespace(pids=lambda: [child.pid for child in ours.children(recursive=True)]),
    )


@pytest.fixture
def job(spawn):
    puppet = spawn()
    puppet.run("data = private(40)")
    return puppet


@pytest.mark.parametrize("has_procfs", [True, False])
def test_large_processes_are_listed_until_they_exit(job, spawn, monkeypatch, has_procfs):
    monkeypatch.setattr(footprint, "HAS_PROCFS", has_procfs)
    spawn()
    watcher = Outsiders()
    [holder] = watcher.scan(0, set())
    assert holder.pid == job.pid
    assert 40 * MiB <= holder.used == holder.recent_peak < 60 * MiB
    end(job.process)
    assert watcher.scan(1, set()) == []


def test_a_peak_is_remembered_for_hours_even_if_the_job_is_now_small(job):
    watcher = Outsiders()
    [before] = watcher.scan(0, set())
    job.run("data.close()")
    [after] = watcher.scan(3 * 3600, set())
    assert before.used - after.used == about(40)
    assert after.recent_peak == before.used
    assert watcher.scan(PEAK_WINDOW + 1, set()) == []


def test_a_peak_from_before_we_watched_is_left_out(job):
    job.run("private(32).close()")
    [holder] = Outsiders().scan(0, set())
    assert holder.recent_peak == about(44)


def test_forks_are_one_holder(job):
    job.start("fork()")
    job.start("fork()")
    [holder] = Outsiders().scan(0, set())
    assert holder.pid == job.pid
    assert holder.recent_peak == about(46)


def test_an_excluded_process_is_dropped_with_its_peak(job):
    watcher = Outsiders()
    assert watcher.scan(0, set())
    assert watcher.scan(1, {job.pid}) == []


def test_only_the_largest_are_listed(job, spawn, monkeypatch):
    monkeypatch.setattr(outsiders, "MOST_REPORTED", 1)
    larger = spawn()
    larger.run("data = private(56)")
    assert [holder.pid for holder in Outsiders().scan(0, set())] == [larger.pid]


def test_names_are_printable(job):
    job.run(r"open('/proc/self/comm', 'wb', buffering=0).write(b'a) \x1b[2J\nb\xff')")
    [holder] = Outsiders().scan(0, set())
    assert holder.name == "a) [2Jb"


def test_a_ray_worker_is_an_outsider_only_while_it_has_a_task(job, monkeypatch):
    title = ["ray::train"]
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: title)
    monkeypatch.setattr(psutil.Process, "name", lambda _: title[0])
    watcher = Outsiders()
    assert [holder.name for holder in watcher.scan(0, set())] == ["ray::train"]
    title[0] = "ray::IDLE"
    assert watcher.scan(1, set()) == []


@pytest.mark.parametrize(
    ("command", "overhead"),
    [
        ("/lib/ray/core/src/ray/raylet/raylet --node_id=1", True),
        (r"C:\lib\ray\core\src\ray\gcs\gcs_server.exe", True),
        ("python -u /lib/ray/_private/log_monitor.py", True),
        ("python /lib/ray/_private/workers/default_worker.py", True),
        (r"python.exe -u C:\lib\ray\dashboard\agent.py", True),
        ("ray::IDLE_SpillWorker", True),
        ("ray::DashboardAgent", True),
        ("ray::Trainer.fit", False),
        ("python monitor.py", False),
        ("python /home/ray/train.py", False),
        ("", False),
    ],
)
def test_rays_own_processes_are_recognised(command, overhead):
    assert is_ray_overhead(command.split()) is overhead
