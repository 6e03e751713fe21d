import pytest

from tune_headroom.probes.nvml import read_cards

pytest.importorskip("ray")
pytestmark = pytest.mark.gpu

from integration.guarded_sweeps import *  # noqa: E402, F403


@pytest.fixture
def cluster_with_cards(clusters, start_user):
    pytest.importorskip("torch")
    cards = read_cards()[:2]
    clusters.start(cpus=8 * len(cards), num_gpus=len(cards))
    yield [card.free for card in cards], start_user
    clusters.stop()
