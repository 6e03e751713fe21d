"""Trials, their attempts and the nodes that those run on. Only the machine writes to these."""

import enum
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tune_headroom.core.decisions import Decision
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import CardUse, Kind, WorkerReading
from tune_headroom.estimate import Settings
from tune_headroom.estimate.growth import Trace

_SLACK = 1e-6
_LINGERING_S = 2.0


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

    def without_sizes(self) -> "Record":
        """For a trial whose config has changed."""
        return replace(self, floors={}, retry_claims={}, alone=[], lone_failures=0, strikes=0)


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
    waited: float = 0.0
    attempt: "Attempt | None" = None
    picks: frozenset[str] = frozenset()
    """Ray's ids of the cards that it has picked for itself."""
    card_floors: dict[int, int] = field(default_factory=dict)
    """What it has failed for, by each card's place among those that it is given."""


class Forecast(NamedTuple):
    """What one attempt needs of one pool."""

    expected: int
    """Its peak."""
    upper: int
    """The peak that it is unlikely to pass."""
    remaining: float | None = None
    """Working seconds until it ends."""
    held: int = 0
    usual: int = 0
    """What it needs between peaks, once it has settled at a level."""
    parked_share: float = 1.0
    """What it keeps of its usual need while it is parked on a card."""


class State(enum.Enum):
    WAITING = "its actor starts, or stands at its gate"
    ADMITTED = "it has a reservation, which the node has yet to grant"
    RUNNING = "it runs"
    HELD = "the guard has stopped it for now"
    PAUSED = "the guard has ended it where no work is lost"
    EVICTED = "the guard has ended it"
    ENDED = "it is over"


_SENT_BACK = {State.PAUSED, State.EVICTED}
TRANSITIONS = {
    # An actor that could not make its gate runs without leave.
    State.WAITING: {State.ADMITTED, State.RUNNING, *_SENT_BACK, State.ENDED},
    State.ADMITTED: {State.WAITING, State.RUNNING, *_SENT_BACK, State.ENDED},
    State.RUNNING: {State.HELD, *_SENT_BACK, State.ENDED},
    State.HELD: {State.RUNNING, *_SENT_BACK, State.ENDED},
    State.PAUSED: {State.ENDED},
    State.EVICTED: {State.ENDED},
    State.ENDED: set(),
}


@dataclass(slots=True)
class Course:
    """What has been seen of one attempt."""

    at_gate: bool = False
    """Its actor has got as far as its gate."""
    arrived_at: float = 0.0
    base: int = 0
    """The host bytes that it held there."""
    began: bool = False
    worked: float = 0.0
    reports: int = 0
    worked_at_report: float = 0.0
    seen_at: float = 0.0
    """When a reading last showed it running."""
    shared_at: dict[Kind, float] = field(default_factory=dict)
    """When another of our trials last held memory in its pool."""
    traces: dict[Kind, Trace] = field(default_factory=dict)
    most_charged: dict[Kind, int] = field(default_factory=dict)
    """Also where that was a guess, which a trace leaves out."""
    elsewhere: int = 0
    """The most that its bundles have held on another node."""
    card_peaks: dict[Pool, int] = field(default_factory=dict)
    numbered: tuple[str, ...] = ()
    """The cards as its errors number them."""
    picked: tuple[Pool, ...] = ()
    """The cards that it is on without having been given them."""
    has_picked: bool = False
    """It does its work on those."""
    placed: bool = False
    """Ray has given cards to workers that it started, on whichever node."""
    kept: dict[Kind, int] = field(default_factory=dict)
    """What its actor held at its gate."""
    card: CardUse | None = None

    def peak(self, kind: Kind) -> int:
        return self.traces[kind].peak if kind in self.traces else 0


@dataclass(slots=True, eq=False)
class Attempt:
    """One run of a trial, on one node. The node knows it by its lease number."""

    lease: int
    ticket: Ticket
    node: "Node"
    worker: int
    cards: tuple[Pool, ...]
    created_at: float
    state: State = State.WAITING
    since: float = 0.0
    """When it entered that state."""
    reason: str = ""
    """What the guard has done to it in the end, if anything."""
    short_of: Kind = "host"
    """For want of what."""
    forecasts: dict[Kind, Forecast] = field(default_factory=dict)
    """Empty unless it has been admitted."""
    alone: frozenset[Kind] = frozenset()
    """The kinds of pool that it has to itself until it ends."""
    room: int = 0
    """What the sweep had on the host when it was admitted."""
    course: Course = field(default_factory=Course)
    parts: dict[Pool, float] = field(default_factory=dict)
    """Its forecast is for its busiest card. These are the parts of that which fall on each."""
    foreseen: dict[Kind, int] = field(default_factory=dict)
    """In a reused actor, its sizes by its config as it was admitted."""
    at_least: dict[Kind, int] = field(default_factory=dict)
    """Reserved until its first report, whatever its course."""

    def keep_least(self) -> None:
        for kind, least in self.at_least.items() if not self.course.reports else ():
            if need := self.forecasts.get(kind):
                expected, upper = max(need.expected, least), max(need.upper, least)
                self.forecasts[kind] = need._replace(expected=expected, upper=upper)

    def move(self, state: State, now: float) -> None:
        if state not in TRANSITIONS[self.state]:
            raise ValueError(f"an attempt cannot go from {self.state.name} to {state.name}")
        self.state, self.since = state, now

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.node.host, *self.cards)

    @property
    def given(self) -> tuple[Pool, ...]:
        """The cards of which Ray counts a share as its own."""
        return self.cards[: self.ticket.demand.card_count]

    def part(self, pool: Pool) -> float:
        return self.parts.get(pool, 1.0)

    @property
    def admitted(self) -> bool:
        return bool(self.forecasts)

    @property
    def sent_back(self) -> bool:
        return self.state in _SENT_BACK

    @property
    def waits_on_card(self) -> bool:
        return bool(self.course.card and self.course.card.waits)

    @property
    def reused(self) -> bool:
        return self.worker != self.lease

    @property
    def starting(self) -> bool:
        """A new process is on its way to its gate."""
        return not (self.reused or self.course.at_gate)

    def expected(self, kind: Kind) -> int:
        return self.forecasts[kind].expected if kind in self.forecasts else 0


