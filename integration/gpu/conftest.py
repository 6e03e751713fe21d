"""Checks for a real, otherwise idle card: `pytest integration/gpu -s`."""

import os
import time
from contextlib import closing

import pytest

from integration.fakegpu.card_user import CardUser
from tune_headroom.probes.frameworks import sharing_environment
from tune_headroom.probes.nvml import CardProbe, read_cards
from tune_headroom.units import MiB


@pytest.fixture(scope="session")
def first_card():
    cards = [card for card in read_cards() if not card.unified]
    if not cards:
        pytest.skip("needs an NVIDIA card with memory of its own")
    return cards[0]


@pytest.fixture
def read_card(first_card):
    with closing(CardProbe({**os.environ, "CUDA_VISIBLE_DEVICES": first_card.uuid})) as probe:
        yield lambda: probe.read()[0]


@pytest.fixture
def wait_for_free(read_card):
    """Wait until the card has about this much free, and return the seconds that took."""

    def wait(free):
        start = time.monotonic()
        while read_card().free < free - 32 * MiB:
            assert time.monotonic() - start < 30, "the card did not release its memory"
            time.sleep(0.002)
        return time.monotonic() - start

    return wait


@pytest.fixture
def start_user(first_card, wait_for_free):
    """Start processes on the card, by default set up to share it. They end with the test."""
    users = []

    def start(*, sharing=True, **env):
        env |= sharing_environment({}) if sharing else {}
        users.append(CardUser({**env, "CUDA_VISIBLE_DEVICES": first_card.uuid}))
        return users[-1]

    yield start
    for user in users:
        user.kill()
    wait_for_free(first_card.free)
