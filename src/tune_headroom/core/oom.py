"""Recognise each library's out-of-memory error by class name and text, importing none of them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tune_headroom.units import TiB

Kind = Literal["host", "gpu"]


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    kind: Kind
    requested: int | None = None
    """The size of the allocation that failed."""
    held: int | None = None
    """What the message says this process held."""
    certain: bool = True
    """False where the same error has other causes too."""
    killed: bool = False
    """Ray's monitor ended a process, which shows by itself that a limit was reached."""
    device: int | None = None
    """The card, as the process that failed numbers them."""


@dataclass(frozen=True, slots=True)
class _Sign:
    classes: str
    """Names separated by spaces; the error must be, or derive from, one of them."""
    text: str
    kind: Kind | None
    """None where the error reads the same for both."""
    certain: bool = True
    killed: bool = False


_JAX = "JaxRuntimeError XlaRuntimeError"
_TENSORFLOW_OOM = r"OOM when allocating|failed to allocate memory|Out of memory"
_NCCL_OOM = r"(Cuda|HIP) failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)"
_CUDNN = (
    r"CUDNN_STATUS_(NOT_SUPPORTED|INTERNAL_ERROR)|[Uu]nable to find an engine to execute"
    r"|Unable to find a valid cuDNN algorithm"
)
_CHILD = (
    "CalledProcessError BrokenProcessPool TerminatedWorkerError ProcessExitedException "
    "ChildFailedError"
)

# The first match counts.
_SIGNS = (
    _Sign("ray.exceptions.OutOfMemoryError", "", "host", killed=True),
    _Sign("RuntimeError", r"DefaultCPUAllocator: (can't allocate|not enough) memory", "host"),
    _Sign("RuntimeError OutOfMemoryError", r"(CUDA|HIP) out of memory", "gpu"),
    _Sign("RuntimeError AcceleratorError", r"(CUDA|HIP) (driver )?error: out of memory", "gpu"),
    _Sign("RuntimeError OutOfMemoryError", r"Allocation on device .*exceed allowed memory", "gpu"),
    _Sign("RuntimeError", r"Triton Error \[(CUDA|HIP)\]:[^\n]* out of memory", "gpu"),
    _Sign(f"RuntimeError DistBackendError {_JAX}", _NCCL_OOM, "gpu"),
    _Sign("InternalError", r"Dst tensor is not initialized", "gpu"),
    _Sign("RuntimeError", r"CUDNN_STATUS_\w*HOST_ALLOCATION_FAILED", "host"),
    _Sign("RuntimeError", r"CUDNN_STATUS_\w*ALLOC(ATION)?_FAILED", "gpu"),
    _Sign("MemoryError OutOfMemoryError", r"Out of memory allocating", "gpu"),
    _Sign(
        "MemoryError RuntimeError CUDARuntimeError CUDADriverError XGBoostError",
        r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory",
        "gpu",
    ),
    _Sign("ResourceExhaustedError", r"OOM when allocating.* by allocator (GPU|gpu_async)", "gpu"),
    _Sign("ResourceExhaustedError", r"OOM when allocating.* by allocator \w*(cpu|host)", "host"),
    _Sign("ResourceExhaustedError", _TENSORFLOW_OOM, None),
    _Sign(_JAX, r"RESOURCE_EXHAUSTED: Out of memory .* with allocator GPU", "gpu"),
    _Sign(_JAX, r"RESOURCE_EXHAUSTED.*Out of memory allocating \d+ bytes", "host"),
    _Sign(_JAX, r"RESOURCE_EXHAUSTED.*([Oo]ut of memory|[Ff]ailed to allocate)", None),
    _Sign("ValueError", r"^RESOURCE_EXHAUSTED: Out of memory while trying to allocate", None),
    _Sign("XGBoostError", r"Memory allocation error on worker", "gpu"),
    _Sign("LightGBMError", r"\[CUDA\] out of memory", "gpu"),
    _Sign("CatBoostError", r"TOutOfMemoryError|Out of memory\. Requested|CUDA error 2:", "gpu"),
    _Sign(
        "XGBoostError LightGBMError CatBoostError",
        r"bad_alloc|bad allocation|Out of Host Memory",
        "host",
    ),
    _Sign("MemoryError _ArrayMemoryError", "", "host"),
    _Sign("OSError", r"^\[Errno 12\]|^\[WinError (8|1455)\]", "host"),
    _Sign("RuntimeError", r"unable to mmap .* Cannot allocate memory \(12\)", "host"),
    _Sign("RuntimeError", r"CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)", "gpu", certain=False),
    _Sign("RuntimeError", _CUDNN, "gpu", certain=False),
    _Sign(
        "RuntimeError",
        r"DataLoader worker .* (killed by signal: Killed|exited unexpectedly)",
        "host",
        certain=False,
    ),
    _Sign("WorkerHealthCheckFailedError WorkerCrashedError", "", "host", certain=False),
    # A shell gives 137 for a command that was killed.
    _Sign(_CHILD, r"SIGKILL|exit status 137|terminated abruptly", "host", certain=False),
    _Sign(_CHILD, "", "gpu", certain=False),
)