@dataclass(frozen=True, slots=True)
class IdleActor:
    """Kept for the next trial."""

    worker: int
    trial: str
    demand: Demand
    cards: tuple[Pool, ...]
    since: float


@dataclass(frozen=True, slots=True)
class Head:
    """The first trial that waits for room on a node."""

    ticket: Ticket
    last_ahead: int
    """The last lease from before it came first."""


@dataclass(slots=True, eq=False)
class Node:
    id: str
    resources: Mapping[str, float]
    host: Pool
    cards: dict[str, Pool] = field(default_factory=dict)
    workers: Mapping[int, WorkerReading] = field(default_factory=dict)
    attempts: dict[int, Attempt] = field(default_factory=dict)
    """By lease."""
    idle: dict[int, IdleActor] = field(default_factory=dict)
    ended: dict[int, tuple[str, float]] = field(default_factory=dict)
    """For workers that may still hold memory: their last trial, and when it ended."""
    guests: frozenset[int] = frozenset()
    """Workers of other nodes' trials that may have a part here."""
    floors: dict[int, list[int]] = field(default_factory=dict)
    """What each reused worker held, on all pools, as its last few trials began."""
    read_at: float = 0.0
    oom_kills: int | None = None
    oom_killed_at: float = -math.inf
    driver: int = 0
    cores: int | None = None
    blind: bool = False
    """Its monitor is at fault, so one trial runs there at a time."""
    busy_until: float = 0.0
    """Another job holds the CPUs or GPUs that look free to us."""
    stirred_at: float = 0.0
    """When a trial last started or ended here."""
    quiet_until: float = 0.0
    has_gap: bool = False
    """A trial like those that run could start now, though none in the queue can."""
    head: Head | None = None
    wait: Decision | None = None
    """Why the first trial that waits for memory here has to."""

    @property
    def pools(self) -> tuple[Pool, ...]:
        return (self.host, *self.cards.values())

    @property
    def rays_cards(self) -> list[Pool]:
        """A trial may have picked others."""
        return list(self.cards.values())[: math.ceil(self.resources.get("GPU", 0))]

    @property
    def admitted(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.forecasts]

    @property
    def waiting(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.state is State.WAITING]

    def holders(self) -> Iterator[tuple[Demand, tuple[Pool, ...]]]:
        yield from ((attempt.ticket.demand, attempt.given) for attempt in self.attempts.values())
        yield from ((actor.demand, actor.cards) for actor in self.idle.values())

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

    def is_saturated(self, card: Pool) -> bool:
        """One more than it runs to advantage stands by, parked, for the next to end."""
        present = [attempt for attempt in self.admitted if card in attempt.cards]
        too_many = len(present) > (card.reading.most_trials or math.inf)
        return too_many or any(attempt.waits_on_card for attempt in present)

    def used_by(self, worker: int, pool: Pool) -> int:
        reading = self.workers.get(worker)
        return reading.used.get(pool.id, 0) if reading else 0

    def leftovers(self, pool: Pool) -> dict[int, int]:
        """Bytes by worker that belong to no attempt and no idle actor."""
        live = {attempt.worker for attempt in self.attempts.values()} | {*self.idle, *self.guests}
        return {
            worker: count
            for worker, reading in self.workers.items()
            if worker not in live and (count := reading.used.get(pool.id, 0))
        }

    def lingering(self, pool: Pool, now: float) -> dict[int, int]:
        """The leftovers that are not on their way back."""
        return {
            worker: count
            for worker, count in self.leftovers(pool).items()
            if now - self.ended.get(worker, ("", -math.inf))[1] >= _LINGERING_S
        }


def covers(resources: Mapping[str, float], asked: Mapping[str, float]) -> bool:
    return all(resources.get(name, 0.0) + _SLACK >= amount for name, amount in asked.items())
