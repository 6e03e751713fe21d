"""Checks of the card's guard with real PyTorch processes and the shipped monitor, without Ray.

`torch_cuda/` runs them on a stand-in card, and `gpu/` on a real one. Sizes are shares of the card.
"""

import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tune_headroom.forkserver.folders import WORKER_VARIABLE

NODE = """
import os, threading, time
from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.readings import Order, Orders
from tune_headroom.node.agent import Rounds
from tune_headroom.node.platform import Brief
from tune_headroom.probes.host import HostProbe, RayMonitor

probe = HostProbe(RayMonitor(enabled=False))
rounds = Rounds(Brief(sweep, PoolRule(), PoolRule()), "n", probe, os.environ, os.getppid())
leases, events, faults, lock = {}, [], [], threading.Lock()

def watch():
    global reading
    while True:
        with lock:
            delay = rounds.tick(Orders(dict(leases), issued=len(leases), cards_seen_out=True))
            reading = rounds.reading()
        events.extend((event.action, event.lease) for event in reading.events)
        faults.extend(reading.faults)
        time.sleep(delay)

rounds.tick(Orders())
reading = rounds.reading()
total = reading.pools[1].free
threading.Thread(target=watch, daemon=True).start()
"""
TRIAL = """
import threading, time
from tune_headroom.forkserver.folders import sweep_directory
from tune_headroom.trial.gate import Gatekeeper
from tune_headroom.trial.slot import slot_path

path = slot_path(sweep_directory(sweep, "n"), lease)
keeper = Gatekeeper(path, gpus=0.1, cards=[card], guard_card=guarded)
keeper.begin(lease, wait=True)
import torch

# Until a card has listed a process, the next trial waits for this.
torch.zeros(1, device="cuda")

def block(share):
    return torch.empty(int(share * total), dtype=torch.uint8, device="cuda")

def fits(share):
    try:
        return block(share) is not None
    except torch.OutOfMemoryError:
        return False

def train(share, steps, seconds=0.02, compile=lambda model: model):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1)
    model = compile(torch.nn.Sequential(*layers).cuda())
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(steps):
        activations = block(share)
        loss = model(torch.randn(32, 64, device="cuda")).square().mean()
        time.sleep(seconds)
        loss.backward()
        del activations
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
"""


class GuardedCard:
    def __init__(self, start_user):
        self._start_user, self._sweep, self._leases = start_user, uuid.uuid4().hex[:12], 0
        self.node = start_user()
        self.node.run(f"sweep = {self._sweep!r}\n{NODE}")
        self.meanwhile = ThreadPoolExecutor().submit

    def trial(self, *, guarded=True, **env):
        self._leases = lease = self._leases + 1
        trial = self._start_user(**env, **{WORKER_VARIABLE: f"{self._sweep}/{lease}"})
        self.node.run(f"leases[{lease}] = Order({lease}, True, {{'n/host': 0}}, remaining={lease})")
        given = (self._sweep, lease, guarded, *self.node.value("total, reading.pools[1].card"))
        trial.run(f"sweep, lease, guarded, total, card = {given!r}\n{TRIAL}")
        return trial

    def close(self):
        self.node.run("lock.acquire(); rounds.platform.close()")

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not self.node.value(condition):
            assert time.monotonic() < deadline, self.node.value("events, reading")
            time.sleep(0.02)


@pytest.fixture
def card(start_user):
    card = GuardedCard(start_user)
    yield card
    card.close()


def test_an_allocation_waits_for_a_neighbour_where_it_would_have_failed(card):
    first, second, unguarded = card.trial(), card.trial(), card.trial(guarded=False)
    first.run("kept = block(0.55)")
    assert not unguarded.value("fits(0.55)")
    unguarded.kill()

    waiting = card.meanwhile(second.value, "fits(0.55)")
    card.until("('hold', 2) in events")
    assert not waiting.done()
    first.kill()
    assert waiting.result(60)
    assert second.value("keeper.slot.card.waited") > 0.4


