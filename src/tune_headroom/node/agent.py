"""The actor on each node. Its thread keeps the monitor at work whatever the driver is doing."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import psutil

from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import NodeReading, Orders
from tune_headroom.faults import describe
from tune_headroom.forkserver.peers import raylet_pid
from tune_headroom.forkserver.request import hook_folder
from tune_headroom.node.monitor import CALM_S, QUICK_S, Monitor
from tune_headroom.node.platform import Brief, RealPlatform, preview
from tune_headroom.probes.frameworks import sharing_environment
from tune_headroom.probes.host import HostProbe, RayMonitor
from tune_headroom.units import MiB

_BLIND_AFTER_S = 1.0
_STILL_S = 1.0
_MOST_DRIFT = 16 * MiB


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


@dataclass(frozen=True)
class _Round:
    at: float
    gist: object
    """Of the orders."""
    pulse: tuple[int, ...]
    delay: float


class Rounds:
    """Runs the monitor on this machine, but not while nothing moves. Not thread-safe."""

    def __init__(
        self, brief: Brief, node: str, probe: HostProbe, environ: Mapping[str, str], raylet: int
    ) -> None:
        self.platform = RealPlatform(brief, node, probe, environ, raylet)
        self._monitor = Monitor(self.platform, Policy(), enforce=brief.enforce)
        self._last: _Round | None = None

    def tick(self, orders: Orders) -> float:
        """Gives the seconds until the next."""
        now, last, platform, pulse = (
            time.monotonic(),
            self._last,
            self.platform,
            self.platform.pulse(),
        )
        gist = ({lease: order.admitted for lease, order in orders.leases.items()}, orders.idle)
        same = last and (last.gist, len(last.pulse)) == (gist, len(pulse)) and not platform.has_asks
        if last and same and now - last.at < _STILL_S:
            drift = min(max(platform.headroom // 32, MiB), _MOST_DRIFT)
            if all(abs(new - old) < drift for new, old in zip(pulse, last.pulse, strict=True)):
                return last.delay
        delay = self._monitor.tick(now, orders)
        self._last = _Round(now, gist, pulse, delay) if platform.is_settled(now) else None
        return min(delay, QUICK_S) if platform.is_granting(now) else delay

    def reading(self) -> NodeReading:
        return self._monitor.report(self.platform.latest(time.monotonic()))

    def stand_down(self, orders: Orders) -> None:
        self._last = None
        self._monitor.forget_order()
        self.platform.stand_down(time.monotonic(), orders)


class HeadroomAgent:
    def __init__(self, brief: Brief, node: str, system_config: Mapping[str, object]) -> None:
        raylet = raylet_pid()
        # A runtime environment may mask the raylet's settings in ours.
        try:
            environ = psutil.Process(raylet).environ()
        except psutil.Error:
            environ = dict(os.environ)
        probe = HostProbe(RayMonitor.from_settings(environ, system_config))
        self._rounds = Rounds(brief, node, probe, environ, raylet)
        self._setup = NodeSetup.here(environ, system_config)
        self._orders: Orders | None = None
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._preview = partial(preview, brief, node, probe)
        self._faults: dict[str, None] = {}
        self._failing_since: float | None = None
        threading.Thread(target=self._watch, name="headroom-guard", daemon=True).start()

    def sync(self, orders: Orders) -> NodeReading:
        with self._lock:
            self._orders = orders
            if self._tick() < CALM_S:
                self._wake.set()
            reading = self._rounds.reading()
            blind = self._is_blind or not reading.pools
            faults, self._faults = (*reading.faults, *self._faults), {}
        return replace(reading if reading.pools else self._preview(), faults=faults, blind=blind)

    def setup(self) -> NodeSetup:
        return self._setup

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._rounds.platform.close()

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
        if self._orders is None:
            return CALM_S
        try:
            delay = self._rounds.tick(self._orders)
        except Exception as error:
            self._failing_since = self._failing_since or time.monotonic()
            fault = (
                f"the guard failed ({describe(error)}), which is a bug in tune-headroom. "
                "While that lasts, one trial runs there at a time."
            )
            self._faults[fault] = None
            if self._is_blind:
                with suppress(Exception):
                    self._rounds.stand_down(self._orders)
            return CALM_S
        self._failing_since = None
        return delay
