"""Runs PyTorch processes on a real card as the shipped loop and monitor say, without Ray."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core import events
from tune_headroom.core.machine import Machine
from tune_headroom.core.readings import Orders
from tune_headroom.core.state import Demand
from tune_headroom.forkserver.folders import WORKER_VARIABLE, sweep_directory
from tune_headroom.node.agent import Rounds
from tune_headroom.node.platform import Brief
from tune_headroom.probes.host import HostProbe, RayMonitor
from tune_headroom.runtime import Runtime
from tune_headroom.trial.slot import slot_path

NODE = "here"
TRIAL = """
import sys, time, pathlib, torch
from tune_headroom.trial.gate import Gatekeeper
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


class Packing:
    """Processes on this machine, as the backend of the shipped loop."""

    def __init__(self, sizes_gib, card):
        self.outcome, self.running, self.pause = Outcome(), {}, 0.0
        self._sizes, self._orders = sizes_gib, Orders()
        self._brief = Brief(f"check{os.getpid()}", PoolRule(), PoolRule(), driver=os.getpid())
        self._environ = {**os.environ, "CUDA_VISIBLE_DEVICES": card.uuid}
        probe = HostProbe(RayMonitor(enabled=False))
        self.rounds = Rounds(self._brief, NODE, probe, self._environ, os.getpid())
        self.runtime = Runtime(self, Machine())
        demand = Demand((("CPU", 1.0), ("GPU", 0.125)))
        for index, size in enumerate(sizes_gib):
            self.runtime.handle(events.Queued(str(index), {"size": size}, demand))

    now = staticmethod(time.monotonic)

    def news(self):
        self.pause = self.rounds.tick(self._orders)
        reading = self.rounds.reading()
        self.outcome.most_held = max(self.outcome.most_held, reading.pools[1].ours)
        return [events.NodeRead(NODE, {"CPU": 8, "GPU": 1}, reading, self.now())]

    def send(self, orders, changed, *, busy):
        self._orders = orders(NODE)

    def record(self, entry):
        assert not isinstance(entry, events.Fault), entry

    def contained(self, doing):
        return nullcontext()

    def carry_out(self, decision):
        assert decision.action == "start", decision
        attempt, sweep = self.runtime.ledger.attempt(decision.trial), self._brief.sweep
        slot = slot_path(sweep_directory(sweep, NODE), attempt.worker)
        arguments = [slot, attempt.lease, self._sizes[int(decision.trial)]]
        self.running[attempt] = process = subprocess.Popen(
            [sys.executable, "-c", TRIAL, *map(str, arguments)],
            env={**self._environ, WORKER_VARIABLE: f"{sweep}/{attempt.worker}"},
            stdout=subprocess.PIPE,
        )
        os.set_blocking(process.stdout.fileno(), False)

    def follow(self, attempt, process):
        trial, ended = attempt.ticket.trial, process.poll() is not None
        for line in (process.stdout.read() or b"").splitlines():
            worked, host, gpu = map(float, line.split())
            self.runtime.handle(
                events.Reported(trial, worked, {"host": int(host), "gpu": int(gpu)})
            )
        if ended:
            self.outcome.exit_codes.append(self.running.pop(attempt).returncode)
            self.outcome.peaks[int(trial)] = attempt.course.peak("gpu")
            self.runtime.handle(events.Ended(trial, "complete"))
            self.runtime.handle(events.Forgotten(trial))


def pack(sizes_gib, card, deadline):
    packing = Packing(sizes_gib, card)
    outcome, ledger = packing.outcome, packing.runtime.ledger
    try:
        while ledger.tickets:
            assert time.monotonic() < deadline, [node.wait for node in ledger.blocked]
            packing.runtime.tick()
            for attempt, process in list(packing.running.items()):
                packing.follow(attempt, process)
            at_once = sum(attempt.course.began for attempt in packing.running)
            outcome.most_at_once = max(outcome.most_at_once, at_once)
            time.sleep(packing.pause)
    finally:
        packing.rounds.platform.close()
        for process in packing.running.values():
            process.kill()
    return outcome
