"""A Python process that runs the lines it is sent, for tests that need a card's other users."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

_SERVE = """
import os, pickle, sys, traceback
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while True:
    try:
        mode, source = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    try:
        reply = True, eval(compile(source, "<sent>", mode))
    except Exception:
        reply = False, traceback.format_exc()
    pickle.dump(reply, replies)
    replies.flush()
"""


class CardUser:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **env},
        )
        self.pid = self._process.pid

    def run(self, statements: str) -> None:
        self._send("exec", statements)

    def value(self, expression: str) -> Any:
        return self._send("eval", expression)

    def kill(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def _send(self, mode: str, source: str) -> Any:
        pickle.dump((mode, source), self._process.stdin)
        self._process.stdin.flush()
        succeeded, reply = pickle.load(self._process.stdout)
        if not succeeded:
            raise RuntimeError(reply)
        return reply