def test_a_neighbour_parks_for_a_peak_and_its_losses_stay_the_same(card):
    plain = card.trial(guarded=False)
    expected = plain.value("train(0.01, 200, 0)")
    plain.kill()
    steady, peaking = card.trial(), card.trial()
    training = card.meanwhile(steady.value, "train(0.5, 200)")
    card.until("reading.workers[2].card and reading.workers[2].card.usual")

    peaking.run("peak = block(0.6)")
    card.until("('hold', 2) in events")
    assert card.node.value("reading.workers[2].card.between_steps")
    assert not training.done()
    peaking.run("del peak")
    assert training.result(60) == expected
    assert card.node.value("{action for action, _ in events}") <= {"hold", "release"}


def test_what_can_never_fit_is_refused_at_once_and_the_trial_goes_on(card):
    trial, neighbour = card.trial(), card.trial()
    neighbour.run("kept = block(0.1)")
    assert trial.value("[fits(share) for share in (0.1, 1.1, 0.2)]") == [True, False, True]
    assert card.node.value("events") == []


def test_where_both_wait_for_each_other_the_one_that_loses_less_goes(card):
    older = card.trial()
    older.run("kept = block(0.35); time.sleep(5)")
    younger = card.trial()
    younger.run("kept = block(0.35)")
    growing = card.meanwhile(older.value, "fits(0.35)")
    card.meanwhile(younger.value, "fits(0.35)")
    assert growing.result(60)
    assert card.node.value("[lease for action, lease in events if action == 'evict']") == [2]


def test_a_trial_is_sized_by_its_first_steps_and_not_by_its_warm_up(card):
    trial = card.trial()
    trial.run("block(0.7); torch.cuda.empty_cache(); train(0.2, 6); keeper.count_gpu()")
    card.until("reading.workers[1].at_work")
    use, peak = trial.value("keeper.slot.card.usual / total, keeper.slot.card.peak / total")
    assert 0.2 < use <= peak < 0.25
    assert trial.value("keeper.slot.card.parked / total") < 0.05


def test_a_context_counts_though_it_came_after_the_only_request(card):
    trial = card.trial()
    trial.run("train(0.01, 6); keeper.count_gpu()")
    used = "reading.workers[1].used[reading.pools[1].id]"
    card.until(f"reading.workers[1].card.usual > 0.95 * {used}")


def test_compiled_code_is_compiled_as_without_the_guard(card):
    source = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward
        train(0.1, 8, 0, lambda model: torch.compile(model, backend=backend, fullgraph=True))

        @torch.compile(backend=backend)
        def step(weight, optimizer):
            block(0.3)
            (weight * 2).sum().backward()
            optimizer.step()
        weight = torch.ones(4, device="cuda", requires_grad=True)
        step(weight, torch.optim.SGD([weight]))
    """
    guarded, plain = card.trial(), card.trial(guarded=False)
    for trial in (guarded, plain):
        trial.run(textwrap.dedent(source))
    assert guarded.value("graphs") == plain.value("graphs") != []
    assert guarded.value("keeper.slot.card.steps") >= 8
    assert card.node.value("faults") == []


@pytest.mark.parametrize(
    ("settings", "source", "cause"),
    [
        ("expandable_segments:True", "", "expandable_segments"),
        ("backend:cudaMallocAsync", "", "cudaMallocAsync"),
        ("", "with torch.cuda.graph(torch.cuda.CUDAGraph()): block(0.01)", "CUDA graphs"),
    ],
)
def test_it_stands_down_where_it_cannot_work_and_says_so_once(card, settings, source, cause):
    trial = card.trial(PYTORCH_CUDA_ALLOC_CONF=settings)
    trial.run(f"block(0.1)\n{source}")
    assert len(trial.value("train(0.2, 8)")) == 8
    card.until("reading.workers[1].unguarded and faults")
    [said] = card.node.value("faults")
    assert cause in said


def test_the_allocators_own_settings_are_kept(card):
    trial = card.trial(PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:128")
    assert trial.value("fits(0.1) and keeper.slot.card.hooked")
    assert trial.value("torch.cuda.memory_stats()['max_split_size']") == 128 * 2**20
