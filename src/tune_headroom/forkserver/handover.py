"""A newly launched worker asks for a fork to take its place, or becomes the fork server.

It runs before the worker has imported anything, so its own imports are few.
"""

import fcntl
import hashlib
import json
import os
import socket
import sys
from pathlib import Path

from tune_headroom.forkserver.folders import (
    FORK_SERVER,
    WORKER_VARIABLE,
    fork_path,
    sweep_directory,
)
from tune_headroom.forkserver.peers import is_same_user


def hand_over(request: str, environ: dict[str, str]) -> None:
    """Returns, or raises, only if the worker has to start the usual way."""
    node, threads, libraries, paths, settings = request.split("/")
    sweep, worker = environ[WORKER_VARIABLE].split("/")
    if f"--node-id={node}" not in sys.argv or sys.orig_argv[1:] != sys.argv:
        return
    directory = sweep_directory(sweep, node)
    directory.mkdir(exist_ok=True)
    # The actors and tasks that a trial starts inherit its variables, and find this file there.
    with fork_path(directory, int(worker)).open("x") as file:
        file.write("pid to come")  # Fails now if there will be no room for it.

    shared = {**environ, WORKER_VARIABLE: f"{sweep}/{FORK_SERVER}"}
    alike = repr((sys.executable, Path.cwd(), request, sorted(shared.items())))
    address = directory / hashlib.sha256(alike.encode()).hexdigest()[:12]
    if address.with_suffix(".unfit").exists():
        return
    with socket.socket(socket.AF_UNIX) as connection:
        with (directory / "servers.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if connection.connect_ex(str(address)):
                _become_server(address, [threads, paths, settings, libraries, worker], shared)
        if not is_same_user(connection):
            return
        connection.sendall(json.dumps([worker, sys.argv]).encode())
        connection.shutdown(socket.SHUT_WR)
        if connection.recv(1):
            os._exit(0)


def _become_server(address: Path, arguments: list[str], environ: dict[str, str]) -> None:
    address.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        listener.set_inheritable(True)
        # With the worker's script among its first words, `ray stop` knows it for one of Ray's.
        command = [sys.executable, str(Path(__file__).with_name("server.py")), *sys.argv]
        os.execve(sys.executable, [*command, str(listener.fileno()), *arguments], environ)
