"""This node's cards as pools, with each worker's share of them."""

from collections import defaultdict
from collections.abc import Mapping

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.readings import PoolReading
from tune_headroom.node.background import Background
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.probes.attribution import CardLedger, Tenant
from tune_headroom.probes.card_total import LARGEST_CONTEXT
from tune_headroom.probes.nvml import CardProbe, CardReading
from tune_headroom.trial.slot import Slot

_PATIENCE_S = 0.03
_HUNG_AFTER_S = 5.0
_HUNG = (
    "GPU memory cannot be read: a call to NVML has hung. Check the cards with nvidia-smi. "
    "Host memory is still guarded, and a trial that runs out on a card runs again."
)
_UNGUARDED = (
    "a trial cannot be made to wait for GPU memory, since {}. "
    "Each trial's peak is reserved from its start, so fewer may run at once."
)


class Cards:
    def __init__(self, node: str, environ: Mapping[str, str], rule: PoolRule) -> None:
        self._node = node
        self._rule = rule
        self._ledgers: dict[str, CardLedger] = defaultdict(CardLedger)
        self._start = Background(lambda: CardProbe(environ))
        self._probe = self._start.result(_HUNG_AFTER_S)
        self._free = Background(lambda: self._probe.free() if self._probe else [])
        self._read = Background(lambda: self._probe.read() if self._probe else [])
        self._pools: list[PoolReading] = []
        self._asks: dict[Worker, int] = {}
        """As they stood before the cards were read."""
        self._obstacles: dict[str, bool] = {}
        self.fresh = True
        """Whether the last reading was a new one."""

    @property
    def _hung(self) -> bool:
        return max(call.late_by for call in (self._start, self._read)) >= _HUNG_AFTER_S

    def faults(self) -> list[str]:
        untold = [why for why, told in self._obstacles.items() if not told]
        self._obstacles = dict.fromkeys(self._obstacles, True)
        faults = [*(self._probe.faults() if self._probe else ()), *([_HUNG] if self._hung else ())]
        return faults + [_UNGUARDED.format(why) for why in untold]

    def pulse(self) -> list[int]:
        return (self._free.result(_PATIENCE_S) or []) if self._pools else []

    def read(self, now: float, workers: Workers) -> list[PoolReading]:
        """The host's guard must not wait for a driver that is slow, or hangs."""
        self._probe = self._probe or self._start.result(0)
        if self.fresh:
            self._asks = {w: w.slot.card.ask for w in workers if w.slot is not None}
        found = self._read.result(_PATIENCE_S) if self._probe and self._probe.has_cards else []
        self.fresh = found is not None or self._hung
        if self.fresh:
            self._pools = self._as_pools(now, [c for c in found or () if not c.unified], workers)
        return self._pools

    def _as_pools(
        self, now: float, cards: list[CardReading], workers: Workers
    ) -> list[PoolReading]:
        for worker in workers:
            if cards and worker.slot is not None:
                self._find_cards(worker, worker.slot, cards, workers.trees.pids(worker.key))
        return [self._read_card(now, card, workers) for card in cards]

    def _pool_id(self, uuid: str) -> str:
        return f"{self._node}/{uuid}"

    def _find_cards(
        self, worker: Worker, slot: Slot, cards: list[CardReading], pids: frozenset[int]
    ) -> None:
        if worker.cards is None and slot.asked_for_gpu and self._probe:
            worker.cards = tuple(map(self._pool_id, self._probe.resolve(slot.devices.decode())))
        # Ray leaves every card visible to an actor that asked for none, and to what it starts.
        touched = [card for card in cards if pids & card.processes.keys()]
        if not touched and not worker.cards and slot.gpu_held >= 0:
            touched = cards[:1]
        if touched:
            ids = [self._pool_id(card.uuid) for card in touched]
            worker.cards = tuple(dict.fromkeys([*(worker.cards or ()), *ids]))

    def _read_card(self, now: float, card: CardReading, workers: Workers) -> PoolReading:
        pool = self._pool_id(card.uuid)
        present = [worker for worker in workers if pool in (worker.cards or ())]
        tenants = {
            str(worker.lease): Tenant(
                workers.trees.pids(worker.key),
                worker.slot.gpu_held if worker.slot and worker.slot.gpu_held >= 0 else None,
                active=worker.granted,
            )
            for worker in present
            if not workers.trees.empty(worker.key)
        }
        shares = self._ledgers[card.uuid].update(now, card, tenants)
        for worker in present:
            worker.used[pool] = used = shares.held.get(str(worker.lease), 0)
            if used and worker.granted and str(worker.lease) in shares.certain:
                worker.peak[pool] = max(worker.peak.get(pool, 0), used)
            if worker.slot is not None and worker in self._asks:
                worker.measure_context(pool, self._asks[worker])
            # Beside another, the card's work may be that one's, and its level a bare context.
            is_its_work = card.busy and (
                used > LARGEST_CONTEXT or used == sum(shares.held.values())
            )
            worker.note_level(now, used if is_its_work and worker.granted else 0)
            if why := worker.obstacle:
                self._obstacles.setdefault(why, False)
        ours = sum(shares.held.values())
        cap = self._rule.limit_bytes(card.total)
        return PoolReading(
            pool,
            "gpu",
            f"GPU {card.ray_id}",
            card.total,
            card.name,
            card.free,
            ours,
            self._rule.reserve_bytes(min(card.free + ours, cap or card.total)),
            cap,
            outsiders=tuple(shares.outsiders),
            card=card.ray_id,
            solo_start=shares.needs_solo_start,
        )

    def close(self) -> None:
        calls = (self._start, self._free, self._read)
        if self._probe and not any(call.late_by for call in calls):
            self._probe.close()
        for call in calls:
            call.close()
