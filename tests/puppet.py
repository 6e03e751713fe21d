"""Real child processes that run the Python lines that a test sends them."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tune_headroom.units import MiB

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")

_PROGRAM = """
import mmap, os, sys, time

MiB = 2**20

def touch(memory):
    for offset in range(0, len(memory), 4096):
        memory[offset] = 1
    return memory

def private(mebibytes):
    return touch(mmap.mmap(-1, mebibytes * MiB, flags=mmap.MAP_PRIVATE))

def shared(mebibytes):
    return touch(mmap.mmap(-1, mebibytes * MiB))

def mapped(path, mebibytes):
    with open(path, "w+b") as file:
        file.truncate(mebibytes * MiB)
        return touch(mmap.mmap(file.fileno(), 0))

def fork(action=lambda: None, orphan=False):
    reader, writer = os.pipe()
    if child := os.fork():
        if orphan:
            os.waitpid(child, 0)
        return int(os.read(reader, 16))
    if orphan:
        if os.fork():
            os._exit(0)
        os.setsid()
    kept = action()
    os.write(writer, b"%d" % os.getpid())
    time.sleep(60)
    os._exit(0)

for line in sys.stdin:
    result = None
    exec(line)
    print(result, flush=True)
"""


class Puppet:
    def __init__(self, *arguments):
        self._popen = subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._popen.pid
        self.process = psutil.Process(self.pid)
        self._started = [self.process]
        self.run("pass")

    def run(self, line):
        print(line, file=self._popen.stdin, flush=True)
        reply = self._popen.stdout.readline()
        assert reply, f"the puppet died on {line!r}"
        return reply.strip()

    def start(self, expression):
        """Evaluate something that returns a pid, and end that process with the puppet."""
        process = psutil.Process(int(self.run(f"result = {expression}")))
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._popen.stdin.close()
        self._popen.stdout.close()
        self._popen.wait()


@pytest.fixture(name="spawn")
def spawn_fixture():
    puppets = []

    def spawn(*arguments):
        puppets.append(Puppet(*arguments))
        return puppets[-1]

    yield spawn
    for puppet in puppets:
        puppet.close()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def end(process):
    process.kill()
    wait_until(lambda: has_exited(process))


def about(mebibytes):
    """Give or take what the interpreters themselves allocate."""
    return pytest.approx(mebibytes * MiB, abs=6 * MiB)
