"""Sweeps of real PyTorch trials that share cards on real Ray.

`torch_cuda/` runs them on stand-in cards, and `gpu/` on real ones. Each gives the fixture
`cluster_with_cards`: the free bytes of each card, and a way to start another user of the first.
"""

import random
import time

from ray import tune

from integration.lab import finished, when
from tune_headroom import MemoryAwareScheduler


def train(config):
    import ray
    import torch

    torch.manual_seed(config["seed"])
    rng, model = random.Random(config["seed"]), torch.nn.Linear(64, 1).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, config["steps"] + 1):
        # As when a batch is padded to its longest text.
        share = config["share"] * (3 if rng.random() < 0.08 else 1)
        activations = torch.empty(int(share * config["card"]), dtype=torch.uint8, device="cuda")
        loss = model(torch.randn(32, 64, device="cuda")).square().mean()
        time.sleep(0.1)
        loss.backward()
        del activations
        optimizer.step()
        optimizer.zero_grad()
        if step % (config["steps"] // 2) == 0:
            tune.report({"loss": loss.item(), "card": str(ray.get_gpu_ids()[0])})


def sweep(lab, card, gpu, *, trials=8, steps=80, share=0.1, **options):
    space = {"seed": tune.grid_search(range(trials)), "steps": steps, "share": share, "card": card}
    began = time.monotonic()
    results = lab.fit(tune.with_resources(train, {"gpu": gpu}), space, **options)
    losses = {result.config["seed"]: result.metrics.get("loss") for result in results}
    return results, losses, time.monotonic() - began


def test_a_sweep_ends_as_under_the_best_cap_where_a_higher_one_loses_trials(
    lab, cluster_with_cards, tmp_path_factory
):
    (card, *others), _ = cluster_with_cards
    trials = 8 * (1 + len(others))

    def rival(cap):
        folder = tmp_path_factory.mktemp("cap")
        return sweep(type(lab)(folder), card, int(1000 / cap) / 1000, trials=trials)

    results, losses, ours = sweep(lab, card, 0.125, trials=trials, scheduler=MemoryAwareScheduler())
    assert finished(results, 2) == trials
    assert lab.journal("hold") and not lab.journal("requeue")

    # Caches keep each trial's peak, so no more than that many fit.
    most = int(card / max(result.metrics["headroom"]["gpu_peak"] for result in results))
    for cap in range(most, 0, -1):
        capped, expected, theirs = rival(cap)
        if not capped.errors:
            break
    print(f"\n{ours:.0f} s, and {theirs:.0f} s under a cap of {cap}, the highest that loses none")
    assert cap < most
    assert losses == expected


def test_trials_are_placed_where_there_is_room(lab, cluster_with_cards):
    (card, *others), start_user = cluster_with_cards
    outsider = start_user()
    outsider.run(
        f"import torch; kept = torch.empty({int(0.85 * card)}, dtype=torch.uint8, device=0)"
    )
    leaves = lambda: lab.journal("end" if others else "wait")  # noqa: E731
    with when(leaves, lambda: time.sleep(5 * len(others)) or outsider.kill()):
        options = {"trials": 2, "steps": 20, "share": 0.2, "scheduler": MemoryAwareScheduler()}
        results, _, _ = sweep(lab, card, 0.125, **options)
    assert finished(results, 2) == 2
    assert not lab.journal("requeue")
    assert not others or results[0].metrics["card"] != "0"
