"""The script of the process that imports Ray Tune once, and forks an actor for each trial."""

import os
import sys

if __name__ == "__main__":
    # As if Python had been started on the worker's own script.
    del sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))  # noqa: PTH120

import json
import runpy
import select
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

from tune_headroom.forkserver.folders import WORKER_VARIABLE, fork_path, is_private
from tune_headroom.forkserver.peers import is_same_user, raylet_pid
from tune_headroom.forkserver.preload import fork, preload, reseed

_LOOK_EVERY_S = 0.2
_IDLE_S = 5.0

Request = tuple[str, list[str]]
"""A worker's id in the sweep, and its arguments."""


def main() -> None:
    *arguments, descriptor, threads, paths, settings, libraries, worker = sys.argv
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    address, environ = Path(listener.getsockname()), dict(os.environ)
    sweep = environ[WORKER_VARIABLE].partition("/")[0]
    if not set(_words(settings)) <= {f"{name}={value}" for name, value in environ.items()}:
        libraries = ""
    fit = False
    with suppress(Exception):
        fit = preload(threads, _words(libraries), _words(paths))
    if libraries and not fit:
        listener.set_inheritable(True)
        os.execve(sys.executable, [*sys.orig_argv[:-2], "", worker], environ)
    if not fit:
        address.with_suffix(".unfit").touch()
        environ[WORKER_VARIABLE] = f"{sweep}/{worker}"
        os.execve(sys.executable, [sys.executable, *arguments], environ)

    with listener:
        worker, sys.argv = _serve(listener, address, (worker, arguments))
    os.environ[WORKER_VARIABLE] = f"{sweep}/{worker}"
    with suppress(OSError):
        fork_path(address.parent, int(worker)).write_text(str(os.getpid()))
    reseed()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _words(text: str) -> list[str]:
    return [os.fsdecode(unquote_to_bytes(word)) for word in text.split()]


def _serve(listener: socket.socket, address: Path, first: Request) -> Request:
    """Returns in each fork. The fork server itself exits once it is of no more use."""
    raylet, needed_at = Path(f"/proc/{raylet_pid()}"), time.monotonic()
    _, (script, *_) = first
    if _is_fork():
        return first
    while raylet.exists() and _is_reachable(address) and time.monotonic() - needed_at < _IDLE_S:
        if select.select([listener], [], [], _LOOK_EVERY_S)[0]:
            with suppress(OSError, ValueError), listener.accept()[0] as connection:
                if not is_same_user(connection):
                    continue
                with connection.makefile("rb") as stream:
                    worker, arguments = json.load(stream)
                if arguments[:1] == [script] and _is_fork():
                    _take_over_from(connection)
                    return worker, arguments
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            needed_at = time.monotonic()
    os._exit(0)


def _is_reachable(address: Path) -> bool:
    """By this user alone."""
    return is_private(address.parent.parent) and address.exists()


def _is_fork() -> bool:
    if fork():
        return False
    # Ray ends a worker's whole process group with it.
    os.setpgrp()
    # Should the fork server die, the kernel hangs up on each group that the guard has stopped.
    signal.signal(signal.SIGHUP, lambda *_: None)
    return True


def _take_over_from(launched: socket.socket) -> None:
    try:
        launched.sendall(b"!")
    except OSError:
        os._exit(0)


if __name__ == "__main__":
    main()
