"""Take memory and time on a stand-in card, and fail as PyTorch does. No real memory is used."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

from integration.fakegpu import library
from tune_headroom.units import GiB, MiB

_NO_ROOM, _NO_CONTEXT = 1, 2
_allocated: dict[int, int] = {}


class OutOfMemoryError(RuntimeError):
    pass


class AcceleratorError(RuntimeError):
    pass


@dataclass
class Allocation:
    """Held until it is freed or its process dies."""

    device: int
    nbytes: int

    def __enter__(self) -> "Allocation":
        return self

    def __exit__(self, *_: object) -> None:
        free(self)


def init() -> None:
    """Start CUDA without making a context, as `torch.cuda.is_available()` does."""
    _library().cuInit(0)


def allocate(nbytes: float, device: int = 0) -> Allocation:
    """Allocate on this process's `device`th visible card, making a context there if need be."""
    if nbytes < 0:
        raise ValueError(f"Cannot allocate {nbytes} bytes.")
    if not _library().fake_device(device):
        raise RuntimeError("No CUDA GPUs are available")
    result, (capacity, unused, held) = _change(device, int(nbytes))
    if result == _NO_CONTEXT:
        raise AcceleratorError("CUDA error: out of memory")
    if result == _NO_ROOM:
        raise OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_size(nbytes)}. GPU {device} has a total "
            f"capacity of {_size(capacity)} of which {_size(unused)} is free. Including "
            f"non-PyTorch memory, this process has {_size(held)} memory in use. Of the allocated "
            f"memory {_size(_allocated.get(device, 0))} is allocated by PyTorch, and 0 bytes is "
            "reserved by PyTorch but unallocated."
        )
    return Allocation(device, int(nbytes))


def free(allocation: Allocation) -> None:
    _change(allocation.device, -allocation.nbytes)
    allocation.nbytes = 0


def work(seconds: float, share: float = 1.0, device: int = 0) -> None:
    """Wait for kernels that take `seconds` on an idle card, and keep `share` of it busy.

    Once the shares of all that are at work on a card add up to more than 1, each takes that many
    times longer.
    """
    if not (0 <= seconds < 3600 and 0 < share <= 1):
        raise ValueError(f"Cannot work for {seconds} s on a share of {share}.")
    allocate(0, device)
    driver = _library()
    driver.fake_work(driver.fake_device(device), ctypes.c_double(seconds), ctypes.c_double(share))


def _change(device: int, nbytes: int) -> tuple[int, list[int]]:
    report = (ctypes.c_uint64 * 3)()
    result = _library().fake_take(device, ctypes.c_int64(nbytes), report)
    if not result:
        _allocated[device] = _allocated.get(device, 0) + nbytes
    return result, list(report)


def _directory() -> Path:
    if "FAKEGPU_DIR" not in os.environ:
        raise RuntimeError("No stand-in cards: start this process with FakeCards.env.")
    return Path(os.environ["FAKEGPU_DIR"])


def _library() -> ctypes.CDLL:
    return library.load(_directory())


def _size(nbytes: float) -> str:
    if nbytes <= 1024:
        return f"{nbytes:.0f} bytes"
    return f"{nbytes / GiB:.2f} GiB" if nbytes > GiB else f"{nbytes / MiB:.2f} MiB"
