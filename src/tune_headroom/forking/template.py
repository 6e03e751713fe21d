"""The script of the process that imports Ray Tune once, and forks an actor for each trial."""

import os
import sys

if __name__ == "__main__":
    # As if Python had been started on the worker's own script.
    del sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))  # noqa: PTH120

import gc
import json
import runpy
import select
import signal
import socket
import threading
import time
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tune_headroom.node.slot import WORKER_VARIABLE, fork_path

_PRELOADED = ("ray._private.workers.default_worker", "tune_headroom.tune.internals.trainable")
_READ_DEVICES_ON_IMPORT = {"torch", "tensorflow", "jax", "cupy"}
_THREADS = "OMP_NUM_THREADS"
_LOOK_EVERY_S = 0.2
_IDLE_S = 5.0

Request = tuple[str, list[str]]
"""A worker's id in the sweep, and its arguments."""


def main() -> None:
    *arguments, descriptor, threads, worker = sys.argv
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    address, environ = Path(listener.getsockname()), dict(os.environ)
    sweep = environ[WORKER_VARIABLE].partition("/")[0]
    fit = False
    with suppress(Exception):
        fit = _preload(threads)
    if not fit:
        address.with_suffix(".unfit").touch()
        environ[WORKER_VARIABLE] = f"{sweep}/{worker}"
        os.execve(sys.executable, [sys.executable, *arguments], environ)

    with listener:
        worker, sys.argv = _serve(listener, address, (worker, arguments))
    os.environ[WORKER_VARIABLE] = f"{sweep}/{worker}"
    with suppress(OSError):
        fork_path(address.parent, int(worker)).write_text(str(os.getpid()))
    # Python reseeds `random` in a fork, but NumPy would give every trial the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _preload(threads: str) -> bool:
    """Tells if this process is safe to fork."""
    # Ray sets this once an actor is placed, but NumPy and Arrow size their pools on import.
    unset = _THREADS not in os.environ
    os.environ.setdefault(_THREADS, threads)
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    # Otherwise each fork's first collection would copy every page that holds an object.
    gc.freeze()
    gc.enable()
    if unset:
        del os.environ[_THREADS]
    if threading.active_count() > 1 or _READ_DEVICES_ON_IMPORT & sys.modules.keys():
        return False
    return _forks_draw_their_own_ids()


def _forks_draw_their_own_ids() -> bool:
    """A Ray whose generator is not reseeded would give two trials one placement group."""
    draw = sys.modules["ray"].UniqueID.from_random
    reader, writer = os.pipe()
    if _is_fork():
        os.write(writer, draw().binary())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        return pipe.read() not in (b"", draw().binary())


def _serve(listener: socket.socket, address: Path, first: Request) -> Request:
    """Returns in each fork. The template itself exits once it is of no more use."""
    raylet, needed_at = os.getppid(), time.monotonic()
    if _is_fork():
        return first
    while os.getppid() == raylet and address.exists() and time.monotonic() - needed_at < _IDLE_S:
        if select.select([listener], [], [], _LOOK_EVERY_S)[0]:
            with suppress(OSError, ValueError), listener.accept()[0] as connection:
                with connection.makefile("rb") as stream:
                    worker, arguments = json.load(stream)
                if _is_fork():
                    _take_over_from(connection)
                    return worker, arguments
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            needed_at = time.monotonic()
    os._exit(0)


def _is_fork() -> bool:
    leads_group = os.getpgrp() == os.getpid()
    # Python counts OpenBLAS's and Arrow's own threads, which are ready for a fork.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork():
            return False
    if leads_group:
        # Ray ends a worker's whole process group with it.
        os.setpgrp()
        # Should the template die, the kernel hangs up on each group that the guard has stopped.
        signal.signal(signal.SIGHUP, lambda *_: None)
    return True


def _take_over_from(launched: socket.socket) -> None:
    try:
        launched.sendall(b"!")
    except OSError:
        os._exit(0)


if __name__ == "__main__":
    main()
