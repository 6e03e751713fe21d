"""Tests against the real allocator of a CUDA build of PyTorch, on stand-in cards.

pip install -e '.[test,torch-cuda]'
pytest -m torch_cuda integration/torch_cuda
"""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from integration.fakegpu import FakeCards, library
from integration.fakegpu.card_user import CardUser
from tune_headroom.units import GiB


def pytest_configure(config):
    config.addinivalue_line("markers", "torch_cuda: needs a CUDA build of PyTorch, but no card")


def pytest_itemcollected(item):
    item.add_marker("torch_cuda")
    if not library.has_cuda_pytorch():
        item.add_marker(pytest.mark.skip("needs a CUDA build of PyTorch: the extra torch-cuda"))


@pytest.fixture
def card_sizes():
    """In GiB. Parametrize a test by this name for other cards."""
    return [4]


@pytest.fixture
def cards(card_sizes, tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    return FakeCards(tmp_path / "cards", [size * GiB for size in card_sizes], pytorch=True)


@pytest.fixture
def run_script(cards, tmp_path):
    """Runs a script on the cards, and returns the JSON that it printed last."""

    def run(source, **env):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, script],
            env={**os.environ, **cards.env, **env},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture
def start_user(cards):
    """Starts processes on the cards that run what they are sent. They end with the test."""
    users = []

    def start(**env):
        users.append(CardUser(cards.env | env))
        return users[-1]

    yield start
    for user in users:
        user.kill()
