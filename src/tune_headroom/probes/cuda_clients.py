"""Whether a local process uses CUDA, seen from outside it and without NVML."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

# CUDA opens these as it starts, on Linux and on WSL2. NVML alone opens only the other devices.
_CUDA_DEVICES = ("/nvidia-uvm", "/dxg")


def uses_cuda(pid: int) -> bool | None:
    """None where we may not look. A process that does not exist uses nothing."""
    try:
        descriptors = list(Path(f"/proc/{pid}/fd").iterdir())
    except OSError as error:
        gone = isinstance(error, FileNotFoundError | ProcessLookupError)
        return False if gone and psutil.LINUX else None
    for descriptor in descriptors:
        with suppress(OSError):
            if os.fspath(descriptor.readlink()).endswith(_CUDA_DEVICES):
                return True
    return False


def process_name(pid: int) -> str | None:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return None
