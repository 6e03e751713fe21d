import subprocess
import sys

from tune_headroom.probes import cpu_clock

SPIN = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); input()"


def test_a_child_counts_once_whether_it_lives_or_has_ended(monkeypatch):
    monkeypatch.setattr(cpu_clock, "_DESCENDANTS_EVERY_S", 0)
    clock, pipes = cpu_clock.CpuClock(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN], **pipes) as child:
        child.stdout.readline()
        living = clock.seconds()
        child.communicate(b"\n")
    assert 0.15 < living <= clock.seconds() < living + 0.15