_SIZE = r"(\d[\d,]*(?:\.\d+)?(?:e\+\d+)?)\.? ?([KMGTPE]i?B|bytes|B)?"
_REQUESTED = re.compile(
    rf"(?:to allocate|memory allocating|Requested(?: memory:| +:)?|CUDA [cm]alloc) {_SIZE}"
)
_DEVICE = re.compile(r"(?:\. GPU |\(GPU |on device |allocator GPU_)(\d+)")
_HELD = (
    re.compile(rf"this process has {_SIZE} memory in use"),
    re.compile(rf"{_SIZE} (?:is allocated by PyTorch|is reserved by PyTorch but unallocated)"),
    re.compile(rf"{_SIZE} reserved in total by PyTorch"),
    re.compile(rf"(?:allocated so far|Currently allocated +): {_SIZE}"),
)
_TENSOR = re.compile(r"tensor with shape ?\[([\d,]+)\] and type ([a-z]+)(\d*)")
_TYPE_BITS = {"float": 32, "double": 64, "half": 16, "bool": 8}
# In a printed traceback, an error follows the indented frames and runs to the next paragraph.
_PRINTED_ERROR = re.compile(r"^  .*\n([A-Za-z_][\w.]*)(?:: (.*(?:\n.+)*))?$", re.MULTILINE)


def recognise(error: BaseException, *, used_gpu: bool = False) -> OutOfMemory | None:
    """The memory failure behind `error`, if any.

    `used_gpu` settles the errors that read the same on host and card.
    """
    found = [
        OutOfMemory(
            sign.kind or ("gpu" if used_gpu else "host"),
            _requested(text),
            _held(text),
            sign.certain,
            sign.killed,
            int(device[1]) if (device := _DEVICE.search(text)) else None,
        )
        for classes, text in _unwrap(error, set())
        if (sign := _find_sign(classes, text))
    ]
    return max(found, key=lambda failure: failure.certain, default=None)


def _find_sign(classes: set[str], text: str) -> _Sign | None:
    for sign in _SIGNS:
        if not classes.isdisjoint(sign.classes.split()) and re.search(sign.text, text, re.DOTALL):
            return sign
    return None


def _unwrap(error: object, seen: set[int]) -> Iterator[tuple[set[str], str]]:
    """The class names and text of `error` and of everything that led to it."""
    if not isinstance(error, BaseException) or id(error) in seen:
        return
    seen.add(id(error))
    classes = {
        name
        for cls in type(error).__mro__
        for name in (cls.__name__, f"{cls.__module__}.{cls.__name__}")
    }
    # Ray's wrapper passes for its cause's class, but its text quotes the user's source lines.
    from_ray = not classes.isdisjoint({"RayTaskError", "UnserializableException"})
    if not from_ray:
        yield classes, _text(error)
    failures = getattr(error, "worker_failures", None)
    for inner in (
        getattr(error, "cause", None),
        getattr(error, "controller_failure", None),
        getattr(error, "health_check_failure", None),
        *(failures.values() if isinstance(failures, dict) else ()),
        *(getattr(error, "exceptions", ()) if "BaseExceptionGroup" in classes else ()),
        error.__cause__,
        None if error.__suppress_context__ else error.__context__,
    ):
        yield from _unwrap(inner, seen)
    if from_ray:
        # Pickling drops an error's chain, and the driver may lack its class; the text has both.
        yield from _printed(getattr(error, "traceback_str", None) or _text(error))
    elif "ProcessRaisedException" in classes:
        yield from _printed(_text(error))
    elif "CalledProcessError" in classes:
        for output in (getattr(error, name, None) or "" for name in ("stderr", "output")):
            yield from _printed(
                output.decode(errors="replace") if isinstance(output, bytes) else str(output)
            )


def _printed(traceback: str) -> Iterator[tuple[set[str], str]]:
    for name, text in _PRINTED_ERROR.findall(traceback):
        yield {name, name.rpartition(".")[2]}, text


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A broken __str__ is the user's to see, and no memory failure.
        return ""


def _requested(text: str) -> int | None:
    if size := _REQUESTED.search(text):
        return _to_bytes(size[1], size[2])
    if (tensor := _TENSOR.search(text)) and (bits := tensor[3] or _TYPE_BITS.get(tensor[2])):
        return math.prod(map(int, re.findall(r"\d+", tensor[1]))) * int(bits) // 8
    return None


def _held(text: str) -> int | None:
    for pattern in _HELD:
        sizes = [_to_bytes(*size) for size in pattern.findall(text)]
        # Where NVML gives no size, PyTorch prints its "not available" value as 16 EiB.
        if sizes and sum(sizes) < 1024 * TiB:
            return sum(sizes)
    return None


def _to_bytes(number: str, unit: str | None) -> int:
    """These libraries all mean powers of 1024, whether they write MiB or MB."""
    power = "KMGTPE".find(unit[0]) + 1 if unit else 0
    return round(float(number.replace(",", "")) * (1 << 10 * power))
