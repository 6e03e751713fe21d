"""The actor's side of the guard, with a mock of CuPy and a node that answers as it is told."""

import threading
import time
from types import SimpleNamespace

import pytest

from tune_headroom.probes import frameworks
from tune_headroom.trial import hooks
from tune_headroom.trial.card_gate import CardGate
from tune_headroom.trial.slot import Gate, Position, Slot
from tune_headroom.units import GiB


class Pool:
    """Like CuPy's, it counts a new block before it tells the hooks of it."""

    def __init__(self):
        self.live, self.cached, self.hooks = 0, 0, []

    def total_bytes(self):
        return self.live + self.cached

    def malloc(self, size):
        self.live += size
        try:
            for hook in self.hooks:
                hook.alloc_preprocess(device_id=0, mem_size=size)
        except MemoryError:
            self.live -= size
            raise


@pytest.fixture
def trial(monkeypatch):
    pool, slot, allocators = Pool(), Slot(), []
    slot.position, slot.gate, slot.heartbeat = Position.WORKING, Gate.OPEN, time.monotonic()
    slot.card.attended = True

    class MemoryHook:
        def __enter__(self):
            pool.hooks.append(self)

        def __exit__(self, *_):
            pool.hooks.remove(self)

    cuda = SimpleNamespace(
        MemoryHook=MemoryHook,
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
        get_allocator=lambda: pool.malloc,
        set_allocator=allocators.append,
        get_current_stream=lambda: SimpleNamespace(is_capturing=lambda: False),
    )
    use = lambda: frameworks.FrameworkUse(pool.total_bytes(), pool.live, pool.live)  # noqa: E731
    monkeypatch.setattr(frameworks, "own_gpu_use", use)
    monkeypatch.setattr(frameworks, "release_cache", lambda: setattr(pool, "cached", 0))
    cupy, gate = SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: pool), CardGate(slot)
    assert hooks._hook_cupy(gate, cupy) is None
    return SimpleNamespace(pool=pool, slot=slot, card=slot.card, gate=gate, malloc=allocators[0])


def once_it_asks(trial, action):
    def wait():
        while not trial.card.is_asking:
            time.sleep(0.001)
        action()

    threading.Thread(target=wait, daemon=True).start()


def allow(trial, count):
    def answer():
        trial.card.allowance = count
        trial.card.answer = trial.card.ask

    once_it_asks(trial, answer)


def test_it_empties_its_cache_and_asks_only_for_what_it_then_lacks(trial):
    trial.pool.live, trial.pool.cached, trial.card.allowance = GiB, GiB, 2 * GiB
    trial.malloc(GiB)
    assert (trial.card.ask, trial.pool.cached) == (0, 0)

    allow(trial, 4 * GiB)
    trial.malloc(GiB)
    assert (trial.card.holding, trial.card.asked) == (2 * GiB, 3 * GiB)
    assert trial.card.waited > 0


@pytest.mark.parametrize("evicted", [False, True])
def test_a_refusal_or_an_eviction_is_the_frameworks_own_error(trial, evicted):
    if evicted:
        once_it_asks(trial, lambda: setattr(trial.slot, "gate", Gate.EVICTED))
    else:
        allow(trial, 0)
    with pytest.raises(MemoryError):
        trial.malloc(GiB)
    assert trial.card.peak == 0


@pytest.mark.parametrize(("field", "value"), [("heartbeat", -100.0), ("gate", Gate.CANCELLED)])
def test_it_goes_on_when_no_answer_will_come(trial, field, value):
    once_it_asks(trial, lambda: setattr(trial.slot, field, value))
    trial.malloc(GiB)
    assert trial.pool.live == GiB


def test_it_stands_down_when_memory_is_taken_past_its_hook(trial):
    trial.gate.follow(frameworks.FrameworkUse(GiB, GiB, GiB))
    assert b"past the allocators" in trial.card.obstacle
    trial.malloc(GiB)
    assert trial.card.ask == 0
