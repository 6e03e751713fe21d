"""The driver's loop: carries readings and trials' news to the machine, and its instructions out.

Tune and the simulator each give it a `Backend`, and decide nothing themselves.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from tune_headroom.core import events, tracking
from tune_headroom.core.decisions import Decision
from tune_headroom.core.events import Conclusion, Event, NodeRead
from tune_headroom.core.evidence import Fate
from tune_headroom.core.machine import Instruction, Machine
from tune_headroom.core.oom import OutOfMemory
from tune_headroom.core.readings import Orders
from tune_headroom.core.state import Attempt

_STALL_S = 2.0
_IN_FLUX_S = 1.0
_CARRIED_OUT = ("start", "withdraw", "retire", "decline")
_VERDICTS = ("requeue", "rerun", "too_large", "crowded_out")


class Backend(Protocol):
    def now(self) -> float: ...

    def news(self) -> Iterable[Event]:
        """Nodes that have been read or lost since it was last asked."""

    def read_now(self, node: str, orders: Orders) -> Iterable[NodeRead]:
        """Waits a little. If the node answers, the last reading is one taken after this call."""

    def send(self, orders: Callable[[str], Orders], changed: set[str], *, busy: bool) -> None:
        """To the nodes that are due. Those that it has served leave `changed`."""

    def draw(self) -> bool:
        """Asks the searcher for one trial, and queues it. False if none came."""

    def carry_out(self, decision: Decision) -> None:
        """Starts, withdraws or declines a trial, or retires an actor."""

    def record(self, entry: Instruction | NodeRead) -> None: ...

    def contained(self, doing: str) -> AbstractContextManager[None]:
        """What fails inside is told of, and left undone this time."""


class Runtime:
    def __init__(self, backend: Backend, machine: Machine) -> None:
        self.ledger = machine.ledger
        self.has_news = True
        """Something has happened that the next tick should not wait to act on."""
        self._backend = backend
        self._machine = machine
        self._changed: set[str] = set()
        self._ticked_at = backend.now()
        self._woke_at = -math.inf

    def handle(self, event: Event) -> list[Instruction]:
        backend, instructions = self._backend, self._machine.handle(event, self._backend.now())
        if isinstance(event, NodeRead):
            with backend.contained("recording a reading"):
                backend.record(event)
        self.has_news |= isinstance(event, events.Queued | events.Ended | events.Failed)
        for instruction in instructions:
            self._note_change(instruction)
            with backend.contained("recording a decision"):
                backend.record(instruction)
        for instruction in instructions:
            if isinstance(instruction, Decision) and instruction.action in _CARRIED_OUT:
                backend.carry_out(instruction)
        return instructions

    def _note_change(self, instruction: Instruction) -> None:
        attempt = instruction.attempt if isinstance(instruction, Conclusion) else None
        if isinstance(instruction, Decision) and instruction.action != "wait":
            attempt = self.ledger.attempt(instruction.trial)
        if attempt is not None:
            self._changed.add(attempt.node.id)

    def tick(self) -> None:
        backend = self._backend
        self._note_time()
        self.has_news = False
        with backend.contained("reading the nodes"):
            for event in backend.news():
                self.handle(event)
        self.handle(events.Tick())
        with backend.contained("sending orders to the nodes"):
            backend.send(self.orders, self._changed, busy=self.is_busy)

    def draw(self) -> None:
        """For a searcher that learns: asks it just before there is room."""
        while self.ledger.wants_suggestion and self._backend.draw():
            self.tick()

    @property
    def is_busy(self) -> bool:
        """Whether readings are awaited: the first, or those of memory that is just coming back."""
        ledger = self.ledger
        in_flux = self._backend.now() - ledger.ended_at < _IN_FLUX_S
        return not ledger.nodes or (in_flux and bool(ledger.blocked))

    def orders(self, node: str) -> Orders:
        nodes = self.ledger.nodes
        return tracking.orders(self.ledger, nodes[node]) if node in nodes else Orders()

    def _note_time(self) -> None:
        now = self._backend.now()
        if now - self._ticked_at > _STALL_S:
            self._woke_at = now
        self._ticked_at = now

    def fail(
        self, trial: str, error: OutOfMemory | None, *, vanished: bool, text: str = ""
    ) -> Decision | None:
        """Gives the verdict, which ends the attempt. None leaves the failure to the user."""
        if (attempt := self.ledger.attempt(trial)) is None:
            return None
        node, asked_at = attempt.node, self._backend.now()
        with self._backend.contained("reading the nodes"):
            for event in self._backend.read_now(node.id, self.orders(node.id)):
                self.handle(event)
        fate: Fate = "vanished" if vanished else "raised"
        if vanished and node.read_at < asked_at:
            stalled = asked_at - self._ticked_at > _STALL_S or self._woke_at > node.read_at
            fate = "unseen" if stalled else "node lost"
        instructions = self.handle(events.Failed(trial, error, fate, text))
        return next(
            (i for i in instructions if isinstance(i, Decision) and i.action in _VERDICTS), None
        )

    def offer_actor(self, attempt: Attempt) -> bool:
        """Tells if the actor of an attempt that has ended is kept for another trial."""
        self.handle(events.ActorFreed(attempt))
        return attempt.worker in attempt.node.idle

    def no_more_trials(self) -> None:
        """The searcher has none left to give."""
        if not self.ledger.queue and any(node.idle for node in self.ledger.nodes.values()):
            self.handle(events.ActorsUnwanted())
