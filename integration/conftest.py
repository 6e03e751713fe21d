"""Real Ray clusters, one at a time, that talk to nothing but 127.0.0.1.

Ray is imported late, so that the checks in gpu/ run where it is not installed.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tune_headroom.offline import quiet_environment

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    """Ray reads some of these variables as it is imported."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    for name, value in stack.enter_context(quiet_environment()).items():
        patch.setenv(name, value)
    patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    patch.delenv("RAY_ADDRESS", raising=False)
    # Without cached bytecode each actor takes four times as long to start.
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(scope="session")
def clusters():
    from integration.clusters import Clusters

    clusters = Clusters()
    yield clusters
    clusters.stop()


@pytest.fixture
def cluster(clusters):
    """Eight CPUs and Ray's usual kill line. Tests in a row share it."""
    return clusters.start()


@pytest.fixture
def no_cluster(clusters):
    """For tests that start a Ray of their own."""
    clusters.stop()


@pytest.fixture(scope="session")
def forks():
    from tune_headroom._ray.support import ray_forks

    return ray_forks()


@pytest.fixture
def lab(tmp_path):
    from integration.lab import Lab

    return Lab(tmp_path)


@pytest.fixture
def with_cards(clusters, tmp_path):
    """Starts a cluster with stand-in cards of so many GiB."""
    from integration.fakegpu import FakeCards

    def start(sizes, cpus=8, env=None, **switches):
        cards = FakeCards(tmp_path / "cards", [size * 2**30 for size in sizes], **switches)
        clusters.start(cpus=cpus, env={**cards.env, **(env or {})}, num_gpus=len(sizes))
        return cards

    yield start
    clusters.stop()
