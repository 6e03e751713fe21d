import os
import signal
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from tests.puppet import about, end, linux_only, spawn_fixture, wait_until  # noqa: F401
from tune_headroom.probes import footprint
from tune_headroom.probes.footprint import Footprint, open_gauge
from tune_headroom.units import MiB

pytestmark = linux_only


class Family:
    """A puppet and its forks, measured from the puppet's idle size."""

    def __init__(self, puppet):
        self.puppet, self.run = puppet, puppet.run
        self.footprint = Footprint()
        self.footprint.add(open_gauge(puppet.pid))
        self.idle = self.footprint.total

    def fork(self, action="None"):
        child = self.puppet.start(f"fork(lambda: {action})")
        self.footprint.update()
        self.footprint.add(open_gauge(child.pid))
        return child

    def cheap(self):
        self.footprint.update()
        return self.footprint.total - self.idle

    def exact(self):
        self.footprint.update()
        self.footprint.correct(self.footprint.survey())
        return self.cheap()


@pytest.fixture
def family(spawn):
    return Family(spawn())


@pytest.mark.parametrize("kind", ["private", "shared"])
def test_growth_and_release_show_without_a_survey(family, kind):
    family.run(f"data = {kind}(32)")
    assert family.cheap() == about(32)
    family.run("data.close()")
    assert family.cheap() == about(0)


def test_pages_shared_with_a_fork_server_outside_the_family_count_in_full(family):
    family.run("libraries = private(64)")
    actor = family.puppet.start("fork(lambda: [fork(lambda: private(16)) for _ in range(2)])")
    family.footprint = Footprint()
    for process in (actor, *actor.children()):
        family.puppet.start(process.pid)
        family.footprint.add(open_gauge(process.pid))
    assert family.exact() == about(64 + 2 * 16)


def test_mapped_files_are_free(family):
    process = family.puppet.process
    files = [mapping for mapping in process.memory_maps() if mapping.path.startswith("/")]
    library = max(files, key=lambda mapping: mapping.rss).path
    before = process.memory_info().rss
    family.run(f"file = open({library!r}, 'rb')")
    family.run("views = [mmap.mmap(file.fileno(), MiB, prot=mmap.PROT_READ) for _ in range(16)]")
    family.run("[view[::4096] for view in views]")
    assert process.memory_info().rss - before == about(16)
    assert family.cheap() == about(0)


@pytest.mark.parametrize("kind", ["private", "shared"])
def test_forks_that_read_their_parents_memory_add_nothing(family, kind):
    family.run(f"data = {kind}(32)")
    for _ in range(2):
        family.fork("data.find(b'x')")
        assert family.cheap() == about(32)
        assert family.exact() == about(32)


def test_a_partly_used_segment_counts_once_for_what_is_used(family):
    family.run("data = mmap.mmap(-1, 1024 * MiB); used = memoryview(data)[:24 * MiB]; touch(used)")
    assert family.exact() == about(24)
    family.fork("touch(used)")
    assert family.cheap() == about(24)


@pytest.mark.parametrize("kind", ["private", "shared"])
def test_what_forks_allocate_shows_at_once_and_leaves_with_them(family, kind):
    family.run("data = private(16)")
    first = family.fork(f"{kind}(16)")
    family.fork(f"{kind}(16)")
    assert family.cheap() == about(48)
    assert family.exact() == about(48)
    end(first)
    assert family.cheap() == about(32)


def test_copy_on_write_shows_after_a_survey(family):
    family.run("data = private(32)")
    family.fork()
    family.run("touch(data)")
    assert family.exact() == about(64)


@pytest.mark.parametrize("surveyed", [False, True])
def test_shared_pages_stay_charged_until_the_last_sharer_goes(family, surveyed):
    family.run("data = private(32)")
    child = family.fork()
    if surveyed:
        family.exact()
    family.run("data.close()")
    assert family.cheap() == about(32)
    end(child)
    assert family.cheap() == about(0)


def test_a_sharer_that_dies_in_the_middle_of_a_survey_causes_no_spike(family):
    family.run("data = private(48)")
    family.fork()
    family.fork()
    survey = dict([next(iter(family.footprint.survey().items()))])
    end(family.puppet.process)
    family.footprint.update()
    family.footprint.correct(survey | family.footprint.survey())
    assert family.cheap() == about(48)


def test_a_fork_that_shrinks_just_before_its_survey_causes_no_spike(family):
    family.run("data = private(32); import signal")
    child = family.fork("signal.signal(signal.SIGUSR1, lambda *_: data.close())")
    child.send_signal(signal.SIGUSR1)
    wait_until(lambda: child.memory_info().rss < 24 * MiB)
    family.footprint.correct(family.footprint.survey())
    assert family.footprint.total - family.idle == about(32)


def test_a_fork_in_the_middle_of_a_survey_causes_no_spike(family):
    family.run("data = private(32)")
    family.footprint.update()
    survey = family.footprint.survey()
    family.fork()
    family.footprint.correct(survey)
    assert family.cheap() == about(32)


def test_growth_in_the_middle_of_a_survey_stays_charged(family):
    family.run("data = private(32)")
    family.fork()
    survey = family.footprint.survey()
    family.run("more = private(32)")
    family.footprint.update()
    family.footprint.correct(survey)
    assert family.cheap() == about(64)


def test_tmpfs_counts_but_the_object_store_does_not(family):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        store = f"{directory}/plasmaAb12Cd"
        family.run(f"store = mapped({store!r}, 16); os.unlink({store!r})")
        assert family.cheap() == about(0)
        assert not family.footprint.needs_survey
        family.run("untouched = mmap.mmap(-1, 1024 * MiB)")
        family.run(f"data = mapped('{directory}/batch', 16)")
        assert family.cheap() == about(16)
        assert family.exact() == about(16)


def test_an_exiting_process_is_charged_until_its_pages_are_back(family, monkeypatch):
    family.run("data = private(32)")
    family.cheap()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", lambda *_: b"0 0 0 0 0 0 0\n")
        assert family.cheap() == about(32)
    end(family.puppet.process)
    assert family.footprint.update() == [family.puppet.pid]
    assert family.footprint.total == 0


def test_kernels_without_a_rollup_give_the_same_figure(family, monkeypatch):
    read_proc = footprint.read_proc
    monkeypatch.setattr(
        footprint, "read_proc", lambda pid, name: b"" if "rollup" in name else read_proc(pid, name)
    )
    family.run("data = private(16); copied = private(16)")
    family.fork("touch(copied)")
    assert family.exact() == about(48)


def test_windows_is_charged_no_mapped_files(spawn, monkeypatch):
    monkeypatch.setattr(footprint, "HAS_PROCFS", False)
    memory = SimpleNamespace(rss=900 * MiB, private=100 * MiB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: memory)
    assert open_gauge(spawn().pid).anonymous == 100 * MiB
