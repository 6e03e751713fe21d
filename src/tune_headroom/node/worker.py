"""One trial's actor with all that it started, as its node sees it."""

from dataclasses import dataclass, field
from functools import partial

from tune_headroom.core.readings import Phase, WorkerReading
from tune_headroom.node.asks import Asks
from tune_headroom.node.progress import Progress
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.trial.slot import Gate, Position, Slot
from tune_headroom.units import GiB


@dataclass(eq=False)
class Worker:
    """Sizes are by pool id."""

    id: int
    lease: int
    slot: Slot | None = None
    """None until the actor has made it, and on a node that has only tasks or actors of its own."""
    alive: bool = True
    borrowed: int = 0
    """Host bytes that it shares with the fork server it was forked from. They are not its own."""
    used: dict[str, int] = field(default_factory=dict)
    peak: dict[str, int] = field(default_factory=dict)
    base: int = 0
    at_gate: dict[str, int] = field(default_factory=dict)
    cards: tuple[str, ...] | None = None
    picked: tuple[str, ...] = ()
    nested: dict[str, float] = field(default_factory=dict)
    numbered: tuple[str, ...] = ()
    mps_clients: frozenset[int] | None = None
    """None unless one of its cards is under MPS."""
    granted: bool = False
    held: bool = False
    suspended_at: float | None = None
    killed: bool = False
    found_at: float | None = None
    ended_at: float | None = None
    progress: Progress = field(default_factory=Progress)
    asks: Asks = field(default_factory=Asks)

    @property
    def key(self) -> str:
        return str(self.id)

    @property
    def phase(self) -> Phase:
        if not self.alive:
            return "gone"
        if self.slot is None or not self.slot.position or self.slot.gate_for != self.slot.lease:
            return "starting"
        waiting = self.slot.position == Position.BEFORE_START and not self.granted
        return "gated" if waiting else "running"

    @property
    def has_arrived(self) -> bool:
        """It has come to its gate with a lease that is yet to be taken up."""
        return (
            self.slot is not None
            and bool(self.slot.position)
            and self.slot.gate_for != self.slot.lease
        )

    def receive(self, host: str, gate: Gate) -> None:
        slot = self.slot
        assert slot is not None
        slot.gate, slot.host_base = gate, self.used[host]
        slot.suspended_seconds, slot.host_peak, slot.gpu_peak = 0.0, 0, 0
        slot.card.answer, slot.card.allowance, slot.card.to_park = slot.card.ask, 0, False
        slot.gate_for = slot.lease
        self.granted, self.asks = False, Asks(slot.card)
        self.peak, self.at_gate, self.progress = {}, dict(self.used), Progress()

    def follow(self, now: float, host: str, trees: ProcessTrees) -> None:
        """Takes in what the actor has written, and tells it of its peaks."""
        slot, effort = self.slot, partial(trees.effort, self.key)
        if slot is None:
            # It has no clock of its own, as it is another node's trial or has yet to start.
            self.found_at = self.found_at or now
            self.progress.note(now - self.found_at, -1.0, self.used[host], effort)
            return
        slot.heartbeat = now
        if slot.position == Position.NOT_READY or slot.gate_for != slot.lease:
            return
        self.lease, self.base = slot.lease, slot.host_base
        if slot.position != Position.BEFORE_START and not self.granted:
            # An earlier agent granted it, or none was asked.
            self.granted, self.asks = True, Asks(slot.card)
            slot.gate = Gate.EVICTED if slot.gate == Gate.EVICTED else Gate.OPEN
        running = self.granted and self.ended_at is None
        if running and self.suspended_at is None:
            self.progress.note(slot.worked(now), slot.reported_at, self.used[host], effort)
            self.progress.note_step(slot.card.stepped_at)
        if slot.peaks_epoch != slot.epoch:
            slot.host_peak, slot.gpu_peak, self.peak = 0, 0, {}
            slot.peaks_epoch = slot.epoch
        elif running:
            slot.host_peak = self.peak[host] = max(slot.host_peak, self.used[host])
            slot.gpu_peak = max((n for p, n in self._peaks(host).items() if p != host), default=0)

    def _peaks(self, host: str) -> dict[str, int]:
        return {p: peak if p == host else self._needed(p, peak) for p, peak in self.peak.items()}

    def _needed(self, card: str, peak: int) -> int:
        """Its peak on a card, less the cache that its allocator would give up if it had to."""
        slot = self.slot
        if (asked := self.asks.peak) is not None:
            return asked
        # Its counters are those of its own process, on its busiest card.
        is_busiest = peak >= max(self.peak.get(each, 0) for each in self.cards or [card])
        if (
            slot is None
            or slot.gpu_held < 0
            or slot.greedy
            or card in self.nested
            or not is_busiest
        ):
            return peak
        context = max(peak - slot.gpu_peak_held, min(self.used[card] - slot.gpu_held, GiB), 0)
        return int(context + slot.gpu_peak_needed)

    @property
    def obstacle(self) -> str | None:
        reported = self.slot is not None and self.slot.reported_at >= 0 and self.slot.gpu_peak > 0
        return self.asks.obstacle(has_reported_use=reported)

    def reading(self, now: float, host: str, *, has_cards: bool, unread: bool) -> WorkerReading:
        """`unread` tells that the cards' last reading did not come in time."""
        slot, used, progress = self.slot, dict(self.used), self.progress
        if slot is None:
            return WorkerReading(
                self.lease,
                self.phase,
                used,
                self._peaks(host),
                cards=self.cards,
                still=progress.idle,
                nested=self.nested,
            )
        worked, cards = slot.worked(self.suspended_at or now), self.cards or ()
        untouched = self.granted and slot.reported_at < 0
        return WorkerReading(
            self.lease,
            self.phase,
            used,
            self._peaks(host),
            self.base,
            sum(self.at_gate.values()),
            worked,
            self.held,
            self.cards,
            slot.pid,
            slot.greedy.decode(errors="ignore") or None,
            progress.idle,
            progress.stalled,
            progress.overdue,
            unsaved=0.0 if slot.is_saved else max(worked - max(slot.saved_at, 0.0), 1e-3),
            between_reports=slot.position == Position.BETWEEN_REPORTS,
            pausable=bool(slot.pausable),
            evicted=self.killed,
            picked=self.picked,
            nested=self.nested,
            numbered=self.numbered,
            kept=self.at_gate,
            cards_unknown=bool(slot.asked_for_gpu)
            and (unread or (has_cards and self.cards is None)),
            untouched=tuple(
                c for c in cards if untouched and used.get(c, 0) <= self.at_gate.get(c, 0)
            ),
            card=self.asks.use(worked),
            unguarded=self.obstacle is not None,
            at_work=self.asks.at_work,
        )
