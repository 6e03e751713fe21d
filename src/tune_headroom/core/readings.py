"""What passes between the driver and a node: orders one way, readings the other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tune_headroom.core.holder import Holder

Kind = Literal["host", "gpu"]
KINDS: tuple[Kind, ...] = ("host", "gpu")

Phase = Literal["starting", "gated", "running", "gone"]
"""A worker starts, waits at its gate, runs a trial and exits. What it forked may outlive it."""


@dataclass(frozen=True, slots=True)
class PoolReading:
    """One node's host memory, or one card."""

    id: str
    kind: Kind
    label: str
    limit: int
    """The tightest limit that can kill."""
    source: str
    free: int
    """Bytes left under that limit."""
    ours: int
    """Bytes that this sweep's workers hold, ended ones included."""
    reserve: int
    cap: int | None = None
    """The user's `limit` on `ours`."""
    least_room: int | None = None
    """The least `room` since the last reading."""
    least_headroom: int | None = None
    outsiders: tuple[Holder, ...] = ()
    promised: int = 0
    """Free bytes that other sweeps on the node hold leases on, or are owed next."""
    other_sweeps: int = 0
    """Bytes that they hold."""
    files: int = 0
    """Bytes in files on tmpfs, which are memory too."""
    card: str | None = None
    """Ray's id for the card."""
    solo_start: bool = False
    """Whose bytes are whose can only be told if trials start one at a time."""
    most_trials: int | None = None
    """No more are to step on the card at once."""
    useful: int | None = None
    """More than this have proved to gain nothing."""

    def capped(self, count: int) -> int:
        return count if self.cap is None else min(count, self.cap)

    @property
    def room(self) -> int:
        """The most that this sweep could hold now, reserve included."""
        return self.capped(self.free + self.ours)

    @property
    def headroom(self) -> int:
        return self.room - self.ours


class CardUse(NamedTuple):
    """A trial whose allocations on a card ask first. Sizes include its context."""

    pool: str
    allowed: int
    """What it may hold without asking."""
    asked: int = 0
    """What it is waiting to be allowed, if anything."""
    between_steps: bool = False
    """It is asking from the end of a step: it is parked."""
    to_park: bool = False
    parked: int = 0
    """What it keeps between two steps."""
    usual: int = 0
    """What a step needs, once it has warmed up."""
    steps: int = 0
    stepped_at: float = 0.0
    """Working seconds at the end of the last."""
    stepping: bool = False
    """Its next step will end soon. It is not loading or evaluating."""
    waits: bool = False
    """It has been asking for more than a moment."""


class WorkerReading(NamedTuple):
    """One trial actor with all that it started. Sizes are by pool id."""

    lease: int
    phase: Phase
    used: dict[str, int]
    peak: Mapping[str, int] = {}
    """Since its lease was granted. A pool is left out while nothing sure is known of it."""
    base: int = 0
    """Host bytes at the gate, before any of the trial's own code had run."""
    floor: int = 0
    """The same, on host and cards together."""
    worked: float = 0.0
    """Seconds since the grant, less those held."""
    held: bool = False
    cards: tuple[str, ...] | None = None
    """The card pools that it really has, once known."""
    pid: int | None = None
    greedy: str | None = None
    """Why it takes most of a card whatever it needs, if it does."""
    still: float = 0.0
    """Seconds for which it has neither reported nor worked, though free to."""
    stalled: bool = False
    """That is longer than it usually rests."""
    overdue: float = 0.0
    """Seconds by which its next report is late."""
    unsaved: float = 0.0
    """Seconds of work that an eviction would throw away."""
    between_reports: bool = False
    """It stands at its gate after a report."""
    pausable: bool = False
    """It can be saved at its next report."""
    evicted: bool = False
    cards_unknown: bool = False
    """It has asked for a GPU, and the cards have yet to be read since."""
    untouched: tuple[str, ...] = ()
    """The cards on which it runs, though it has neither taken memory there nor reported."""
    picked: tuple[str, ...] = ()
    """Those among its cards that it uses without having been given them."""
    nested: Mapping[str, float] = {}
    """The shares of cards that Ray gave to actors that it started. For tasks, 0: it is unknown."""
    numbered: tuple[str, ...] = ()
    """The cards as CUDA numbers them in its own process."""
    kept: Mapping[str, int] = {}
    """What it held at its gate."""
    card: CardUse | None = None
    unguarded: bool = False
    """It shares a card, and takes memory there without asking."""
    at_work: bool = False
    """It has been seen to train, so that what it holds is no longer that of its start."""


@dataclass(frozen=True, slots=True)
class GuardEvent:
    action: Literal["hold", "release", "turn", "pause", "evict", "terminate"]
    lease: int
    worker: int
    used: int
    reason: str
    card: str | None = None
    """The pool, unless it is the host."""


@dataclass(frozen=True, slots=True)
class NodeReading:
    pools: tuple[PoolReading, ...]
    """Host first."""
    workers: dict[int, WorkerReading]
    events: tuple[GuardEvent, ...] = ()
    oom_kills: int | None = None
    driver: int = 0
    """What the sweep's driver holds, if it is on this node."""
    faults: tuple[str, ...] = ()
    cores: int | None = None
    fork_servers: int = 0
    """What the processes hold that actors are forked from."""
    blind: bool = False
    """The node could not be read, so its sizes are old and nothing guards it."""


class Order(NamedTuple):
    """The driver's proposal for one lease."""

    worker: int
    admitted: bool
    needs: dict[str, int]
    """By pool id, what must be free for the node to grant it."""
    expected: int = 0
    """This and the next three are its forecast for the host."""
    upper: int = 0
    usual: int = 0
    remaining: float = 0.0
    failures: int = 0
    protected: bool = False
    """It is having its undisturbed run."""
    card_upper: int = 0
    card_soon: int = 0
    """The part of that which it may reach within its next steps."""


@dataclass(frozen=True, slots=True)
class Orders:
    """All that a node needs to know, so that a new agent can take over from any one of these."""

    leases: dict[int, Order] = field(default_factory=dict)
    idle: frozenset[int] = frozenset()
    """Workers that are kept for reuse."""
    wanted: dict[str, int] = field(default_factory=dict)
    """Bytes by pool for the next trial, which does not fit yet."""
    issued: int = 0
    """A lease up to this number that is not among `leases` has ended."""
    crowded: bool = False
    """Outsiders hold host memory that is worth waiting for."""
    cards_seen_out: bool = False
    """A trial on a card has run to its end, so that late peaks are in the forecasts."""
