"""The actor on each node. Its thread keeps the warden at work whatever the driver is doing."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import psutil

from tune_headroom.core.readings import NodeReading, Orders
from tune_headroom.faults import describe
from tune_headroom.forking.peers import raylet_pid
from tune_headroom.forking.request import hook_folder
from tune_headroom.node.warden import CALM_S, Brief, Warden, preview
from tune_headroom.probes.frameworks import sharing_environment
from tune_headroom.probes.host import HostProbe, RayMonitor

_BLIND_AFTER_S = 1.0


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
        raylet = raylet_pid()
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
        self._preview = partial(preview, brief, node, probe)
        self._faults: dict[str, None] = {}
        self._failing_since: float | None = None
        threading.Thread(target=self._watch, name="headroom-guard", daemon=True).start()

    def sync(self, orders: Orders) -> NodeReading:
        with self._lock:
            self._warden.orders = orders
            if self._tick() < CALM_S:
                self._wake.set()
            reading = self._warden.reading()
            blind = self._is_blind or not reading.pools
            faults, self._faults = (*reading.faults, *self._faults), {}
        return replace(reading if reading.pools else self._preview(), faults=faults, blind=blind)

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
                delay = self._tick()
            if self._wake.wait(delay):
                self._wake.clear()

    @property
    def _is_blind(self) -> bool:
        since = self._failing_since
        return since is not None and time.monotonic() - since >= _BLIND_AFTER_S

    def _tick(self) -> float:
        try:
            delay = self._warden.tick()
        except Exception as error:
            self._failing_since = self._failing_since or time.monotonic()
            fault = (
                f"the guard failed ({describe(error)}), which is a bug in tune-headroom. "
                "While that lasts, one trial runs there at a time."
            )
            self._faults[fault] = None
            if self._is_blind:
                with suppress(Exception):
                    self._warden.stand_down()
            return CALM_S
        self._failing_since = None
        return delay
