"""What a node's agent costs beside 32 calm trials on real Ray: python -m benchmarks.agent_cost"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tune_headroom.offline import quiet_environment
from tune_headroom.units import MiB, format_bytes

TRIALS = 32
SECONDS = 10


def measure(folder):
    while len(list(folder.glob("*.running"))) < TRIALS:
        time.sleep(0.5)
    time.sleep(3)
    children = psutil.Process().children(recursive=True)
    [agent] = (child for child in children if "HeadroomAgent" in " ".join(child.cmdline()))
    before = sum(agent.cpu_times()[:2])
    time.sleep(SECONDS)
    share = (sum(agent.cpu_times()[:2]) - before) / SECONDS
    memory = agent.memory_full_info()
    print(
        f"Agent beside {TRIALS} trials: {share:.1%} of a core; {format_bytes(memory.uss)} private, "
        f"{format_bytes(memory.pss)} proportional, {format_bytes(memory.rss)} resident"
    )
    (folder / "done").touch()


def sweep(folder):
    import ray
    from ray import tune

    from tune_headroom import MemoryAwareScheduler

    def idle(config):
        (folder / f"{os.getpid()}.running").touch()
        while not (folder / "done").exists():
            time.sleep(1)
            tune.report({"loss": 0})

    ray.init("local", num_cpus=TRIALS, include_dashboard=False, object_store_memory=200 * MiB)
    threading.Thread(target=measure, args=[folder], daemon=True).start()
    tune.Tuner(
        idle,
        tune_config=tune.TuneConfig(num_samples=TRIALS, scheduler=MemoryAwareScheduler()),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
    ).fit()


if __name__ == "__main__":
    if sys.argv[1:]:
        sweep(Path(sys.argv[1]))
    else:
        with quiet_environment() as environment, tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, __file__, scratch]
            sys.exit(subprocess.run(command, env=environment, timeout=300).returncode)
