import statistics

import pytest

from tune_headroom.probes.nvml import read_cards

pytest.importorskip("ray")
pytestmark = pytest.mark.gpu

from ray import tune  # noqa: E402

from integration.guarded_sweeps import *  # noqa: E402, F403
from tune_headroom import MemoryAwareScheduler  # noqa: E402


@pytest.fixture
def cluster_with_cards(clusters, start_user):
    pytest.importorskip("torch")
    cards = read_cards()[:2]
    clusters.start(cpus=8 * len(cards), num_gpus=len(cards))
    yield [card.free for card in cards], start_user
    clusters.stop()


def test_a_card_that_one_trial_saturates_is_not_shared_among_many(lab, cluster_with_cards):
    def multiply(config):
        import torch

        weight = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 1e-6)
        for _ in range(config["steps"]):
            loss = (weight @ weight @ weight).float().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            last = loss.item()
        tune.report({"loss": last})

    space = {"seed": tune.grid_search(range(12)), "steps": 250}
    trainable = tune.with_resources(multiply, {"gpu": 0.125})
    results = lab.fit(trainable, space, scheduler=MemoryAwareScheduler())
    seconds = [round(result.metrics["time_total_s"], 1) for result in results]
    print(f"\nEach trial's working seconds: {seconds}")
    assert any("gets no more done" in wait["reason"] for wait in lab.journal("wait"))
    # The first eight share the card until that has proved useless. The last have it in turn.
    assert max(seconds[-3:]) < statistics.median(seconds) / 2
