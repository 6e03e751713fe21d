"""The real pynvml against the stand-in driver."""

import os

import pynvml
import pytest

from integration.fakegpu import FakeCards, library
from integration.fakegpu.card_user import CardUser
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.probes.attribution import CardLedger, Tenant
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardProbe, read_cards
from tune_headroom.units import GiB, MiB


@pytest.fixture
def cards(tmp_path, monkeypatch):
    cards = FakeCards(tmp_path, [8 * GiB, 24 * GiB])
    for name, value in cards.env.items():
        monkeypatch.setenv(name, value)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    # LD_LIBRARY_PATH is read at start, so this process is handed the library instead.
    monkeypatch.setattr(pynvml, "nvmlLib", library.load(cards.directory))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return cards


@pytest.fixture
def start_user(cards):
    users = []

    def start(**env):
        users.append(CardUser(env))
        users[-1].run("from integration.fakegpu import cuda")
        return users[-1]

    yield start
    for user in users:
        user.kill()


def test_cards_are_read_without_the_drivers_reserve(cards):
    assert [(card.uuid, card.ray_id, card.total, card.free) for card in read_cards()] == [
        (cards.uuid(0), "0", 8 * GiB, 8 * GiB),
        (cards.uuid(1), "1", 24 * GiB, 24 * GiB),
    ]


def test_ray_ids_are_the_entries_as_the_user_wrote_them(cards):
    short = cards.uuid(1)[:12]
    probe = CardProbe({"CUDA_VISIBLE_DEVICES": short})
    assert [(card.ray_id, card.uuid) for card in probe.read()] == [(short, cards.uuid(1))]
    assert probe.resolve("0") == [cards.uuid(0)]
    assert probe.resolve(None) == [cards.uuid(0), cards.uuid(1)]


def test_processes_under_each_way_of_listing(cards, start_user):
    user = start_user(CUDA_VISIBLE_DEVICES="1")
    user.run(f"cuda.allocate({GiB})")
    held = GiB + cards.context
    probe = CardProbe({})
    for switch, listed in {
        "mps": {user.pid: held},
        "no_sizes": {user.pid: None},
        "foreign_pids": {user.pid + 5_000_000: held},
        "no_process_list": {},
    }.items():
        cards.set(switch)
        first, second = probe.read()
        assert (first.processes, second.processes, second.free) == ({}, listed, 24 * GiB - held)
        cards.set(switch, False)
    assert probe.faults() == []


def test_mixed_models_are_numbered_as_cuda_numbers_them(cards, start_user):
    cards.set("fastest_last")
    start_user(CUDA_VISIBLE_DEVICES="0").run("cuda.allocate(0)")
    (card,) = CardProbe({"CUDA_VISIBLE_DEVICES": "0"}).read()
    assert (card.uuid, card.total - card.free) == (cards.uuid(1), cards.context)
    assert CardProbe({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).resolve("0") == [cards.uuid(0)]


def test_an_unknown_order_is_a_fault(cards):
    cards.set("fastest_last")
    cards.set("cuda_broken")
    probe = CardProbe({})
    assert len(probe.read()) == 2
    (fault,) = probe.faults()
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in fault


def test_mig_instances_are_cards(cards, start_user):
    cards.set("mig")
    first, second = cards.uuid(1, 0), cards.uuid(1, 1)
    start_user(CUDA_VISIBLE_DEVICES=second).run("cuda.allocate(0)")
    probe = CardProbe({"CUDA_VISIBLE_DEVICES": f"{first},{second}"})
    assert [(card.uuid, card.total, card.free) for card in probe.read()] == [
        (first, 12 * GiB, 12 * GiB),
        (second, 12 * GiB, 12 * GiB - cards.context),
    ]
    assert probe.resolve("1") == [first]
    assert probe.resolve(f"MIG-{cards.uuid(1)}/2/0") == [second]
    assert probe.faults() == []


def test_unified_memory_is_no_fault(cards):
    cards.set("unified")
    probe = CardProbe({})
    assert [(card.unified, card.total) for card in probe.read()] == [(True, 0)] * 2
    assert probe.faults() == []


def test_no_driver_is_no_fault(cards, monkeypatch):
    monkeypatch.delenv("FAKEGPU_DIR")
    probe = CardProbe({"CUDA_VISIBLE_DEVICES": "0"})
    assert (probe.read(), probe.resolve("0"), probe.faults()) == ([], [], [])


@pytest.mark.parametrize(
    ("switch", "ray_ids", "phrase"),
    [
        ("driver_mismatch", [], "different versions"),
        ("old_driver", ["0", "1"], "does not list"),
        ("lost_0", ["1"], "GPU 0 is lost"),
    ],
)
def test_a_fault_is_told_once(cards, switch, ray_ids, phrase):
    cards.set(switch)
    probe = CardProbe({})
    assert [card.ray_id for card in probe.read()] == ray_ids
    (fault,) = probe.faults()
    assert phrase in fault
    probe.read()
    assert probe.faults() == []


def test_a_card_lost_midway_drops_out(cards):
    probe = CardProbe({})
    cards.set("lost_1")
    assert [card.ray_id for card in probe.read()] == ["0"]
    assert ["is lost" in fault for fault in probe.faults()] == [True]


def test_a_process_shows_how_far_it_has_gone_with_cuda(start_user):
    clients, user = CudaClients(), start_user()

    def progress():
        return clients.started_cuda(user.pid), clients.has_context(user.pid)

    assert progress() == (False, False)
    user.run("cuda.init()")
    assert progress() == (True, False)
    user.run("cuda.allocate(0)")
    assert progress() == (True, True)
    user.kill()
    assert progress() == (False, False)


@pytest.mark.parametrize("switch", ["foreign_pids", "no_process_list"])
def test_real_processes_are_told_apart_with_their_pids_hidden(cards, start_user, switch):
    cards.set(switch)
    users = {"a": start_user(), "b": start_user()}
    tenants = {key: Tenant(frozenset({user.pid})) for key, user in users.items()}
    ledger = CardLedger()
    for now, (key, size) in enumerate({"b": GiB, "a": 2 * GiB}.items()):
        users[key].run(f"cuda.allocate({size})")
        shares = ledger.update(now, read_cards()[0], tenants)
    assert shares.held == {"a": 2 * GiB + cards.context, "b": GiB + cards.context}


def test_the_stand_in_enforces_capacity_across_processes(cards, start_user):
    first, second = start_user(), start_user()
    first.run(f"cuda.allocate({5 * GiB})")
    second.run(
        "from tune_headroom.core.oom import recognise\n"
        f"try: cuda.allocate({3 * GiB})\n"
        "except RuntimeError as error: failure = recognise(error)"
    )
    assert second.value("failure") == OutOfMemory(
        "gpu", requested=3 * GiB, held=300 * MiB, device=0
    )
    first.kill()
    second.run(f"cuda.free(cuda.allocate({3 * GiB}))")
    assert (cards.used(), cards.peak(), cards.failures) == (300 * MiB, 5 * GiB + 600 * MiB, 1)


def test_the_stand_in_releases_late_when_asked_to(cards, start_user):
    slow = FakeCards(os.environ["FAKEGPU_DIR"], release_lag=3600)
    user = start_user()
    user.run("cuda.allocate(0)")
    user.kill()
    assert slow.used() == slow.context
