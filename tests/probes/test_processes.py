import mmap
import os

import psutil
import pytest

from tests.puppet import about, end, linux_only, spawn_fixture, wait_until  # noqa: F401
from tune_headroom.probes import footprint
from tune_headroom.probes.processes import MARKER_VARIABLE, ProcessTrees, ancestors
from tune_headroom.units import MiB

pytestmark = linux_only

EXEC_AND_ORPHAN = "int(os.popen('sleep 60 >/dev/null & echo $!').read())"


@pytest.fixture(params=["procfs", "psutil"])
def either_platform(request, monkeypatch):
    monkeypatch.setattr(footprint, "HAS_PROCFS", request.param == "procfs")


@pytest.fixture
def marker(tmp_path):
    return str(tmp_path / "slot")


@pytest.fixture
def worker(spawn, marker):
    puppet = spawn()
    puppet.run(f"slot = mapped({marker!r}, 1); os.environ[{MARKER_VARIABLE!r}] = {marker!r}")
    return puppet


@pytest.fixture
def trees(worker, marker):
    trees = ProcessTrees()
    assert trees.adopt("trial", worker.pid, marker=marker)
    trees.refresh(0)
    return trees


def test_a_tree_grows_and_outlives_its_root(either_platform, trees, worker):
    idle = trees.footprint("trial")
    worker.run("data = private(24)")
    trees.refresh(0.1)
    assert trees.footprint("trial") - idle == about(24)

    loader = worker.start("fork()")
    trees.refresh(0.2)
    assert set(trees.members("trial")) == {worker.process, loader}
    assert trees.root_alive("trial")

    end(worker.process)
    trees.refresh(0.3)
    assert trees.pids("trial") == trees.all_pids() == {loader.pid}
    assert not trees.root_alive("trial")
    assert not trees.empty("trial")

    end(loader)
    trees.refresh(0.4)
    assert trees.empty("trial")
    assert trees.footprint("trial") == 0


def test_forks_and_orphans_cause_no_spike(trees, worker):
    idle = trees.footprint("trial")
    worker.run("data = private(32)")
    worker.start("fork()")
    worker.start("fork(orphan=True)")
    for now in (0.1, 0.2, 5):
        trees.refresh(now)
        assert len(trees.pids("trial")) == 3
        assert trees.footprint("trial") - idle == about(32)


def test_the_fork_of_another_program_is_not_the_workers(trees, worker):
    worker.start("int(os.popen('(sleep 60; :) >/dev/null & echo $!').read())")
    trees.refresh(0.1)
    assert len(trees.pids("trial")) > 1
    assert not trees.has_forks("trial")
    worker.start("fork()")
    trees.refresh(0.2)
    assert trees.has_forks("trial")


def test_threads_are_not_members(trees, worker):
    worker.run("import _thread; _thread.start_new_thread(time.sleep, (60,))")
    trees.refresh(0.1)
    assert trees.pids("trial") == {worker.pid}


def test_an_orphan_that_ran_exec_is_known_by_its_environment(either_platform, trees, worker):
    orphan = worker.start(EXEC_AND_ORPHAN)
    wait_until(lambda: orphan.cmdline()[:1] == ["sleep"])
    trees.refresh(0.1)
    assert orphan.pid in trees.pids("trial")


def test_adoption_finds_descendants_that_exist_already(worker, marker):
    child, orphan = worker.start("fork()"), worker.start("fork(orphan=True)")
    trees = ProcessTrees()
    trees.adopt("trial", worker.pid, marker=marker)
    assert trees.pids("trial") == {worker.pid, child.pid, orphan.pid}


def test_strangers_and_their_orphans_are_never_claimed(trees, worker, spawn, marker):
    stranger = spawn()
    stranger.run(f"slot = mapped({marker + '-2'!r}, 1)")
    stranger.start("fork(orphan=True)")
    stranger.start(EXEC_AND_ORPHAN)
    with open(marker, "r+b") as file, mmap.mmap(file.fileno(), 0):  # noqa: PTH123
        trees.refresh(0.1)
        trees.refresh(5)
    assert trees.all_pids() == {worker.pid}


def test_a_reused_worker_moves_to_its_new_trial(trees, worker, marker):
    trees.adopt("next", worker.pid, marker=marker)
    orphan = worker.start("fork(orphan=True)")
    trees.refresh(0.1)
    assert trees.empty("trial")
    assert not trees.root_alive("trial")
    trees.forget("trial")
    assert trees.pids("next") == trees.all_pids() == {worker.pid, orphan.pid}


def test_an_attached_process_brings_its_descendants_and_takes_them_away(trees, worker, spawn):
    idle = trees.footprint("trial")
    actor = spawn()
    assert trees.attach("trial", actor.pid)
    alone = trees.footprint("trial")
    actor.run("data = private(24)")
    helper = actor.start("fork()")
    trees.refresh(0.1)
    assert trees.pids("trial") == {worker.pid, actor.pid, helper.pid}
    assert trees.footprint("trial") - alone == about(24)
    trees.detach("trial", actor.pid)
    trees.refresh(0.2)
    assert trees.pids("trial") == {worker.pid}
    assert trees.footprint("trial") - idle == about(0)


def test_attach_takes_no_other_trials_worker(trees, worker, spawn, marker):
    trees.adopt("other", spawn().pid, marker=marker + "-2")
    assert not trees.attach("other", worker.pid)
    assert not trees.attach("unknown", spawn().pid)
    assert trees.root_alive("trial")


def test_a_dead_process_cannot_be_adopted(either_platform, worker, marker):
    end(worker.process)
    trees = ProcessTrees()
    assert not trees.adopt("trial", worker.pid, marker=marker)
    assert trees.empty("trial")


def test_forgetting_closes_every_file(worker, marker):
    before = psutil.Process().num_fds()
    trees = ProcessTrees()
    trees.adopt("trial", worker.pid, marker=marker)
    trees.forget("trial")
    assert trees.all_pids() == set()
    assert psutil.Process().num_fds() <= before


def test_effort_changes_only_with_work(trees, worker):
    wait_until(lambda: worker.process.status() == psutil.STATUS_SLEEPING)
    before = trees.effort("trial")
    assert trees.effort("trial") == before
    worker.run("pass")
    assert trees.effort("trial") != before


def test_ancestors(worker):
    assert ancestors(worker.pid) >= {os.getpid(), os.getppid()}
    worker.close()
    assert ancestors(worker.pid) == set()


def test_pages_copied_on_write_are_charged_once_room_is_lost_whatever_the_budget(
    spawn, monkeypatch
):
    monkeypatch.setattr("tune_headroom.probes.surveyor._INTERVAL_S", 0)
    trees, trial = ProcessTrees(), spawn()
    trees._surveyor._routine.charge(3600)  # As after surveying a huge trial.
    trial.run("data = private(64)")
    trial.start("fork()")
    trees.adopt("t", trial.pid, marker="")
    before = trees.footprint("t")
    trees.note_room(0, room=1000 * MiB, free=500 * MiB)
    trial.run("touch(data)")
    trees.refresh(1)
    assert trees.footprint("t") - before == about(0)
    trees.note_room(2, room=930 * MiB, free=430 * MiB)
    wait_until(lambda: trees.refresh(3) or trees.footprint("t") - before == about(64))
