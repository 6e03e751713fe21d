import os
import socket

import pytest

from tests.puppet import linux_only
from tune_headroom.forkserver import folders, peers

pytestmark = linux_only


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(folders.tempfile, "gettempdir", lambda: str(tmp_path))
    return tmp_path / f"tune-headroom-{os.getuid()}"


def test_the_folder_is_private_also_after_it_was_removed(usual):
    assert folders.shared_directory() == usual
    usual.rmdir()
    assert folders.shared_directory().stat().st_mode & 0o777 == 0o700


def open_to_all(path):
    path.mkdir()
    path.chmod(0o777)


def a_link(path):
    path.with_name("elsewhere").mkdir(mode=0o700)
    path.symlink_to("elsewhere")


def another_users(path):
    if os.getuid():
        pytest.skip("only root can give a folder away")
    path.mkdir(mode=0o700)
    os.chown(path, 12345, -1)


@pytest.mark.parametrize("take", [open_to_all, a_link, another_users, lambda path: path.touch()])
def test_a_name_that_is_taken_is_passed_over_and_the_choice_then_holds(usual, take):
    take(usual)
    chosen = folders.shared_directory()
    assert chosen != usual
    assert folders.is_private(chosen)
    usual.rename(usual.with_name("gone"))
    assert folders.shared_directory() == chosen


def test_only_this_users_processes_are_peers(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        assert peers.is_same_user(one)
        stranger = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: stranger)
        assert not peers.is_same_user(one)
