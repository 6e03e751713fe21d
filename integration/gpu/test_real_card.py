"""Readings, attribution and errors against real PyTorch, CuPy and JAX processes."""

import dataclasses
import importlib.util
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tune_headroom.probes.attribution import CardLedger, Tenant
from tune_headroom.probes.card_total import LARGEST_CONTEXT, LONGEST_RELEASE
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardProbe
from tune_headroom.probes.outsider_peak import COUNTER_LAG, NOISE
from tune_headroom.probes.visible import ask_cuda_order
from tune_headroom.units import GiB, MiB, format_bytes

pytestmark = pytest.mark.gpu

# Each defines take(), which allocates that many MiB on the card.
FRAMEWORKS = {
    "torch": "import torch\ntake = lambda n: torch.ones(n, 2**18, device='cuda')",
    "cupy": "import cupy\ntake = lambda n: cupy.empty((n, 2**20), 'uint8')",
    "jax": "import jax\ntake = lambda n: jax.numpy.ones((n, 2**20), 'uint8').block_until_ready()",
}
PRELUDE = """
import os
from tune_headroom.core.oom import recognise
from tune_headroom.probes.frameworks import *

def failure_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}", recognise(error)
"""
VIEWS = {
    "as listed": lambda listed: listed,
    "foreign pids": lambda listed: {pid + 5_000_000: size for pid, size in listed.items()},
    "no sizes": dict.fromkeys,
    "no list": lambda listed: {},
}


@pytest.fixture
def start(start_user):
    def start(framework, **options):
        if importlib.util.find_spec(framework) is None:
            pytest.skip(f"needs {framework}")
        user = start_user(**options)
        user.run(PRELUDE + FRAMEWORKS[framework])
        return user

    return start


class Watch:
    """One ledger for each view of the card, updated 20 times a second while processes work."""

    def __init__(self, read_card):
        self._read_card = read_card
        self._ledgers = {view: CardLedger() for view in VIEWS}
        self.tenants = {}
        self.shares = {}
        self.settle(0.1)

    def grow(self, user, statements):
        """Run `statements` in `user`, and return how much more of the card is in use after."""
        before = self._read_card().free
        with ThreadPoolExecutor() as pool:
            work = pool.submit(user.run, statements)
            while not work.done():
                self.settle(0.05)
            work.result()
        self.settle(0.2)
        return before - self._read_card().free

    def settle(self, seconds):
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            card = self._read_card()
            for view, show in VIEWS.items():
                shown = dataclasses.replace(card, processes=show(card.processes))
                self.shares[view] = self._ledgers[view].update(now, shown, self.tenants)
            time.sleep(0.05)

    def check(self, truth):
        for view, shares in self.shares.items():
            print(view, {key: format_bytes(held) for key, held in shares.held.items()})
        for view, shares in self.shares.items():
            assert shares.held == pytest.approx(truth, abs=NOISE), view
            assert shares.certain == truth.keys(), view


