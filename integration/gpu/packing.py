"""Runs PyTorch processes on a real card as the shipped planner and warden say, without Ray."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass, field

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.ledger import Demand
from tune_headroom.core.planner import Planner
from tune_headroom.forking.folders import WORKER_VARIABLE, sweep_directory
from tune_headroom.node.slot import slot_path
from tune_headroom.node.warden import Brief, Warden
from tune_headroom.probes.host import HostProbe, RayMonitor

NODE = "here"
TRIAL = """
import sys, time, pathlib, torch
from tune_headroom.node.gatekeeper import Gatekeeper
keeper = Gatekeeper(pathlib.Path(sys.argv[1]), gpus=0.125)
keeper.begin(int(sys.argv[2]), wait=True)
block = torch.ones(int(float(sys.argv[3]) * 2**30), dtype=torch.uint8, device="cuda")
for step in range(6):
    keeper.pass_gate(saved=False)
    block[: 2**20].float().square().sum().item()
    time.sleep(0.8)
    keeper.at_report()
    slot = keeper.slot
    print(slot.worked(time.monotonic()), slot.host_peak, slot.gpu_peak, flush=True)
"""


@dataclass
class Outcome:
    exit_codes: list = field(default_factory=list)
    peaks: dict = field(default_factory=dict)
    most_at_once: int = 0
    most_held: int = 0


def pack(sizes_gib, card, deadline):
    brief = Brief(f"check{os.getpid()}", PoolRule(), PoolRule(), driver=os.getpid())
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": card.uuid}
    warden = Warden(brief, NODE, HostProbe(RayMonitor(enabled=False)), environ, os.getpid())
    planner, running, outcome = Planner(), {}, Outcome()
    demand = Demand((("CPU", 1.0), ("GPU", 0.125)))
    for index, size in enumerate(sizes_gib):
        planner.enqueue(str(index), {"size": size}, demand, time.monotonic())

    def start(lease):
        slot = slot_path(sweep_directory(brief.sweep, NODE), lease.worker)
        arguments = [slot, lease.id, sizes_gib[int(lease.ticket.trial)]]
        process = subprocess.Popen(
            [sys.executable, "-c", TRIAL, *map(str, arguments)],
            env={**environ, WORKER_VARIABLE: f"{brief.sweep}/{lease.worker}"},
            stdout=subprocess.PIPE,
        )
        os.set_blocking(process.stdout.fileno(), False)
        running[lease] = process

    def follow(lease, process, now):
        ended = process.poll() is not None
        for line in (process.stdout.read() or b"").splitlines():
            worked, host, gpu = map(float, line.split())
            peaks = {"host": int(host), "gpu": int(gpu)}
            planner.progressed(lease, worked, peaks, now, is_report=True)
        if ended:
            outcome.exit_codes.append(running.pop(lease).returncode)
            outcome.peaks[int(lease.ticket.trial)] = lease.peak("gpu")
            planner.end(lease, now)
            planner.conclude(lease, complete=True, failed=False)
            planner.forget(lease.ticket.trial)

    try:
        while planner.tickets:
            now = time.monotonic()
            assert now < deadline, planner.blocked
            warden.orders = planner.orders(NODE)
            pause = warden.tick()
            reading = warden.reading()
            planner.read(NODE, {"CPU": 8, "GPU": 1}, reading, now)
            for decision in planner.plan(now):
                assert decision.action not in ("withdraw", "decline"), decision
                if decision.action == "start":
                    start(planner.tickets[decision.trial].lease)
            for lease, process in list(running.items()):
                follow(lease, process, now)
            at_once = sum(lease.phase == "running" for lease in running)
            outcome.most_at_once = max(outcome.most_at_once, at_once)
            outcome.most_held = max(outcome.most_held, reading.pools[1].ours)
            time.sleep(pause)
    finally:
        warden.close()
        for process in running.values():
            process.kill()
    return outcome
