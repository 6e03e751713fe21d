"""Which cards each worker's processes are on, and how they came by them.

Ray gives cards to a trial's own actor, or to the actors and tasks that it starts. A process may
also pick one. NVML shows where each is, unless its pids are another namespace's. Then Ray's books
tell, and failing that, a listing that appears as a process makes its context.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tune_headroom.node.background import Background
from tune_headroom.node.worker import Worker
from tune_headroom.node.workers import Workers
from tune_headroom.probes.attribution import CardLedger
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardProbe, CardReading

ActorCards = Mapping[int, Mapping[int, float]]
"""For the pid of each actor on the node, its share of each card by Ray's index."""

_ASK_EVERY_S = 0.1
_ASKING_SHARE = 1 / 20
"""Of the time. Ray is also asked the less often the longer it has not known a process."""
_SEARCH_EVERY_S = 0.25
_NEW_LISTING_S = 10.0


@dataclass
class Place:
    """Of one worker, during one lease. Cards go by UUID."""

    lease: int
    since: float
    given: list[str] = field(default_factory=list)
    numbered: list[str] = field(default_factory=list)
    picked: dict[str, None] = field(default_factory=dict)
    nested: dict[str, float] = field(default_factory=dict)
    by_pid: dict[int, set[str]] = field(default_factory=dict)
    """The processes whose cards are known."""
    was_lost: bool = False

    @property
    def cards(self) -> list[str]:
        return list(dict.fromkeys([*self.given, *self.nested, *self.picked]))

    def pids_on(self, card: str, pids: frozenset[int]) -> frozenset[int]:
        return frozenset(pid for pid in pids if card in self.by_pid.get(pid, (card,)))


class Whereabouts:
    def __init__(
        self, ledgers: Mapping[str, CardLedger], ask_ray: Callable[[], ActorCards]
    ) -> None:
        self.places: dict[Worker, Place] = {}
        self._ledgers = ledgers
        self._clients = CudaClients()
        self._ask_ray = ask_ray
        self._books = Background(self._timed_ask)
        self._actors: ActorCards = {}
        self._unknown: dict[int, float] = {}
        self._asked_at = self._searched_at = -math.inf
        self._ask_s = 0.0

    def follow(
        self, now: float, workers: Workers, cards: Sequence[CardReading], probe: CardProbe
    ) -> None:
        helpers = {worker: workers.helpers(worker) for worker in workers}
        self._consult_ray(now, {head for heads in helpers.values() for head in heads.values()})
        self.places = {worker: self._place(now, worker, probe) for worker in workers}
        for worker, place in self.places.items():
            pids, heads = workers.trees.pids(worker.key), helpers[worker]
            place.by_pid = {pid: on for pid, on in place.by_pid.items() if pid in pids}
            shares: dict[str, float] = {}
            for pid, head in heads.items():
                for index, share in self._actors.get(head, {}).items():
                    for card in probe.visible[index : index + 1]:
                        place.by_pid.setdefault(pid, set()).add(card)
                        shares[card] = shares.get(card, 0.0) + share * (pid == head)
            place.nested |= shares
            for reading in cards:
                for pid in pids & reading.processes.keys():
                    self._note(place, pid, reading.uuid, heads)
            counted = worker.slot is not None and worker.slot.gpu_held > 0
            if counted and not place.cards and not any(card.processes for card in cards):
                # Nothing tells which, and CUDA's default is the first.
                place.picked = dict.fromkeys(place.numbered[:1])
        if now - self._searched_at >= _SEARCH_EVERY_S:
            self._searched_at = now
            self._search(now, workers, helpers)

    def _place(self, now: float, worker: Worker, probe: CardProbe) -> Place:
        slot, old = worker.slot, self.places.get(worker)
        lease = slot.lease if slot is not None else 0
        if old is not None and old.lease == lease:
            return old
        place = Place(lease, now)
        if slot is not None and lease:
            devices = slot.devices.decode()
            place.numbered = probe.resolve(None if devices == "*" else devices)
            place.given = probe.resolve(slot.given.decode()) if slot.asked_for_gpu else []
            # A context stays for as long as its process.
            for card in old.by_pid.get(slot.pid, ()) if old else ():
                self._note(place, slot.pid, card, {})
        return place

    def _note(self, place: Place, pid: int, card: str, heads: Mapping[int, int]) -> None:
        place.by_pid.setdefault(pid, set()).add(card)
        if card in place.given or card in place.nested:
            return
        if pid in heads and heads[pid] not in self._actors:
            place.nested[card] = 0.0
        else:
            place.picked[card] = None

    def _search(
        self, now: float, workers: Workers, helpers: Mapping[Worker, Mapping[int, int]]
    ) -> None:
        """For processes that have a context, and are listed on none of their worker's cards."""
        unclaimed = sorted(
            (since, card)
            for card, ledger in self._ledgers.items()
            for since in ledger.unclaimed().values()
            if now - since < _NEW_LISTING_S
        )
        for worker, place in self.places.items():
            found = next((each for each in unclaimed if each[0] >= place.since), None)
            pids = workers.trees.pids(worker.key) if found else ()
            users = list(filter(self._clients.has_context, pids))
            lost = [pid for pid in users if pid not in place.by_pid]
            listed = sum(ledger.listed(str(worker.lease)) for ledger in self._ledgers.values())
            # At a second look: it may have made its context since the cards were read.
            was_lost, place.was_lost = place.was_lost, bool(lost) and len(users) - listed >= 0.5
            if found and was_lost and place.was_lost:
                unclaimed.remove(found)
                self._note(place, lost[0], found[1], helpers[worker])

    def _consult_ray(self, now: float, heads: set[int]) -> None:
        self._unknown = {pid: self._unknown.get(pid, now) for pid in heads - self._actors.keys()}
        if not self._unknown:
            return
        age = now - max(self._unknown.values())
        interval = max(_ASK_EVERY_S, age * _ASKING_SHARE, self._ask_s / _ASKING_SHARE)
        if self._books.late_by or now - self._asked_at >= interval:
            self._asked_at = now
            if (actors := self._books.result(0.01)) is not None:
                self._actors = actors

    def _timed_ask(self) -> ActorCards:
        began = time.thread_time()
        actors = self._ask_ray()
        self._ask_s = time.thread_time() - began
        return actors

    def close(self) -> None:
        self._books.close()
