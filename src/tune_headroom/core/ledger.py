"""Who waits, who holds a lease, and where."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import Kind, Phase, WorkerReading
from tune_headroom.estimate import Settings
from tune_headroom.estimate.growth import Trace

_SLACK = 1e-6


@dataclass(frozen=True, slots=True)
class Demand:
    """What a trial asks of Ray."""

    resources: tuple[tuple[str, float], ...] = (("CPU", 1.0),)
    nodes: frozenset[str] | None = None
    """The nodes that it is restricted to, if any."""
    elsewhere: tuple[tuple[str, float], ...] = ()
    """What its bundles on other nodes ask for, together."""

    @property
    def in_all(self) -> dict[str, float]:
        return dict(Counter(dict(self.resources)) + Counter(dict(self.elsewhere)))

    @property
    def gpus(self) -> float:
        return dict(self.resources).get("GPU", 0.0)

    @property
    def card_count(self) -> int:
        return 0 if not self.gpus else max(int(self.gpus), 1)

    @property
    def card_share(self) -> float:
        return min(self.gpus, 1.0)


@dataclass(slots=True)
class Record:
    """What a trial's failures have shown. It outlives the driver."""

    failures: int = 0
    floors: dict[Kind, int] = field(default_factory=dict)
    """It needs at least this much."""
    retry_claims: dict[Kind, int] = field(default_factory=dict)
    alone: list[Kind] = field(default_factory=list)
    lone_failures: int = 0
    """With the pool to itself."""
    strikes: int = 0
    """Those among them for which nothing else had taken room."""
    refusals: int = 0
    """Memory errors that it raised itself."""
    disturbed: bool = False
    """We have sent it back, so that it may trip over what it did before."""
    protected: bool = False
    """It is having its undisturbed run."""

    @property
    def is_retry(self) -> bool:
        return bool(self.failures) or self.protected

    def forget_sizes(self) -> None:
        """For a trial whose config has changed."""
        self.floors, self.retry_claims, self.alone = {}, {}, []
        self.lone_failures = self.strikes = 0


@dataclass(slots=True, eq=False)
class Ticket:
    """A trial from the time it is queued until it has ended."""

    trial: str
    demand: Demand
    position: int
    queued_at: float
    record: Record = field(default_factory=Record)
    settings: Settings = field(default_factory=dict)
    identity: str = ""
    """The same for trials whose configs are. Settings leave some differences out."""
    hints: dict[Kind, int] = field(default_factory=dict)
    iteration: int = 0
    """Where its next attempt will take up."""
    worth: float = 1.0
    waited: float = 0.0
    promise: tuple[float, frozenset[int]] | None = None
    """While it is the next to run on a node: its time to start, and the leases ahead of it."""
    lease: "Lease | None" = None


@dataclass(slots=True, eq=False)
class Lease:
    """One attempt at a trial, on one node."""

    id: int
    ticket: Ticket
    node: "Node"
    worker: int
    cards: tuple[Pool, ...]
    created_at: float
    go: bool = False
    alone: frozenset[Kind] = frozenset()
    """The kinds of pool that it has to itself until it ends."""
    phase: Phase = "starting"
    base: int = 0
    held_since: float | None = None
    evicted: str | None = None
    paused: bool = False
    host_room: int = 0
    """What the sweep had when this trial was let go."""
    denied_since: float | None = None
    seen_at: float = 0.0
    """When a reading last showed it running."""
    shared_at: dict[Kind, float] = field(default_factory=dict)
    """When another of our trials last held memory in its pool."""
    most_charged: dict[Kind, int] = field(default_factory=dict)
    upfront: int = 0
    """The host bytes that it needs at once. The rest of its claim may be on loan."""
    granted: dict[Kind, int] = field(default_factory=dict)
    claims: dict[Kind, int] = field(default_factory=dict)
    doubts: dict[Kind, int] = field(default_factory=dict)
    """Growth beyond the claim that nothing has ruled out yet."""
    plateau: int = 0
    """Its host claim, if it is steady while no trial has been seen to its end."""
    brief: int = 0
    """The part of its host claim that it needs only now and then."""
    traces: dict[Kind, Trace] = field(default_factory=dict)
    worked: float = 0.0
    reports: int = 0
    worked_at_report: float = 0.0
    duration: float | None = None
    """Expected working seconds from grant to end."""

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.node.host, *self.cards)

    @property
    def held(self) -> bool:
        return self.held_since is not None

    @property
    def reused(self) -> bool:
        return self.worker != self.id

    def peak(self, kind: Kind) -> int:
        return self.traces[kind].peak if kind in self.traces else 0


@dataclass(frozen=True, slots=True)
class Spare:
    """An idle actor, kept for the next trial."""

    worker: int
    trial: str
    demand: Demand
    cards: tuple[Pool, ...]


@dataclass(slots=True, eq=False)
class Node:
    id: str
    resources: Mapping[str, float]
    host: Pool
    cards: dict[str, Pool] = field(default_factory=dict)
    workers: Mapping[int, WorkerReading] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    spares: dict[int, Spare] = field(default_factory=dict)
    ended: dict[int, tuple[str, float]] = field(default_factory=dict)
    """For workers that may still hold memory: their last trial, and when it ended."""
    guests: set[int] = field(default_factory=set)
    """Workers of other nodes' trials that may have a part here."""
    floors: dict[int, list[int]] = field(default_factory=dict)
    """What each reused worker held, on all pools, as its last few trials began."""
    read_at: float = 0.0
    oom_kills: int | None = None
    oom_killed_at: float = float("-inf")
    driver: int = 0
    cores: int | None = None
    blind: bool = False
    """Its monitor is at fault, so one trial runs there at a time."""
    busy_until: float = 0.0
    """Another job holds the CPUs or GPUs that look free to us."""
    next_in_line: Ticket | None = None
    in_line_since: float = 0.0
    overtaken: int = 0
    wanted: dict[str, int] = field(default_factory=dict)

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.host, *self.cards.values())

    def holders(self) -> Iterator[tuple[Demand, tuple[Pool, ...]]]:
        yield from ((lease.ticket.demand, lease.cards) for lease in self.leases.values())
        yield from ((spare.demand, spare.cards) for spare in self.spares.values())

    def could_run(self, demand: Demand) -> bool:
        allowed = demand.nodes is None or self.id in demand.nodes
        return allowed and covers(self.resources, dict(demand.resources))

    def has_slot(self, demand: Demand) -> bool:
        left = dict(self.resources)
        for taken, _ in self.holders():
            for name, amount in taken.resources:
                left[name] = left.get(name, 0.0) - amount
        return covers(left, dict(demand.resources))

    def has_share(self, card: Pool, demand: Demand) -> bool:
        taken = sum(held.card_share for held, cards in self.holders() if card in cards)
        return taken + demand.card_share <= 1 + _SLACK

    def used_by(self, worker: int, pool: Pool) -> int:
        reading = self.workers.get(worker)
        return reading.used.get(pool.id, 0) if reading else 0

    def leftovers(self, pool: Pool) -> dict[int, int]:
        """Bytes by worker that belong to no lease and no spare."""
        live = {lease.worker for lease in self.leases.values()} | {*self.spares, *self.guests}
        return {
            worker: count
            for worker, reading in self.workers.items()
            if worker not in live and (count := reading.used.get(pool.id, 0))
        }


def covers(resources: Mapping[str, float], asked: Mapping[str, float]) -> bool:
    return all(resources.get(name, 0.0) + _SLACK >= amount for name, amount in asked.items())
