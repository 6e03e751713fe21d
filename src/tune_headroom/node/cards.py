"""This node's cards as pools, with each worker's share of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import psutil

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.holder import Holder
from tune_headroom.core.readings import PoolReading
from tune_headroom.node.asks import Asks
from tune_headroom.node.background import Background
from tune_headroom.node.whereabouts import ActorCards, Place, Whereabouts
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.probes.attribution import CardLedger, Tenant
from tune_headroom.probes.card_total import LARGEST_CONTEXT
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardProbe, CardReading
from tune_headroom.probes.outsiders import program_name

_PATIENCE_S = 0.03
_HUNG_AFTER_S = 5.0
_SURVEY_EVERY_S = 1.0
"""For the cards that are no pools, in case a trial picks one."""
_HUNG = (
    "GPU memory cannot be read: a call to NVML has hung. Check the cards with nvidia-smi. "
    "Host memory is still guarded, and a trial that runs out on a card runs again."
)
_UNGUARDED = (
    "a trial cannot be made to wait for GPU memory, since {}. "
    "Each trial's peak is reserved from its start, so fewer may run at once."
)


class Cards:
    def __init__(
        self,
        node: str,
        environ: Mapping[str, str],
        rule: PoolRule,
        gpus: int | None,
        driver: int | None,
        actor_cards: Callable[[], ActorCards],
    ) -> None:
        self._node = node
        self._rule = rule
        self._ledgers: dict[str, CardLedger] = defaultdict(CardLedger)
        self._whereabouts = Whereabouts(self._ledgers, actor_cards)
        self._gpus = gpus
        self._driver = driver
        self._drivers_listing: tuple[str, int] | None = None
        self._picked: dict[str, None] = {}
        self._due: list[str] = []
        self._surveyed_at = self._sought_at = -math.inf
        self._start = Background(lambda: CardProbe(environ))
        self._probe = self._start.result(_HUNG_AFTER_S)
        self._free = Background(lambda: self._probe.free(self._uuids) if self._probe else [])
        self._read = Background(lambda: self._probe.read(self._due) if self._probe else [])
        self._pools: list[PoolReading] = []
        self._asks: dict[Asks, int] = {}
        """As they stood before the cards were read."""
        self._obstacles: dict[str, bool] = {}
        self.fresh = True
        """Whether the last reading was a new one."""

    @property
    def _hung(self) -> bool:
        return max(call.late_by for call in (self._start, self._read)) >= _HUNG_AFTER_S

    @property
    def _uuids(self) -> list[str]:
        """Of the pools: Ray's cards, CUDA's default, and any that a trial has picked."""
        visible = self._probe.visible if self._probe else []
        count = None if self._gpus is None else max(self._gpus, 1)
        return list(dict.fromkeys([*visible[:count], *self._picked]))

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
            self._asks = {worker.asks: worker.asks.latest for worker in workers}
            self._due = self._uuids
            if self._probe and self._due and now - self._surveyed_at >= _SURVEY_EVERY_S:
                self._surveyed_at, self._due = now, self._probe.reachable
        found = self._read.result(_PATIENCE_S) if self._due else []
        self.fresh = found is not None or self._hung
        if self.fresh:
            self._pools = self._as_pools(now, [c for c in found or () if not c.unified], workers)
        pools: dict[object, str] = {(pool.id,): pool.id for pool in self._pools}
        for worker in workers:
            worker.asks.attend(pools.get(worker.cards))
        return self._pools

    def _as_pools(
        self, now: float, cards: list[CardReading], workers: Workers
    ) -> list[PoolReading]:
        if not cards or self._probe is None:
            return []
        self._whereabouts.follow(now, workers, cards, self._probe)
        for worker, place in self._whereabouts.places.items():
            self._picked |= dict.fromkeys(place.cards)
            self._settle(worker, place)
        readings = {card.uuid: self._read_card(now, card, workers) for card in cards}
        if now - self._sought_at >= _SURVEY_EVERY_S:
            self._sought_at = now
            self._find_driver(cards)
        return [readings[uuid] for uuid in self._uuids if uuid in readings]

    def _pool_id(self, uuid: str) -> str:
        return f"{self._node}/{uuid}"

    def _settle(self, worker: Worker, place: Place) -> None:
        cards = tuple(map(self._pool_id, place.cards))
        for left in {*(worker.cards or ())} - {*cards}:
            worker.used.pop(left, None)
            worker.peak.pop(left, None)
        worker.cards = cards if cards or place.lease else None
        worker.picked = tuple(
            self._pool_id(card) for card in place.picked if card not in place.nested
        )
        worker.numbered = tuple(map(self._pool_id, place.numbered))
        worker.nested = {self._pool_id(card): share for card, share in place.nested.items()}

    def _tenant(self, card: str, worker: Worker, workers: Workers) -> Tenant:
        place, slot = self._whereabouts.places[worker], worker.slot
        counted = slot is not None and slot.gpu_held >= 0 and card not in place.nested
        return Tenant(
            place.pids_on(card, workers.trees.pids(worker.key)),
            slot.gpu_held if slot is not None and counted else None,
            active=worker.granted or slot is None,
            since=None if card in place.given else place.since,
        )

    def _read_card(self, now: float, card: CardReading, workers: Workers) -> PoolReading:
        pool = self._pool_id(card.uuid)
        present = [worker for worker in workers if pool in (worker.cards or ())]
        tenants = {
            str(worker.lease): tenant
            for worker in present
            if (tenant := self._tenant(card.uuid, worker, workers)).pids
        }
        shares = self._ledgers[card.uuid].update(now, card, tenants)
        for worker in present:
            if card.mps_clients:
                listed = card.mps_clients & workers.trees.pids(worker.key)
                worker.mps_clients = listed | (worker.mps_clients or frozenset())
            worker.used[pool] = used = shares.held.get(str(worker.lease), 0)
            if used and worker.granted and str(worker.lease) in shares.certain:
                worker.peak[pool] = max(worker.peak.get(pool, 0), used)
            if worker.asks in self._asks:
                worker.asks.hear(self._asks[worker.asks], used)
            # Beside another, the card's work may be that one's, and its level a bare context.
            is_its_work = card.busy and (
                used > LARGEST_CONTEXT or used == sum(shares.held.values())
            )
            worker.asks.note_level(now, used if is_its_work and worker.granted else 0)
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
            outsiders=tuple(self._marked(card.uuid, holder) for holder in shares.outsiders),
            card=card.ray_id,
            solo_start=shares.needs_solo_start,
        )

    def _marked(self, card: str, holder: Holder) -> Holder:
        if self._driver and (
            holder.pid == self._driver or (card, holder.pid) == self._drivers_listing
        ):
            with suppress(psutil.Error):
                process = psutil.Process(self._driver)
                script = program_name(process, process.cmdline()).rpartition(" ")[2]
                name = f"this sweep's own script {script}"
                return replace(holder, name=name, pid=self._driver, is_driver=True)
        return holder

    def _find_driver(self, cards: list[CardReading]) -> None:
        """Under another namespace's pids it can be told only if it is the one stranger."""
        strangers = [(c, pid) for c, ledger in self._ledgers.items() for pid in ledger.unclaimed()]
        if self._driver and self._drivers_listing not in strangers:
            hidden = len(strangers) == 1 and not any(self._driver in c.processes for c in cards)
            found = hidden and CudaClients().has_context(self._driver)
            self._drivers_listing = strangers[0] if found else None

    def close(self) -> None:
        self._whereabouts.close()
        calls = (self._start, self._free, self._read)
        if self._probe and not any(call.late_by for call in calls):
            self._probe.close()
        for call in calls:
            call.close()
