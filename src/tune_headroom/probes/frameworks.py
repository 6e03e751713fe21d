"""What the GPU frameworks in this process say of their own memory.

Runs inside a trial. It never imports a framework and never starts CUDA.
"""

import ctypes
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_JAX_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_FRACTION = 0.75
_FRAGMENTATION = 1.25


@dataclass(frozen=True, slots=True)
class FrameworkUse:
    """Bytes on one card, without the CUDA context."""

    held: int
    """What the allocator has taken from the card now, its cache included."""
    peak_needed: int
    """The peak of live allocations."""
    peak_held: int


_ByCard = Iterator[tuple[int, FrameworkUse]]

# High-water marks by card, for the frameworks that keep none.
_cupy_peaks: dict[int, int] = defaultdict(int)
_tensorflow_held: dict[int, int] = defaultdict(int)


def own_gpu_use() -> FrameworkUse | None:
    """This process's use of its busiest card, or None if no known framework is using CUDA."""
    cards: dict[int, list[FrameworkUse]] = defaultdict(list)
    for reader in (_torch_use, _cupy_use, _jax_use, _tensorflow_use):
        # A framework may be half imported, or a version we do not know; the trial must not suffer.
        with suppress(Exception):
            for card, use in reader():
                cards[card].append(use)
    totals = [
        FrameworkUse(
            held=sum(use.held for use in uses),
            peak_needed=sum(use.peak_needed for use in uses),
            peak_held=sum(use.peak_held for use in uses),
        )
        for uses in cards.values()
    ]
    return max(totals, key=lambda use: (use.held, use.peak_held), default=None)


def without_cache(held: int, use: FrameworkUse) -> int:
    """What of `held` the allocator could not do without at its peak."""
    return min(held, int(_FRAGMENTATION * use.peak_needed))


def release_cache() -> None:
    """Give cached blocks that are not in use back to the card. JAX and TensorFlow cannot."""
    with suppress(Exception):
        if _torch_cards():
            sys.modules["torch"].cuda.empty_cache()
    with suppress(Exception):
        _on_cupy_pools(lambda pool: pool.free_all_blocks())


def reset_peaks() -> None:
    """Start the peaks afresh for a reused actor's next trial. JAX's cannot be reset."""
    _cupy_peaks.clear()
    with suppress(Exception):
        for card in _torch_cards():
            sys.modules["torch"].cuda.reset_peak_memory_stats(card)
    with suppress(Exception):
        for card, _ in _tensorflow_use():
            sys.modules["tensorflow"].config.experimental.reset_memory_stats(f"GPU:{card}")


def sharing_environment(user_env: Mapping[str, str]) -> dict[str, str]:
    """The variables that stop TensorFlow and JAX taking a card up front, less the user's own."""
    return {name: value for name, value in _SHARING.items() if name not in user_env}


def greedy_allocator(environ: Mapping[str, str]) -> str | None:
    """Why this process takes most of a card up front, with the remedy; None if it does not."""
    if "jax" in sys.modules and (fraction := _jax_preallocation(environ)) > 0.5:
        return (
            f"JAX takes {fraction:.0%} of the card up front; "
            "set XLA_PYTHON_CLIENT_PREALLOCATE=false to share it"
        )
    if "tensorflow" in sys.modules and environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
        return (
            "TensorFlow takes nearly the whole card up front; "
            "set TF_FORCE_GPU_ALLOW_GROWTH=true to share it"
        )
    if "catboost" in sys.modules:
        return (
            "CatBoost takes 95% of the card's free memory by default; "
            "pass it a smaller gpu_ram_part to share the card"
        )
    return None


def _jax_preallocation(environ: Mapping[str, str]) -> float:
    if (
        environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
        or environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform"
        or environ.get("JAX_PLATFORMS") == "cpu"
    ):
        return 0.0
    for name in _JAX_FRACTIONS:
        with suppress(KeyError, ValueError):
            return float(environ[name])
    return _JAX_DEFAULT_FRACTION


def _torch_cards() -> range:
    torch = sys.modules.get("torch")
    return range(torch.cuda.device_count() if torch and torch.cuda.is_initialized() else 0)


def _torch_use() -> _ByCard:
    for card in _torch_cards():
        stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict(card)
        reserved, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        yield card, FrameworkUse(reserved["current"], allocated["peak"], reserved["peak"])


def _cupy_use() -> _ByCard:
    for card, held in _on_cupy_pools(lambda pool: pool.total_bytes()).items():
        # Live bytes sampled now and then would miss every temporary, so the pool stands for them.
        peak = _cupy_peaks[card] = max(_cupy_peaks[card], held)
        yield card, FrameworkUse(held, peak, peak)


def _on_cupy_pools(action: Callable[[Any], Any]) -> dict[int, Any]:
    """CuPy's pool answers for the thread's current card, and selecting one makes a context."""
    cupy = sys.modules.get("cupy")
    cards = _cards_with_context() if cupy else []
    if not cupy or not cards:
        return {}
    runtime = cupy.cuda.runtime
    current = runtime.getDevice()
    results = {}
    try:
        for card in cards:
            runtime.setDevice(card)
            results[card] = action(cupy.get_default_memory_pool())
    finally:
        if current in cards:
            runtime.setDevice(current)
    return results


def _cards_with_context() -> list[int]:
    if sys.platform == "win32":
        cuda = ctypes.CDLL("nvcuda.dll")
    else:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)):  # Fails until someone has called cuInit.
        return []
    return [
        card
        for card in range(count.value)
        if not cuda.cuDevicePrimaryCtxGetState(card, ctypes.byref(flags), ctypes.byref(active))
        and active.value
    ]


def _jax_use() -> _ByCard:
    # Every public way to list devices would start the backend.
    bridge = sys.modules.get("jax._src.xla_bridge")
    backend = bridge._backends.get("cuda") if bridge else None
    for device in backend.local_devices() if backend else ():
        if stats := device.memory_stats():
            needed = stats["peak_bytes_in_use"]
            held = stats.get("pool_bytes", stats["bytes_in_use"])
            peak_held = stats.get("peak_pool_bytes", needed)
            yield device.local_hardware_id, FrameworkUse(held, needed, peak_held)


def _tensorflow_use() -> _ByCard:
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager.context_safe() if eager else None
    if context is None or not context._initialized:
        return
    config = sys.modules["tensorflow"].config
    for card in range(len(config.list_logical_devices("GPU"))):
        needed = config.experimental.get_memory_info(f"GPU:{card}")["peak"]
        # It does not tell the size of its pool, but never gives back what it once needed.
        held = _tensorflow_held[card] = max(_tensorflow_held[card], needed)
        yield card, FrameworkUse(held, needed, held)
