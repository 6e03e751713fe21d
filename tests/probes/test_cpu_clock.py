import os
import subprocess
import sys
from pathlib import Path

import pytest

from tune_headroom.probes import cpu_clock

SPIN = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); input()"


def test_a_child_counts_once_whether_it_lives_or_has_ended(monkeypatch):
    monkeypatch.setattr(cpu_clock, "_DESCENDANTS_EVERY_S", 0)
    clock, pipes = cpu_clock.CpuClock(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN], **pipes) as child:
        child.stdout.readline()
        living = clock.seconds()["cpu"]
        child.communicate(b"\n")
    assert 0.15 < living <= clock.seconds()["cpu"] < living + 0.15


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not tell")
def test_time_on_a_shared_core_shows_as_a_wait():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as rival:
            clock = cpu_clock.CpuClock()
            while (seconds := clock.seconds())["cpu"] < 0.2:
                pass
            rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
    assert seconds["cpu_wait"] > 0.5 * seconds["cpu"]
