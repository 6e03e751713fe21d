"""Keeps a node's entry in the ledger in step with the node: readings in, orders out."""

from collections.abc import Mapping

from tune_headroom.core.decisions import Decision
from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Lease, Node
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import GuardEvent, Kind, NodeReading, Order, Orders, WorkerReading
from tune_headroom.estimate.growth import Trace

_DENIED_FOR_S = 2.0
_SEEN_WITHIN_S = 30.0
_KEPT_FLOORS = 4
_DOUBTED_FOR_S = 2.0


def absorb(
    node: Node, reading: NodeReading, knowledge: Knowledge, policy: Policy, now: float
) -> list[Decision]:
    host, *cards = reading.pools
    node.host.update(host, reading.driver + reading.templates, now)
    known, node.cards = node.cards, {}
    for card in cards:
        node.cards[card.id] = known.get(card.id) or Pool(card, policy.pools["gpu"], now)
        node.cards[card.id].update(card, 0, now)
    if None not in (reading.oom_kills, node.oom_kills) and reading.oom_kills != node.oom_kills:
        node.oom_killed_at = now
    node.oom_kills, node.driver, node.blind = reading.oom_kills, reading.driver, reading.blind
    node.workers, node.read_at, node.cores = reading.workers, now, reading.cores

    for lease in node.leases.values():
        lease.cards = tuple(card for card in lease.cards if card.id in node.cards)
        worker = reading.workers.get(lease.worker)
        if worker is not None and worker.lease == lease.id:
            _follow(lease, worker, knowledge, now)
    decisions = [_apply(node, event) for event in reading.events]
    for worker_id, (_, ended_at) in list(node.ended.items()):
        if worker_id not in reading.workers and now - ended_at > _SEEN_WITHIN_S:
            del node.ended[worker_id]
            node.floors.pop(worker_id, None)
    return [decision for decision in decisions if decision is not None]


def _follow(lease: Lease, worker: WorkerReading, knowledge: Knowledge, now: float) -> None:
    node = lease.node
    if not lease.base and worker.base:
        lease.base = worker.base
        if "host" in lease.traces:
            lease.traces["host"].base = worker.base
        if not lease.reused:
            knowledge.timer.started(now - worker.worked - lease.created_at, worker.base)
        floors = node.floors.setdefault(lease.worker, [])
        floors[:] = [*floors[1 - _KEPT_FLOORS :], worker.floor]
    if worker.phase == "running":
        note_running(lease, worker.worked, now)
        lease.seen_at = now
    elif worker.phase == "gated" and lease.phase == "starting":
        lease.phase = "gated"
    lease.held_since = (lease.held_since or now) if worker.held else None
    if worker.cards is not None:
        _adopt_cards(lease, worker.cards, knowledge)

    if lease.phase == "gated" and lease.go:
        lease.denied_since = lease.denied_since or now
        if now - lease.denied_since > _DENIED_FOR_S:
            lease.go, lease.alone, lease.denied_since = False, frozenset(), None
    # A trial can begin and fail between two readings.
    for pool in lease.pools if lease.phase == "running" or worker.phase == "gone" else ():
        if _is_shared(lease, pool, worker.used.get(pool.id, 0)):
            lease.shared_at[pool.kind] = now
    if lease.phase != "running":
        return
    peaks: dict[Kind, int] = {}
    for pool in lease.pools:
        used = worker.used.get(pool.id, 0)
        lease.most_charged[pool.kind] = max(lease.most_charged.get(pool.kind, 0), used)
        peaks[pool.kind] = max(peaks.get(pool.kind, 0), worker.peak.get(pool.id, 0))
    measure(lease, peaks)
    if trace := lease.traces.get("host"):
        trace.note_use(worker.worked, worker.used.get(node.host.id, 0))


def note_running(lease: Lease, worked: float, now: float) -> None:
    if lease.phase != "running":
        lease.ticket.waited += max(now - worked - lease.ticket.queued_at, 0.0)
    lease.phase, lease.go, lease.worked = "running", True, max(lease.worked, worked)


def _adopt_cards(lease: Lease, card_ids: tuple[str, ...], knowledge: Knowledge) -> None:
    """The cards that Ray gave count, not those that were planned."""
    cards = tuple(lease.node.cards[card] for card in card_ids if card in lease.node.cards)
    if cards and not lease.ticket.demand.gpus:
        knowledge.stowaways = True
    if cards and set(cards) != set(lease.cards):
        lease.cards = cards
        lease.go = lease.go and (lease.phase == "running" or not lease.granted)


def _is_shared(lease: Lease, pool: Pool, used: int) -> bool:
    node = lease.node
    rivals = (other for other in node.leases.values() if other is not lease)
    return pool.reading.ours - used > 0.03 * pool.capacity or any(
        node.used_by(other.worker, pool) for other in rivals
    )


def measure(lease: Lease, peaks: Mapping[Kind, int]) -> None:
    for kind, peak in peaks.items():
        if peak:
            trace = lease.traces.setdefault(kind, Trace(lease.base if kind == "host" else 0))
            # On a card the figure may come down, once the allocator's cache is known.
            trace.measure(lease.worked, max(peak, trace.peak) if kind == "host" else peak)


def _apply(node: Node, event: GuardEvent) -> Decision | None:
    lease = node.leases.get(event.lease)
    if lease is not None and event.action in ("pause", "evict"):
        lease.evicted, lease.paused = event.reason, event.action == "pause"
    trial = lease.ticket.trial if lease else node.ended.get(event.worker, (None, 0.0))[0]
    if trial is None:
        return None
    return Decision(event.action, trial, event.reason, event.used, node.host.id)


def orders(node: Node, issued: int) -> Orders:
    leases = {lease.id: _order(lease) for lease in node.leases.values()}
    return Orders(leases, frozenset(node.spares), node.wanted, issued, _is_squeezed(node))


def _is_squeezed(node: Node) -> bool:
    """Trials that were let in beside an outsider do not wait for it to leave, unless alone."""
    rooms = [lease.host_room for lease in node.leases.values() if lease.go]
    return node.host.crowded and (len(rooms) < 2 or node.host.room < 0.9 * max(rooms))


def _order(lease: Lease) -> Order:
    claim = lease.claims.get("host", 0)
    upfront = {card.id: lease.claims.get("gpu", 0) for card in lease.cards}
    upfront[lease.node.host.id] = min(lease.upfront, claim - lease.brief)
    # Whole seconds, so that orders do not change with every reading.
    rank = float("inf") if lease.duration is None else round(lease.duration - lease.worked)
    worth = lease.ticket.worth * 4**lease.ticket.record.failures
    # Others are not held for the doubt about a trial that has stopped growing: it could be hours.
    trace = lease.traces.get("host")
    stopped = trace is not None and (trace.is_steady or trace.has_levelled(_DOUBTED_FOR_S))
    doubt = 0 if stopped else lease.doubts.get("host", 0)
    rest = claim - lease.brief if lease.brief else 0
    return Order(
        lease.worker,
        lease.go,
        upfront,
        claim + doubt,
        rank,
        worth,
        doubt,
        rest,
        lease.plateau,
        lease.ticket.record.protected,
    )
