"""Ray finds the stand-in cards by itself, and the probe knows them by the ids that Ray uses."""

import os

import pytest
import ray

from integration.fakegpu import FakeCards, cuda
from integration.fakegpu.card_user import CardUser
from integration.lab import wait_until
from tune_headroom.core.oom import recognise
from tune_headroom.probes.nvml import read_cards
from tune_headroom.units import GiB, MiB


def overfill_a_card():
    ray.init(address="local", num_cpus=1, object_store_memory=100 * MiB, include_dashboard=False)
    try:

        @ray.remote(num_gpus=0.5)
        class Trial:
            def allocate(self, size):
                cuda.allocate(size)
                return str(ray.get_gpu_ids()[0]), os.getpid()

        trial = Trial.remote()
        ray_id, pid = ray.get(trial.allocate.remote(GiB))
        with pytest.raises(cuda.OutOfMemoryError) as raised:
            ray.get(trial.allocate.remote(30 * GiB))
        (card,) = (card for card in read_cards() if card.ray_id == ray_id)
        return ray.cluster_resources()["GPU"], card, pid, recognise(raised.value)
    finally:
        ray.shutdown()


def test_a_trial_on_mixed_cards(no_cluster, tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    cards = FakeCards(tmp_path, [8 * GiB, 24 * GiB], fastest_last=True)
    driver = CardUser(cards.env)
    try:
        driver.run("from integration.test_fake_cards import overfill_a_card")
        gpus, card, pid, failure = driver.value("overfill_a_card()")
    finally:
        driver.kill()
    assert gpus == 2
    assert (card.ray_id, card.uuid) == ("0", cards.uuid(1))
    assert card.processes == {pid: GiB + cards.context}
    assert (failure.kind, failure.requested) == ("gpu", 30 * GiB)


@pytest.mark.parametrize(("share", "busy"), [(0.2, 40), (0.8, 100)])
def test_two_users_share_a_cards_compute(tmp_path, share, busy):
    cards = FakeCards(tmp_path)
    neighbour, user = CardUser(cards.env), CardUser(cards.env)
    try:
        for each in (neighbour, user):
            each.run("import pynvml, threading, time; from integration.fakegpu import cuda")
        user.run(f"pynvml.nvmlInit(); card = pynvml.nvmlDeviceGetHandleByIndex(0); share = {share}")
        utilisation = "pynvml.nvmlDeviceGetUtilizationRates(card).gpu"
        neighbour.run(f"threading.Thread(target=cuda.work, args=(600, {share})).start()")
        wait_until(lambda: user.value(utilisation) > 0)
        user.run("start = time.monotonic(); cuda.work(0.2, share); took = time.monotonic() - start")
        assert user.value("took") >= 0.2 * max(1, 2 * share)
        user.run("threading.Thread(target=cuda.work, args=(600, share)).start()")
        wait_until(lambda: user.value(utilisation) == busy)
    finally:
        neighbour.kill()
        user.kill()
