"""The actor on each node. Its thread keeps the warden at work whatever the driver is doing."""

import os
import threading
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from tune_headroom.core.readings import NodeReading, Orders
from tune_headroom.forking.request import hook_folder
from tune_headroom.node.warden import CALM_S, Brief, Warden
from tune_headroom.probes.frameworks import sharing_environment
from tune_headroom.probes.host import HostProbe, RayMonitor


@dataclass(frozen=True)
class NodeSetup:
    """What the driver must know of a node to start actors there."""

    allocator_variables: tuple[str, ...] = ()
    """Those that its workers already have set."""
    fork_hook: str | None = None

    @classmethod
    def here(cls, raylet: Mapping[str, str], system_config: Mapping[str, object]) -> "NodeSetup":
        preset = tuple(name for name in sharing_environment({}) if name in os.environ)
        return cls(preset, hook_folder(raylet, system_config))


class HeadroomAgent:
    def __init__(self, brief: Brief, node: str, system_config: Mapping[str, object]) -> None:
        raylet = os.getppid()
        # A runtime environment may mask the raylet's settings in ours.
        try:
            self._environ = psutil.Process(raylet).environ()
        except psutil.Error:
            self._environ = dict(os.environ)
        probe = HostProbe(RayMonitor.from_settings(self._environ, system_config))
        self._warden = Warden(brief, node, probe, self._environ, raylet)
        self._setup = NodeSetup.here(self._environ, system_config)
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._fault: str | None = None
        threading.Thread(target=self._watch, name="headroom-guard", daemon=True).start()

    def sync(self, orders: Orders) -> NodeReading:
        with self._lock:
            self._warden.orders = orders
            if self._warden.tick() < CALM_S:
                self._wake.set()
            reading = self._warden.reading()
            fault, self._fault = self._fault, None
        return replace(reading, faults=(*reading.faults, fault)) if fault else reading

    def setup(self) -> NodeSetup:
        return self._setup

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._warden.close()

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._closed:
                    return
                try:
                    delay = self._warden.tick()
                except Exception as error:
                    delay = CALM_S
                    last_line = traceback.format_exception_only(error)[-1].strip()
                    self._fault = f"the guard missed a round ({last_line})"
            if self._wake.wait(delay):
                self._wake.clear()
