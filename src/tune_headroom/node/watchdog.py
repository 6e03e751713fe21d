"""A process that resumes suspended trials if their suspender dies or hangs.

Run by path, as `python -I -S watchdog.py OWNER_PID PSUTIL_DIRECTORY`, so that it stays small.
It reads lines of `hold PID IDENTITY DEADLINE` and `drop PID`. It writes its own pid when ready,
and a further line each time that it resumes everything.
"""

import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress

HAS_PROCFS = sys.platform == "linux"
_CHECK_INTERVAL = 1.0


def identity(pid: int) -> str | None:
    """What tells a process from a later one with its pid; None once it has exited."""
    if HAS_PROCFS:
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123 (pathlib costs a megabyte)
                fields = stat.read().rpartition(b")")[2].split()
        except OSError:
            return None
        return None if fields[0] == b"Z" and fields[17] == b"1" else fields[19].decode()
    import psutil

    try:
        return str(psutil.Process(pid).create_time())
    except psutil.Error:
        return None


def resume(pid: int, expected_identity: str) -> None:
    if identity(pid) != expected_identity:
        return
    if HAS_PROCFS:
        with suppress(OSError):
            os.kill(pid, signal.SIGCONT)
        return
    import psutil

    with suppress(psutil.Error):
        psutil.Process(pid).resume()


def _detach() -> None:
    """Ray kills a dying worker's direct children and its process group, so be in neither."""
    if hasattr(os, "fork"):
        if os.fork():
            os._exit(0)
        os.setsid()


def _tell_owner(line: str) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{line}\n".encode())


def _resume_all(held: dict[int, tuple[str, float]]) -> None:
    for pid, (expected_identity, _) in held.items():
        resume(pid, expected_identity)
    held.clear()
    _tell_owner("resumed")


def _watch(owner: int, held: dict[int, tuple[str, float]]) -> None:
    orders: queue.SimpleQueue[list[str] | None] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            if line.endswith("\n"):  # The owner may die in the middle of one.
                orders.put(line.split())
        orders.put(None)

    threading.Thread(target=listen, daemon=True).start()
    owner_identity = identity(owner)
    _tell_owner(str(os.getpid()))
    while True:
        wait = min((deadline - time.monotonic() for _, deadline in held.values()), default=1e9)
        try:
            order = orders.get(timeout=max(0, min(wait, _CHECK_INTERVAL)))
        except queue.Empty:
            # A fork of the owner can keep the pipe open after the owner has died.
            if owner_identity is None or identity(owner) != owner_identity:
                return
            if wait <= 0:
                _resume_all(held)
            continue
        match order:
            case ["hold", pid, expected_identity, deadline]:
                held[int(pid)] = expected_identity, float(deadline)
            case ["drop", pid]:
                held.pop(int(pid), None)
            case None:
                return


def main() -> None:
    owner, psutil_directory = sys.argv[1:]
    sys.path.append(psutil_directory)
    _detach()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    held: dict[int, tuple[str, float]] = {}
    try:
        _watch(int(owner), held)
    finally:
        _resume_all(held)
        # A normal exit would wait for the lock on stdin, which the listener may hold.
        os._exit(0)


if __name__ == "__main__":
    main()
