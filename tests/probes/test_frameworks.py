"""Against doubles of the frameworks; integration/gpu runs the real ones."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tune_headroom.probes import frameworks
from tune_headroom.probes.frameworks import FrameworkUse


@pytest.fixture
def load(monkeypatch):
    for name in ("torch", "cupy", "jax", "jax._src.xla_bridge", "tensorflow", "catboost"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return lambda name, module: monkeypatch.setitem(sys.modules, name, module)


def torch_with(*cards):
    cuda = Mock()
    cuda.is_initialized.return_value = bool(cards)
    cuda.device_count.return_value = len(cards)
    cuda.memory_stats_as_nested_dict = lambda index: {
        "reserved_bytes": {"all": {"current": cards[index].held, "peak": cards[index].peak_held}},
        "allocated_bytes": {"all": {"current": 0, "peak": cards[index].peak_needed}},
    }
    return SimpleNamespace(cuda=cuda)


def test_nothing_is_imported(load):
    before = set(sys.modules)
    assert frameworks.own_gpu_use() is None
    frameworks.release_cache()
    frameworks.reset_peaks()
    assert set(sys.modules) == before


def test_torch_is_left_alone_until_it_has_started_cuda(load):
    load("torch", torch := torch_with())
    assert frameworks.own_gpu_use() is None
    frameworks.release_cache()
    frameworks.reset_peaks()
    assert {call[0] for call in torch.cuda.method_calls} == {"is_initialized"}


def test_the_busiest_card_is_reported_and_all_are_reset(load):
    load("torch", torch := torch_with(FrameworkUse(10, 5, 10), FrameworkUse(70, 30, 90)))
    assert frameworks.own_gpu_use() == FrameworkUse(70, 30, 90)
    frameworks.release_cache()
    frameworks.reset_peaks()
    torch.cuda.empty_cache.assert_called_once()
    assert [call.args for call in torch.cuda.reset_peak_memory_stats.mock_calls] == [(0,), (1,)]


def test_frameworks_on_one_card_add_up_and_a_half_imported_one_is_skipped(load):
    stats = {"bytes_in_use": 1, "peak_bytes_in_use": 2, "pool_bytes": 4, "peak_pool_bytes": 8}
    device = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
    backend = SimpleNamespace(local_devices=lambda: [device])
    load("jax._src.xla_bridge", SimpleNamespace(_backends={"cuda": backend}))
    load("torch", SimpleNamespace())
    assert frameworks.own_gpu_use() == FrameworkUse(4, 2, 8)
    load("torch", torch_with(FrameworkUse(70, 30, 90)))
    assert frameworks.own_gpu_use() == FrameworkUse(74, 32, 98)


def test_tensorflow_holds_its_peak_across_a_reset(load, monkeypatch):
    monkeypatch.setattr(frameworks, "_tensorflow_held", frameworks.defaultdict(int))
    config, context = Mock(), SimpleNamespace(_initialized=False)
    config.list_logical_devices.return_value = ["GPU:0"]
    load("tensorflow", SimpleNamespace(config=config))
    load("tensorflow.python.eager.context", SimpleNamespace(context_safe=lambda: context))
    assert (frameworks.own_gpu_use(), config.method_calls) == (None, [])
    context._initialized = True
    config.experimental.get_memory_info.side_effect = [{"peak": 50}, {"peak": 20}]
    frameworks.reset_peaks()
    config.experimental.reset_memory_stats.assert_called_once_with("GPU:0")
    assert frameworks.own_gpu_use() == FrameworkUse(50, 20, 50)


def test_the_users_own_settings_are_left_out():
    assert frameworks.sharing_environment({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}) == {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true"
    }


@pytest.mark.parametrize(
    ("module", "environ", "phrase"),
    [
        ("jax", {}, "75%"),
        ("jax", {"XLA_CLIENT_MEM_FRACTION": ".9"}, "90%"),
        ("jax", {"XLA_CLIENT_MEM_FRACTION": "most"}, "75%"),
        ("tensorflow", {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}, "ALLOW_GROWTH=true"),
        ("catboost", frameworks.sharing_environment({}), "gpu_ram_part"),
    ],
)
def test_a_greedy_allocator_is_named(load, module, environ, phrase):
    assert frameworks.greedy_allocator(environ) is None
    load(module, SimpleNamespace())
    assert phrase in frameworks.greedy_allocator(environ)


@pytest.mark.parametrize(
    ("module", "environ"),
    [
        ("jax", frameworks.sharing_environment({})),
        ("jax", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}),
        ("jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}),
        ("tensorflow", frameworks.sharing_environment({})),
    ],
)
def test_a_tamed_allocator_is_not(load, module, environ):
    load(module, SimpleNamespace())
    assert frameworks.greedy_allocator(environ) is None
