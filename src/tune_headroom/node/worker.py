"""One trial's actor with all that it started, as its node sees it."""

from dataclasses import dataclass, field
from functools import partial

from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer
from tune_headroom.core.readings import CardUse, Phase, WorkerReading
from tune_headroom.node.progress import Progress
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.trial.slot import Gate, Position, Slot
from tune_headroom.units import GiB

_NO_HOOK = "its own process does not take it through PyTorch or CuPy"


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
    ask: int = 0
    """Its latest ask that had been made when its card was read."""
    waits: bool = False
    at_work: bool = False
    level: tuple[float, int] = (0.0, 0)
    """Since when it has held so much of a card that is at work."""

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
        self.granted = self.waits = self.at_work = False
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
            self.granted = True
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
        if slot is not None and (use := self._card_use()):
            measured = slot.card.context + (slot.card.peak or slot.card.holding)
            return max(int(measured), use.usual, use.asked * use.waits)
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
    def has_new_ask(self) -> bool:
        return self.slot is not None and self.slot.card.ask != self.ask

    @property
    def is_asking(self) -> bool:
        return self.slot is not None and self.slot.card.answer != self.ask

    def note_level(self, now: float, used: int) -> None:
        since, level = self.level
        if not level or used != level:
            self.level = (now, used)
        else:
            self.at_work |= now - since >= Policy().at_work_s

    def measure_context(self, pool: str, ask: int) -> None:
        """It stands still while it asks, so the rest of what it holds is its context."""
        assert self.slot is not None
        card, self.ask = self.slot.card, ask
        if self.is_asking:
            card.context = max(self.used[pool] - card.holding, 0)

    def _card_use(self, worked: float = 0.0) -> CardUse | None:
        if self.slot is None or not self.granted or len(self.cards or ()) != 1:
            return None
        card, [pool] = self.slot.card, self.cards or ()
        if not card.hooked or (card.obstacle and not self.is_asking):
            return None
        context = card.context
        return CardUse(
            pool,
            context + (card.holding if self.is_asking else card.allowance),
            (context + card.asked) * self.is_asking,
            bool(card.between_steps),
            bool(card.to_park),
            context + card.parked,
            (context + card.usual) * bool(card.usual),
            card.steps,
            card.stepped_at,
            card.is_stepping(worked),
            self.waits,
        )

    def answer(self, answer: Answer) -> None:
        assert self.slot is not None
        card, self.waits = self.slot.card, answer.waits
        card.to_park = answer.to_park
        if answer.allowance is not None:
            card.allowance = answer.allowance - card.context
            card.answer = self.ask

    @property
    def obstacle(self) -> str | None:
        """Why it takes a shared card's memory without asking, if it does."""
        if self.slot is None or not self.slot.card.wanted:
            return None
        if self.slot.card.hooked or self.slot.reported_at < 0 or not self.slot.gpu_peak:
            return self.slot.card.obstacle.decode(errors="ignore") or None
        return self.slot.card.obstacle.decode(errors="ignore") or _NO_HOOK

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
            card=self._card_use(worked),
            unguarded=self.obstacle is not None,
            at_work=self.at_work or bool(slot.card.usual),
        )
