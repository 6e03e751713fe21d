"""Who is at the other end of a socket, and which raylet started this process."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.getuid())


def raylet_pid() -> int:
    """As Ray finds it. A launcher such as `uv run` stands between the raylet and its workers."""
    return int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
