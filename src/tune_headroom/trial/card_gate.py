"""The actor's side of the card's guard: asks before it grows, and parks between two steps.

It also measures what a step needs, by emptying the cache now and then and seeing it fill again.
PyTorch's own peaks would tell as much, but only if they were reset, and users log those.
"""

import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable

from tune_headroom.probes import frameworks
from tune_headroom.trial.slot import SILENT_AGENT_S, Gate, Position, Slot
from tune_headroom.units import MiB

_POLL_S = 0.002
_WARM_UP_STEPS = 2
"""The first makes the optimizer's state, and either may search for cuDNN's algorithms."""
_FIRST_SAMPLES = 3
_KEPT_SAMPLES = 9
_SAMPLING_SHARE = 0.001
"""Of a trial's time. Emptying the cache waits for the card, and filling it again is slow."""
_UNSEEN = 64 * MiB


class CardGate:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._card = slot.card
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._off, self._card.wanted = False, True
        self.begin()

    def begin(self) -> None:
        """For each trial that the actor runs."""
        card = self._card
        card.steps = card.parked = card.usual = card.peak = 0
        card.waited = card.stepped_at = card.step_seconds = 0.0
        self._samples: deque[int] = deque(maxlen=_KEPT_SAMPLES)
        self._sampling = False
        self._spent = 0.0
        self._held = self._most_in_step = self._most = 0
        card.most_held = min(card.most_held, _count())

    def stand_down(self, why: str) -> None:
        self._card.obstacle = self._card.obstacle or why.encode()[:199]
        self._off = True

    def before_capture(self) -> None:
        """No other thread may be freeing memory once that has begun."""
        with self._lock:
            self.stand_down("it captures CUDA graphs, whose memory cannot be given back")

    @property
    def _applies(self) -> bool:
        working = self._slot.position == Position.WORKING
        return working and self._is_heard and not self._off and os.getpid() == self._pid

    @property
    def _is_heard(self) -> bool:
        slot = self._slot
        alive = time.monotonic() - slot.heartbeat < SILENT_AGENT_S
        return bool(alive and self._card.attended and slot.gate != Gate.CANCELLED)

    def allocate(self, size: int, take: Callable[[], bool], *, counted: bool = False) -> bool:
        """Calls `take` for a new segment once there is room. False if it failed or must not run.

        A `counted` segment is already part of its framework's figures.
        """
        if self._off:
            return take()
        card, pending = self._card, size * counted
        with self._lock:
            began, waited = time.monotonic(), card.waited
            self._held, taken = _count() - pending, False
            # Someone who does not ask may have taken the room, so a failure asks once more.
            for again in (False, True):
                must_ask = again or card.is_asking or self._held + size > card.allowance
                if must_ask and not self._make_room(size, pending, insist=again):
                    break
                card.most_held = max(card.most_held, self._held + size)
                if (taken := take()) or not self._applies:
                    break
            self._held += size * taken
            self._most_in_step = max(self._most_in_step, self._held)
            self._most = max(self._most, self._held)
            self._spent += (time.monotonic() - began - (card.waited - waited)) * self._sampling
            return taken

    def _make_room(self, size: int, pending: int, *, insist: bool) -> bool:
        if not self._applies:
            return True
        card = self._card
        card.hooked = True
        self._wait_for_answer()
        # Or it would wait for what it holds itself.
        frameworks.release_cache()
        self._held = _count() - pending
        wanted = self._held + size
        if (insist or wanted > card.allowance) and not self._ask(wanted, between_steps=False):
            return False
        card.peak = max(card.peak, wanted)
        return True

    def _ask(self, wanted: int, *, between_steps: bool) -> bool:
        self._post(wanted, between_steps=between_steps)
        answered = self._wait_for_answer()
        return bool(wanted <= self._card.allowance if answered else self._slot.gate != Gate.EVICTED)

    def _post(self, wanted: int, *, between_steps: bool) -> None:
        card = self._card
        card.asked, card.holding, card.between_steps = wanted, self._held, between_steps
        card.ask += 1

    def _wait_for_answer(self) -> bool:
        slot, card = self._slot, self._card
        if not card.is_asking:
            return True
        card.waiting_since, suspended = time.monotonic(), slot.suspended_seconds
        try:
            while card.is_asking and self._is_heard and slot.gate != Gate.EVICTED:
                time.sleep(_POLL_S)
        finally:
            # Time suspended meanwhile is already counted.
            seconds = time.monotonic() - card.waiting_since - (slot.suspended_seconds - suspended)
            card.waiting_since, card.waited = 0.0, card.waited + max(seconds, 0.0)
        return not card.is_asking

    def end_step(self) -> None:
        card = self._card
        if not card.hooked or self._off:
            return
        worked = self._slot.worked(time.monotonic())
        # The mean forgets one long pause, such as a validation, within a few steps.
        card.step_seconds += (worked - card.stepped_at - card.step_seconds) / 2
        card.stepped_at, card.steps = worked, card.steps + 1
        due = self._spent < _SAMPLING_SHARE * worked or len(self._samples) < _FIRST_SAMPLES
        if (self._sampling or due or card.to_park) and self._applies:
            with self._lock:
                needed = self._most_in_step
                self._note_step(needed)
                if due or card.to_park:
                    self._empty_cache()
                    card.parked = self._most_in_step = self._held
                    self._sampling = True
                if card.to_park and self._wait_for_answer():
                    self._ask(max(card.usual or needed, self._held), between_steps=True)

    def _note_step(self, needed: int) -> None:
        card = self._card
        if card.steps <= _WARM_UP_STEPS:
            self._most = card.peak = 0
        elif self._sampling:
            self._samples.append(needed)
            if len(self._samples) >= _FIRST_SAMPLES:
                card.usual = statistics.median_high(self._samples)
        self._sampling = False

    def _empty_cache(self) -> None:
        began = time.monotonic()
        frameworks.release_cache()
        self._held = _count()
        self._spent += time.monotonic() - began

    def follow(self, use: frameworks.FrameworkUse) -> None:
        """Takes in a count by the frameworks, made now and then."""
        if use.held > self._card.most_held + _UNSEEN:
            self.stand_down("it takes GPU memory past the allocators of PyTorch and CuPy")
        self._card.peak = max(self._card.peak, frameworks.without_cache(self._most, use))

    def yield_unused(self) -> None:
        """One that has no step to end still gives up its cache, and what it has not taken."""
        card, worked = self._card, self._slot.worked(time.monotonic())
        if not card.to_park or card.is_asking or card.is_stepping(worked) or not self._applies:
            return
        if self._lock.acquire(blocking=False):
            try:
                if self._spent < _SAMPLING_SHARE * worked and not self._off:
                    self._empty_cache()
                self._held = _count()
                if not card.is_asking and card.allowance > self._held + _UNSEEN:
                    self._post(self._held, between_steps=False)
            finally:
                self._lock.release()


def _count() -> int:
    use = frameworks.own_gpu_use()
    return use.held if use else 0
