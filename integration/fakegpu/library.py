"""Build and load the stand-in driver."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

NVML = "libnvidia-ml.so.1"
_SOURCE = Path(__file__).with_name("driver.c")


def build() -> Path:
    """The built library, compiled once for each version of its source."""
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"fakegpu-{os.getuid()}-{digest}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", partial, _SOURCE], check=True)
        partial.rename(built)
    return built


@functools.cache
def load(directory: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(directory / NVML))
    library.fake_used.restype = library.fake_peak.restype = ctypes.c_uint64
    return library
