"""What the fork server imports, and whether it is still safe to fork afterwards."""

import ctypes
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import PathFinder

_WORKER = "tune_headroom._ray.worker"
_RAY_TUNE = "tune_headroom._ray.tune.trainable"
_READ_DEVICES_ON_IMPORT = {"torch", "tensorflow", "jax", "cupy"}
_CUDA_NOT_INITIALIZED = 3
_THREADS = "OMP_NUM_THREADS"
_LIBRARIES_WITHIN_S = 25
"""Ray ends a worker that takes a minute to register, and a network disk can be that slow."""


class _ShadowWatch:
    """Notes if an import is asked for that a trial would find in one of the job's folders."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.shadowed = False
        self._folders = list(folders)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        theirs = None if path else PathFinder.find_spec(name, self._folders)
        if theirs is not None and theirs.origin is not None:
            ours = PathFinder.find_spec(name)
            self.shadowed |= ours is None or ours.origin != theirs.origin


def preload(threads: str, libraries: Sequence[str], folders: Sequence[str]) -> bool:
    """Tells if this process is safe to fork. `folders` come first on a trial's path."""
    # Ray sets this once an actor is placed, but NumPy and Arrow size their pools on import.
    unset = _THREADS not in os.environ
    os.environ.setdefault(_THREADS, threads)
    gc.disable()
    import_module(_WORKER)
    sys.meta_path.insert(0, watch := _ShadowWatch(folders))
    safe = _load_ray_tune() and (not libraries or _load_libraries(libraries))
    sys.meta_path.remove(watch)
    # Otherwise each fork's first collection would copy every page that holds an object.
    gc.freeze()
    gc.enable()
    if unset:
        del os.environ[_THREADS]
    return safe and not watch.shadowed


def reseed() -> None:
    """Python reseeds `random` in a fork, but these would give every trial the same numbers."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def fork() -> int:
    # Python counts OpenBLAS's and Arrow's own threads, which are ready for a fork.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _load_ray_tune() -> bool:
    import_module(_RAY_TUNE)
    if threading.active_count() > 1 or _READ_DEVICES_ON_IMPORT & sys.modules.keys():
        return False
    return _forks_draw_their_own_ids()


def _forks_draw_their_own_ids() -> bool:
    """A Ray whose generator is not reseeded would give two trials one placement group."""
    draw = sys.modules["ray"].UniqueID.from_random
    reader, writer = os.pipe()
    if not fork():
        os.write(writer, draw().binary())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        return pipe.read() not in (b"", draw().binary())


def _load_libraries(libraries: Sequence[str]) -> bool:
    """A fork would lack any thread that they start, and share any file or device they open."""
    threads, files = _what_outlasts_a_fork()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(_LIBRARIES_WITHIN_S)
    try:
        for name in libraries:
            import_module(name)
    except SystemExit:
        return False
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    threads_now, files_now = _what_outlasts_a_fork()
    return threads_now <= threads and files_now <= files and _gpus_are_untouched()


def _gpus_are_untouched() -> bool:
    """CUDA reads CUDA_VISIBLE_DEVICES as it starts, and cannot be used in a fork from then on."""
    build = sys.modules.get("torch.version")
    if getattr(build, "hip", None) or getattr(build, "xpu", None):
        return False  # There is no such check for AMD's and Intel's drivers.
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_NOT_INITIALIZED)


def _what_outlasts_a_fork() -> tuple[int, int]:
    """Counts threads and open files. A pool that is ready for a fork ends its threads at one."""
    if not (child := fork()):
        os._exit(0)
    os.waitpid(child, 0)
    threads, files = (len(os.listdir(f"/proc/self/{part}")) for part in ("task", "fd"))  # noqa: PTH208
    return threads, files
