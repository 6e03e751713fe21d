"""The actor's side of its slot: waits at the gate, and says what only the actor can know."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tune_headroom.probes import frameworks
from tune_headroom.probes.footprint import shared_anonymous
from tune_headroom.probes.processes import MARKER_VARIABLE
from tune_headroom.trial import hooks
from tune_headroom.trial.card_gate import CardGate
from tune_headroom.trial.slot import SILENT_AGENT_S, UNWIND_WITHIN_S, Gate, Position, open_slot
from tune_headroom.units import MiB

_POLL_S = 0.005
_COUNT_EVERY_S = 0.5
_LISTEN_EVERY_S = 0.05
_REPLY_S = 0.02
"""For a report that has just been made to leave for the driver."""
_TOLERATED_CACHE = 256 * MiB
_NEAR = 128 * MiB


class LeaseWithdrawnError(Exception):
    """The trial was stopped while it waited."""


class Gatekeeper:
    def __init__(
        self,
        path: Path,
        *,
        gpus: float,
        cards: Sequence[object] = (),
        guard_card: bool = False,
        unwind: Callable[[], None] = lambda: None,
    ) -> None:
        """`unwind` is called on another thread, to have an evicted trial clean up."""
        self.slot = slot = open_slot(path, create=True)
        os.environ[MARKER_VARIABLE] = str(path)
        slot.pid, slot.asked_for_gpu, slot.gpu_held = os.getpid(), gpus > 0, -1
        slot.devices = os.environ.get("CUDA_VISIBLE_DEVICES", "*").encode()[:1023]
        slot.given = ",".join(map(str, cards)).encode()[:1023] or slot.devices
        self._shares_card = gpus < 1
        self._counted_at = 0.0
        self._peak_at_report = self._step_growth = 0
        self._unwind = unwind
        self._card = CardGate(slot) if guard_card and 0 < gpus < 1 else None
        if self._card is not None:
            hooks.install(self._card)
        threading.Thread(target=self._keep_watch, name="headroom-gate", daemon=True).start()

    def begin(self, lease: int, *, wait: bool) -> None:
        """Returns once the node has granted the lease."""
        slot = self.slot
        frameworks.release_cache()
        frameworks.reset_peaks()
        self.count_gpu()
        slot.position = Position.NOT_READY
        slot.started_at = slot.gate_seconds = slot.gate_since = 0.0
        if self._card is not None:
            self._card.begin()
        slot.saved_at = slot.reported_at = -1.0
        slot.is_saved = slot.pausable = False
        self._peak_at_report = self._step_growth = 0
        slot.lease = lease
        slot.position = Position.BEFORE_START
        while wait and not (slot.gate_for == lease and self._is_open()):
            time.sleep(_POLL_S)
        slot.started_at = time.monotonic()
        slot.position = Position.WORKING

    def forget_peaks(self) -> None:
        """What a reused actor held until now was the last trial's."""
        frameworks.release_cache()
        frameworks.reset_peaks()
        self.slot.epoch += 1

    @property
    def is_held(self) -> bool:
        slot = self.slot
        if slot.gate_for != slot.lease or self._is_open():
            return False
        return bool(time.monotonic() - slot.heartbeat < SILENT_AGENT_S)

    @property
    def is_at_risk(self) -> bool:
        """It is held, or two more steps like its last would have a trial evicted."""
        return self.is_held or max(self.slot.until_eviction, 0) < 2 * self._step_growth

    def _is_open(self) -> bool:
        if self.slot.gate == Gate.CANCELLED:
            raise LeaseWithdrawnError
        return bool(self.slot.gate == Gate.OPEN)

    def pass_gate(self, *, saved: bool, savable: bool = False) -> None:
        """Between two reports. `saved` tells that a restart would take up from here."""
        slot = self.slot
        slot.pausable = saved or savable
        if saved:
            slot.saved_at = slot.worked(time.monotonic())
        if not self.is_held:
            return
        slot.gate_since, slot.is_saved = time.monotonic(), saved
        slot.position = Position.BETWEEN_REPORTS
        suspended = slot.suspended_seconds
        try:
            while self.is_held:
                time.sleep(4 * _POLL_S)
        finally:
            # Time suspended at the gate is already counted.
            overlap = slot.suspended_seconds - suspended
            slot.gate_seconds += max(time.monotonic() - slot.gate_since - overlap, 0.0)
            slot.position, slot.gate_since, slot.is_saved = Position.WORKING, 0.0, False

    def at_report(self) -> None:
        peak = self.slot.host_peak
        self._step_growth, self._peak_at_report = peak - (self._peak_at_report or peak), peak
        if self.slot.borrowed and self.slot.reported_at < 0:
            # Pages that it has written to by now are its own, though its size has not changed.
            with suppress(OSError):
                self.slot.borrowed = min(self.slot.borrowed, shared_anonymous(os.getpid()))
        self.slot.reported_at = self.slot.worked(time.monotonic())
        if time.monotonic() - self._counted_at < _COUNT_EVERY_S / 10:
            return
        use = self.count_gpu()
        hoards = use and use.held > 1.5 * use.peak_needed + _TOLERATED_CACHE
        if hoards and self._shares_card:
            frameworks.release_cache()
            self.count_gpu()

    def count_gpu(self) -> frameworks.FrameworkUse | None:
        slot, use = self.slot, frameworks.own_gpu_use()
        self._counted_at = time.monotonic()
        if use is not None:
            slot.gpu_peak_held, slot.gpu_held = use.peak_held, use.held
            slot.gpu_peak_needed = frameworks.without_cache(use.peak_held, use)
            if self._card is not None:
                self._card.follow(use)
        if slot.asked_for_gpu and self._shares_card:
            slot.greedy = (frameworks.greedy_allocator(os.environ) or "").encode()[:255]
        return use

    def _keep_watch(self) -> None:
        while self.slot.gate != Gate.EVICTED:
            # A fast grower must hear of its eviction before it has used up its time to clean up.
            near = self.slot.position == Position.WORKING and self.slot.until_eviction < _NEAR
            time.sleep(_POLL_S if near else _LISTEN_EVERY_S)
            if sys.is_finalizing():
                return
            if time.monotonic() - self._counted_at >= _COUNT_EVERY_S:
                self.count_gpu()
            if self._card is not None:
                self._card.yield_unused()
        # The agent does this, unless it has died since.
        last_resort = threading.Timer(2 * UNWIND_WITHIN_S, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()
        with suppress(Exception):
            self._unwind()
        time.sleep(_REPLY_S)
        self.slot.position = Position.UNWOUND
