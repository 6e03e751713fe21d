"""What Windows and macOS lack must not be needed on import, or by a node's agent."""

import subprocess
import sys

STAND_IN = """
import os, pkgutil, signal, sys
from pathlib import Path
import filelock, psutil, ray.tune, tune_headroom

for name in ("fork", "getuid", "pread", "sched_getaffinity", "setsid", "setpgrp"):
    delattr(os, name)
del signal.SIGSTOP, signal.SIGCONT, signal.SIGKILL
sys.modules.update(fcntl=None, resource=None)
psutil.LINUX, real_platform, sys.platform = False, sys.platform, "darwin"
from tune_headroom.forkserver.request import hook_folder
from tune_headroom.forkserver import folders
from tune_headroom.node import agent
from tune_headroom.node import registry
assert hook_folder({}, {}) is None
sys.platform = real_platform

linux_only = ("tune_headroom.forkserver.", "tune_headroom.demo", "tune_headroom._ray.worker")
for module in pkgutil.walk_packages(tune_headroom.__path__, "tune_headroom."):
    if not module.name.startswith(linux_only):
        __import__(module.name)

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.readings import Orders
from tune_headroom.node.platform import Brief

registry.shared_directory = folders.shared_directory = lambda: Path(sys.argv[1])
node = agent.HeadroomAgent(Brief("standin", PoolRule(), PoolRule()), "node", {})
reading = node.sync(Orders())
node.close()
print(reading.pools[0].source, reading.oom_kills, reading.faults)
"""


def test_the_package_imports_and_an_agent_reads_its_node_through_psutil(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", STAND_IN, tmp_path], capture_output=True, text=True
    )
    assert done.stdout == "physical memory None ()\n", done.stderr
