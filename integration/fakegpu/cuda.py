"""Take memory on a stand-in card, and fail as PyTorch does. No real memory is used."""

import ctypes
import functools
import mmap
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
    _visible_entries()
    _map("nvidiactl")
    _open("nvidia-uvm")


def allocate(nbytes: float, device: int = 0) -> Allocation:
    """Allocate on this process's `device`th visible card, making a context there if need be."""
    if nbytes < 0:
        raise ValueError(f"Cannot allocate {nbytes} bytes.")
    init()
    entries = _visible_entries()
    selected = _library().fake_select(entries[device].encode()) if device < len(entries) else 0
    if not selected:
        raise RuntimeError("No CUDA GPUs are available")
    _map("nvidia-uvm")
    result, (capacity, unused, held) = _change(selected, int(nbytes))
    if result == _NO_CONTEXT:
        raise AcceleratorError("CUDA error: out of memory")
    if result == _NO_ROOM:
        raise OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_size(nbytes)}. GPU {device} has a total "
            f"capacity of {_size(capacity)} of which {_size(unused)} is free. Including "
            f"non-PyTorch memory, this process has {_size(held)} memory in use. Of the allocated "
            f"memory {_size(_allocated.get(selected, 0))} is allocated by PyTorch, and 0 bytes is "
            "reserved by PyTorch but unallocated."
        )
    return Allocation(selected, int(nbytes))


def free(allocation: Allocation) -> None:
    _change(allocation.device, -allocation.nbytes)
    allocation.nbytes = 0


def _change(device: int, nbytes: int) -> tuple[int, list[int]]:
    report = (ctypes.c_uint64 * 3)()
    result = _library().fake_allocate(device, ctypes.c_int64(nbytes), report)
    if not result:
        _allocated[device] = _allocated.get(device, 0) + nbytes
    return result, list(report)


def _directory() -> Path:
    if "FAKEGPU_DIR" not in os.environ:
        raise RuntimeError("No stand-in cards: start this process with FakeCards.env.")
    return Path(os.environ["FAKEGPU_DIR"])


def _library() -> ctypes.CDLL:
    return library.load(_directory())


@functools.cache
def _visible_entries() -> list[str]:
    """CUDA reads the variable once."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")


# A real CUDA process shows in /proc by the device files that it keeps open and mapped.
@functools.cache
def _open(device_file: str) -> int:
    return os.open(_directory() / device_file, os.O_RDONLY)


@functools.cache
def _map(device_file: str) -> mmap.mmap:
    return mmap.mmap(_open(device_file), 0, access=mmap.ACCESS_READ)


def _size(nbytes: float) -> str:
    if nbytes <= 1024:
        return f"{nbytes:.0f} bytes"
    return f"{nbytes / GiB:.2f} GiB" if nbytes > GiB else f"{nbytes / MiB:.2f} MiB"
