"""Build and load the one library that stands in for NVML, the driver and the CUDA runtime."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

NVML = "libnvidia-ml.so.1"
CUDA = "libcuda.so.1"
_HERE = Path(__file__).parent
_CUDA_FUNCTION = re.compile(r" U ((?:__)?cuda[A-Z]\w+|cublas\w+|cu[A-Z]\w+)")


def has_cuda_pytorch() -> bool:
    """Whether this interpreter has a build of PyTorch for CUDA 13. Does not import it."""
    try:
        return all(map(Path.exists, [_installed("torch", "torch/lib/libc10_cuda.so"), *_headers()]))
    except PackageNotFoundError:
        return False


def build(pytorch: bool = False) -> Path:
    """The built library, compiled once for each version of its sources and of PyTorch."""
    if pytorch and not has_cuda_pytorch():
        raise RuntimeError("This needs a CUDA build of PyTorch: pip install -e '.[torch-cuda]'")
    digest = hashlib.sha256(distribution("torch").version.encode() if pytorch else b"")
    for source in sorted([*_HERE.glob("*.[ch]"), Path(__file__)]):
        digest.update(source.read_bytes())
    built = Path(tempfile.gettempdir(), f"fakegpu-{os.getuid()}-{digest.hexdigest()[:16]}.so")
    if not built.exists():
        with tempfile.TemporaryDirectory() as scratch:
            partial = Path(scratch, built.name)
            sources = [_HERE / name for name in ("ledger.c", "nvml.c", "driver.c")]
            sources += _runtime(Path(scratch)) if pytorch else []
            options = ["-shared", "-fPIC", "-O1", "-Wall", "-Wl,-Bsymbolic", "-pthread"]
            subprocess.run(["cc", *options, "-o", partial, *sources, "-lm", "-ldl"], check=True)
            partial.rename(built)
    return built


@functools.cache
def load(directory: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(directory / NVML))
    library.fake_used.restype = library.fake_peak.restype = ctypes.c_uint64
    return library


def _runtime(scratch: Path) -> list[str | Path]:
    """The compiler's further arguments."""
    libraries = _installed("torch", "torch/lib").glob("lib*.so")
    imports = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    defaults = scratch / "defaults.c"
    defaults.write_text(
        "int cuInit(unsigned flags);\n"
        + "".join(map(_default, sorted(set(_CUDA_FUNCTION.findall(imports)) - {"cuInit"})))
    )
    return [*(f"-isystem{folder}" for folder in _headers()), _HERE / "runtime.c", defaults]


def _headers() -> list[Path]:
    """No toolkit is needed: PyTorch depends on these."""
    return [
        _installed("nvidia-cuda-runtime", "nvidia/cu13/include"),
        _installed("triton", "triton/backends/nvidia/include"),
    ]


def _default(name: str) -> str:
    """What `runtime.c` does not define succeeds. All but the loader's calls start CUDA."""
    start = "" if name.startswith("__") else "cuInit(0);"
    return f"__attribute__((weak)) long {name}(void) {{ {start} return 0; }}\n"


def _installed(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(path)))
