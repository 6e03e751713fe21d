"""Puts the card's gate into PyTorch and CuPy, whenever the trial comes to load them."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from tune_headroom.faults import describe
from tune_headroom.trial.card_gate import CardGate
from tune_headroom.trial.redirect import import_entries

_Malloc = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
_OUT_OF_MEMORY = 2
_UNLOCKED = "release_lock_on_cudamalloc"
"""Without it a thread that reads the allocator's figures would deadlock with one that waits."""


def install(gate: CardGate) -> None:
    def contained(hook: Callable[[CardGate, Any], str | None], module: Any) -> None:
        try:
            obstacle = hook(gate, module)
        except Exception as error:
            obstacle = f"this build of {module.__name__} cannot be hooked ({describe(error)})"
        if obstacle:
            gate.stand_down(obstacle)

    def when_cuda_starts(torch: Any) -> None:
        # Until then the trial may still choose its allocator's settings.
        if later := getattr(torch.cuda, "_lazy_call", None):
            later(lambda: contained(_hook_torch, torch))

    wrapt.register_post_import_hook(when_cuda_starts, "torch")
    wrapt.register_post_import_hook(lambda cupy: contained(_hook_cupy, cupy), "cupy")


def _hook_torch(gate: CardGate, torch: Any) -> str | None:
    if sys.platform != "linux" or not torch.version.cuda:
        return "PyTorch is guarded only on Linux with CUDA"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"PyTorch uses the {backend} allocator"
    if torch.cuda.device_count() != 1:
        return "it can see several cards"
    settings = torch._C._cuda_memorySnapshot(None)["allocator_settings"]
    if settings["expandable_segments"]:
        return "PyTorch uses expandable_segments"
    if _UNLOCKED in (given := settings["PYTORCH_CUDA_ALLOC_CONF"]) and not settings[_UNLOCKED]:
        return f"{_UNLOCKED} is switched off"

    library = Path(torch.__file__).with_name("lib") / "libc10_cuda.so"
    entry, last_error = import_entries(library, "cudaMalloc", "cudaGetLastError")
    # Settings that are not given again go back to their defaults.
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (configure or torch._C._cuda_cudaCachingAllocator_set_allocator_settings)(
        f"{given},{_UNLOCKED}:True".lstrip(",")
    )
    hook = _TorchHook(gate, torch, _Malloc(entry.value or 0), last_error.value or 0)
    entry.value = ctypes.cast(hook.callback, ctypes.c_void_p).value
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook.after_step)

    def capture_begin(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        gate.before_capture()
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
    return None


class _TorchHook:
    def __init__(self, gate: CardGate, torch: Any, malloc: Any, last_error: int) -> None:
        self._gate = gate
        self._malloc = malloc
        self._clear_error = ctypes.CFUNCTYPE(ctypes.c_int)(last_error)
        self._is_capturing = torch.cuda.is_current_stream_capturing
        self._is_compiling = torch.compiler.is_compiling
        self._set_tracer = torch._C._dynamo.eval_frame.set_eval_frame
        self.callback = _Malloc(self._allocate)
        # PyTorch may call it until the process is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _allocate(self, address: int, size: int) -> int:
        code = _OUT_OF_MEMORY

        def take() -> bool:
            nonlocal code
            if (code := self._malloc(address, size)) == _OUT_OF_MEMORY:
                self._clear_error()
            return bool(code != _OUT_OF_MEMORY)

        # An exception that left here would give PyTorch an arbitrary code.
        try:
            # A capture that was begun from C++ shows only here.
            if self._untraced(self._is_capturing):
                self._gate.before_capture()
            self._untraced(self._gate.allocate, size, take)
        except Exception as error:
            self._gate.stand_down(f"its hook failed ({describe(error)})")
            code = code and self._malloc(address, size)
        except BaseException:
            pass
        return code

    def after_step(self, *_: object) -> None:
        if not self._is_compiling():
            try:
                self._untraced(self._gate.end_step)
            except Exception as error:
                self._gate.stand_down(f"its hook failed ({describe(error)})")

    def _untraced(self, action: Callable[..., object], *arguments: object) -> object:
        """Under `torch.compile`, Dynamo would set about compiling our own code."""
        tracer = self._set_tracer(None)
        try:
            return action(*arguments)
        finally:
            self._set_tracer(tracer)


def _hook_cupy(gate: CardGate, cupy: Any) -> str | None:
    pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != pool.malloc:
        return "CuPy has another allocator"

    class Waiting(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "tune-headroom"

        def alloc_preprocess(self, mem_size: int, **_: object) -> None:
            """Called only for what the pool must take from the card."""
            if cupy.cuda.get_current_stream().is_capturing():
                gate.before_capture()
            if not gate.allocate(mem_size, lambda: True, counted=True):
                raise cupy.cuda.memory.OutOfMemoryError(mem_size, pool.total_bytes() - mem_size)

    waiting = Waiting()

    def malloc(size: int) -> object:
        # A hook holds for one thread only.
        with waiting:
            return pool.malloc(size)

    cupy.cuda.set_allocator(malloc)
    return None