def test_the_probe_agrees_with_cuda_and_leaves_it_unstarted(first_card, start_user):
    probe = CardProbe(os.environ)
    assert probe.read()[0].uuid == first_card.uuid
    assert probe.faults() == []
    # This process has loaded frameworks for other checks.
    reader = start_user()
    reader.run("from tune_headroom.probes.nvml import read_cards; assert read_cards()")
    assert "/dev/nvidia" not in Path(f"/proc/{reader.pid}/maps").read_text()
    if first_card.uuid.startswith("GPU-"):
        assert probe.resolve(None) == ask_cuda_order(os.environ)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_counters_and_readings_agree(start, read_card, wait_for_free, framework):
    free = read_card().free
    user = start(framework)
    user.run("release_cache(); reset_peaks()")
    assert user.value("own_gpu_use()") is None
    assert not CudaClients().has_context(user.pid)

    user.run("block = take(1024)")
    use, card = user.value("own_gpu_use()"), read_card()
    context = free - card.free - use.held
    assert use.peak_needed == pytest.approx(GiB, rel=0.05)
    assert NOISE < context < LARGEST_CONTEXT
    assert CudaClients().has_context(user.pid)
    if card.processes.get(user.pid):
        assert card.processes[user.pid] == pytest.approx(free - card.free, abs=NOISE)

    os.kill(user.pid, signal.SIGKILL)
    delay = wait_for_free(free)
    print(
        f"{framework} on {card.name}: context {format_bytes(context)}, released in {delay:.3f} s, "
        f"own pid listed: {user.pid in card.processes}"
    )
    assert delay < LONGEST_RELEASE


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_the_cache_is_given_back(start, read_card, framework):
    user = start(framework)
    user.run("kept = take(64); take(1024); own_gpu_use()")
    free = read_card().free
    user.run("release_cache()")
    use = user.value("own_gpu_use()")
    assert read_card().free - free == pytest.approx(GiB, abs=NOISE)
    assert (use.held, use.peak_needed) == (64 * MiB, GiB + 64 * MiB)
    user.run("reset_peaks()")
    assert user.value("own_gpu_use()").peak_needed == 64 * MiB


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_its_out_of_memory_error_is_recognised(start, first_card, framework):
    mebibytes = (first_card.total // GiB + 1) * 1024
    text, failure = start(framework).value(f"failure_of(lambda: take({mebibytes}))")
    print(text)
    assert (failure.kind, failure.requested, failure.certain) == ("gpu", mebibytes * MiB, True)


def test_no_room_for_a_context_is_recognised(start, read_card):
    filler, victim = start("cupy"), start("torch")
    filler.run("take(1)")
    filler.run(f"block = take({read_card().free // MiB - 100})")
    text, failure = victim.value("failure_of(lambda: take(1))")
    print(text)
    assert (failure.kind, failure.certain) == ("gpu", True)


@pytest.mark.parametrize("sharing", [False, True])
def test_jax_takes_the_card_unless_told_to_share(start, read_card, sharing):
    before = read_card()
    user = start("jax", sharing=sharing)
    user.run("block = take(1)")
    taken = before.free - read_card().free
    print(f"JAX took {format_bytes(taken)} of {format_bytes(before.total)}")
    assert (user.value("greedy_allocator(os.environ)") is None) == sharing
    assert taken < LARGEST_CONTEXT if sharing else taken > 0.7 * before.free


@pytest.mark.parametrize("with_counters", [False, True])
def test_tenants_are_told_apart_in_every_view(start, read_card, with_counters):
    users = {framework: start(framework) for framework in FRAMEWORKS}
    watch, truth = Watch(read_card), {}
    watch.tenants = {key: Tenant(frozenset({user.pid})) for key, user in users.items()}
    for (key, user), mebibytes in zip(users.items(), (1024, 512, 256), strict=True):
        truth[key] = watch.grow(user, f"block = take({mebibytes})")
        if with_counters:
            watch.tenants[key] = Tenant(frozenset({user.pid}), user.value("own_gpu_use().held"))
        watch.settle(COUNTER_LAG)
    watch.check(truth)

    users["cupy"].kill()
    del watch.tenants["cupy"], truth["cupy"]
    watch.settle(COUNTER_LAG + 1)
    watch.check(truth)


def test_an_outsiders_peak_is_kept_in_every_view(start, read_card):
    outsider, tenant = start("torch"), start("cupy")
    watch = Watch(read_card)
    floor = watch.grow(outsider, "block = take(256)")
    watch.tenants = {"ours": Tenant(frozenset({tenant.pid}))}
    held = watch.grow(tenant, "block = take(512)")
    watch.settle(COUNTER_LAG)
    spike = watch.grow(outsider, "spike = take(1024)")
    watch.grow(outsider, "del spike; release_cache()")
    watch.settle(COUNTER_LAG + 1)
    watch.check({"ours": held})
    for view, shares in watch.shares.items():
        room_to_leave = sum(holder.recent_peak - holder.used for holder in shares.outsiders)
        assert room_to_leave == pytest.approx(spike, abs=NOISE), view
        assert sum(holder.used for holder in shares.outsiders) > floor - NOISE, view
