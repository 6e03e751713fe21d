"""This node's cards as pools, with each worker's share of them."""

from collections import defaultdict
from collections.abc import Mapping

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.readings import PoolReading
from tune_headroom.node.slot import Slot
from tune_headroom.node.workers import Worker, Workers
from tune_headroom.probes.attribution import CardLedger, Tenant
from tune_headroom.probes.nvml import CardProbe, CardReading
from tune_headroom.units import GiB

_FRAGMENTATION = 1.25


class Cards:
    def __init__(self, node: str, environ: Mapping[str, str], rule: PoolRule) -> None:
        self._node = node
        self._rule = rule
        self._probe = CardProbe(environ)
        self._ledgers: dict[str, CardLedger] = defaultdict(CardLedger)

    def faults(self) -> list[str]:
        return self._probe.faults()

    def pulse(self) -> list[int]:
        return self._probe.free()

    def read(self, now: float, workers: Workers) -> list[PoolReading]:
        cards = [card for card in self._probe.read() if not card.unified]
        for worker in workers:
            if cards and worker.slot is not None:
                self._find_cards(worker, worker.slot, cards, workers.trees.pids(worker.key))
        return [self._read_card(now, card, workers) for card in cards]

    def _pool_id(self, uuid: str) -> str:
        return f"{self._node}/{uuid}"

    def _find_cards(
        self, worker: Worker, slot: Slot, cards: list[CardReading], pids: frozenset[int]
    ) -> None:
        if worker.cards is None and slot.asked_for_gpu:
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
        self._probe.close()


def needed(peak: int, used: int, slot: Slot) -> int:
    """A trial's peak on a card, less the cache that its allocator would give up if it had to."""
    if slot.gpu_held < 0 or slot.greedy:
        return peak
    context = max(peak - slot.gpu_peak_held, min(used - slot.gpu_held, GiB), 0)
    return int(context + min(slot.gpu_peak_held, _FRAGMENTATION * slot.gpu_peak_needed))
