"""Ends a trial whose card is under NVIDIA's Multi-Process Service.

A client that dies with work under way can hang or corrupt the others. So it is first stopped, and
hands over no more. MPS is asked to end what it has, and that is given time to finish.
"""

import subprocess
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from tune_headroom.node.signals import Suspender

_DRAIN_S = 1.0
_ANSWER_WITHIN_S = 3.0


class _Client(psutil.Process):
    """Any process of such a trial: Ray kills the children of an actor that has died."""

    suspender: Suspender
    listed: bool
    """MPS knows it by this pid. In a container the same number may be a stranger's."""

    def kill(self) -> None:
        self.suspender.suspend(f"mps/{self.pid}", [self], time.monotonic())
        threading.Thread(target=self._end, name="headroom-mps", daemon=True).start()

    def _end(self) -> None:
        drained_at = time.monotonic() + _DRAIN_S
        for server in _control("get_server_list").split() if self.listed else ():
            _control(f"terminate_client {server} {self.pid}")
        time.sleep(max(drained_at - time.monotonic(), 0))
        with suppress(psutil.Error):
            super().kill()
        self.suspender.resume(f"mps/{self.pid}")


def as_clients(
    processes: Iterable[psutil.Process], listed: Collection[int], suspender: Suspender
) -> list[psutil.Process]:
    """The same processes, which `kill` ends in the safe way."""
    clients: list[psutil.Process] = []
    for process in processes:
        with suppress(psutil.Error):
            client = _Client(process.pid)
            client.suspender, client.listed = suspender, process.pid in listed
            clients += [client] if client == process else []
    return clients


def _control(command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["nvidia-cuda-mps-control"],
            input=f"{command}\n",
            capture_output=True,
            text=True,
            timeout=_ANSWER_WITHIN_S,
            check=True,
        ).stdout
    return ""
