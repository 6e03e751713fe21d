"""The machine's part that keeps a node's entry in step with the node: readings in, orders out."""

import math
from collections.abc import Mapping

from tune_headroom.core import forecast, spanning
from tune_headroom.core.decisions import Decision
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import GuardEvent, Kind, NodeReading, Order, Orders, WorkerReading
from tune_headroom.core.state import Attempt, Forecast, Node, State
from tune_headroom.estimate.growth import Trace

_DENIED_FOR_S = 2.0
KEPT_FLOORS = 4


def absorb(ledger: Ledger, node: Node, reading: NodeReading, now: float) -> list[Decision]:
    """Gives what the guard has done."""
    host, *cards = reading.pools
    node.host.update(host, reading.driver + reading.fork_servers, now)
    known, node.cards = node.cards, {}
    for card in cards:
        node.cards[card.id] = known.get(card.id) or Pool(card, now)
        node.cards[card.id].update(card, 0, now)
    if None not in (reading.oom_kills, node.oom_kills) and reading.oom_kills != node.oom_kills:
        node.oom_killed_at = now
    node.oom_kills, node.driver, node.blind = reading.oom_kills, reading.driver, reading.blind
    node.workers, node.cores = reading.workers, reading.cores

    for attempt in node.attempts.values():
        attempt.cards = tuple(card for card in attempt.cards if card.id in node.cards)
        worker = reading.workers.get(attempt.worker)
        if worker is not None and worker.lease == attempt.lease:
            _follow_state(ledger, attempt, worker, now)
            _follow_sizes(ledger, attempt, worker, now)
    _follow_guests(ledger, node, now)
    remedies = [_apply(node, event, now) for event in reading.events]
    for worker_id, (_, ended_at) in list(node.ended.items()):
        if worker_id not in reading.workers and now - ended_at > ledger.policy.patience_s:
            del node.ended[worker_id]
            node.floors.pop(worker_id, None)
    return [remedy for remedy in remedies if remedy is not None]


def _follow_state(ledger: Ledger, attempt: Attempt, worker: WorkerReading, now: float) -> None:
    course = attempt.course
    if worker.base and not course.base:
        _arrive(ledger, attempt, worker, now)
    course.at_gate |= worker.phase == "gated"
    if worker.phase == "running":
        note_running(attempt, worker.worked, now)
        course.seen_at = now
    if attempt.state is (State.RUNNING if worker.held else State.HELD):
        attempt.move(State.HELD if worker.held else State.RUNNING, now)
    moved = bool(worker.cards) and ledger.habits.follow(attempt, worker, ledger.policy)
    unasked = (course.placed or course.has_picked) and not attempt.ticket.demand.gpus
    ledger.knowledge.uses_cards_unasked |= unasked
    denied = course.at_gate and now - max(attempt.since, course.arrived_at) > _DENIED_FOR_S
    if attempt.state is State.ADMITTED and (denied or moved) and attempt.expected("host"):
        attempt.move(State.WAITING, now)
        attempt.forecasts, attempt.alone = {}, frozenset()


def _arrive(ledger: Ledger, attempt: Attempt, worker: WorkerReading, now: float) -> None:
    attempt.course.arrived_at = now
    if not attempt.reused:
        ledger.knowledge.durations.started(now - worker.worked - attempt.created_at, worker.base)
    attempt.course.at_gate, attempt.course.base = True, worker.base
    if trace := attempt.course.traces.get("host"):
        trace.base = worker.base
    for pool in attempt.node.pools:
        kept = attempt.course.kept
        kept[pool.kind] = max(kept.get(pool.kind, 0), worker.kept.get(pool.id, 0))
    floors = attempt.node.floors.setdefault(attempt.worker, [])
    floors[:] = [*floors[1 - KEPT_FLOORS :], worker.floor]


def note_running(attempt: Attempt, worked: float, now: float) -> None:
    course = attempt.course
    if not course.began:
        attempt.ticket.waited += max(now - worked - attempt.ticket.queued_at, 0.0)
    course.at_gate, course.began, course.worked = True, True, max(course.worked, worked)
    if attempt.state in (State.WAITING, State.ADMITTED):
        attempt.move(State.RUNNING, now)
        attempt.forecasts.setdefault("host", Forecast(0, 0))


def _follow_sizes(ledger: Ledger, attempt: Attempt, worker: WorkerReading, now: float) -> None:
    course = attempt.course
    # A trial can begin and fail between two readings.
    for pool in attempt.pools if course.began or worker.phase == "gone" else ():
        if _is_shared(attempt, pool, worker.used.get(pool.id, 0)):
            course.shared_at[pool.kind] = now
    if not course.began:
        return
    course.card = card = worker.card
    uses: dict[Kind, int] = {}
    peaks: dict[Kind, int] = {}
    for pool in attempt.pools:
        uses[pool.kind] = max(uses.get(pool.kind, 0), worker.used.get(pool.id, 0))
        peaks[pool.kind] = max(peaks.get(pool.kind, 0), worker.peak.get(pool.id, 0))
    for kind, used in uses.items():
        course.most_charged[kind] = max(course.most_charged.get(kind, 0), used)
        if peaks[kind]:
            # The rest is cache, or a peak for which others can be parked.
            usual = (card.usual or min(used, peaks[kind])) if card and kind == "gpu" else used
            _trace(attempt, kind).note_use(course.worked, usual)
    measure(attempt, peaks)
    for trace in course.traces.values() if worker.at_work else ():
        trace.training_since = trace.training_since or course.worked
    if card and card.usual:
        ledger.knowledge.sizes["gpu"].parked_share = min(card.parked / card.usual, 1.0)


def _is_shared(attempt: Attempt, pool: Pool, used: int) -> bool:
    node = attempt.node
    rivals = (other for other in node.attempts.values() if other is not attempt)
    return pool.reading.ours - used > 0.03 * pool.capacity or any(
        node.used_by(other.worker, pool) for other in rivals
    )


def _trace(attempt: Attempt, kind: Kind) -> Trace:
    traces = attempt.course.traces
    if kind not in traces:
        traces[kind] = Trace(attempt.course.base if kind == "host" else 0)
    return traces[kind]


def measure(attempt: Attempt, peaks: Mapping[Kind, int]) -> None:
    for kind, peak in peaks.items():
        if peak:
            trace = _trace(attempt, kind)
            # On a card the figure may come down, once the allocator's cache is known.
            trace.measure(attempt.course.worked, max(peak, trace.peak) if kind == "host" else peak)


def _follow_guests(ledger: Ledger, node: Node, now: float) -> None:
    knowledge, spread = ledger.knowledge, list(spanning.attempts(ledger))
    node.guests = frozenset(attempt.worker for attempt in spread if attempt.node is not node)
    # Ray places the actors that a trial starts wherever it likes.
    own = {attempt.worker for attempt in node.attempts.values()}
    if strangers := node.workers.keys() - own - node.idle.keys() - node.ended.keys():
        for attempt in (each for each in ledger.attempts() if each.worker in strangers):
            node.guests |= {attempt.worker}
            if (worker := node.workers[attempt.worker]).nested:
                ledger.habits.note_workers(attempt, worker)
                if not attempt.course.placed:
                    attempt.course.placed, attempt.cards = True, attempt.given
    for attempt in spread:
        if attempt.worker in node.guests:
            used = node.used_by(attempt.worker, node.host)
            attempt.course.elsewhere = max(attempt.course.elsewhere, used)
            if attempt.course.reports:
                knowledge.elsewhere = max(knowledge.elsewhere or 0, attempt.course.elsewhere)
        if any(other is not attempt for other in node.attempts.values()):
            attempt.course.shared_at["host"] = now


def _apply(node: Node, event: GuardEvent, now: float) -> Decision | None:
    attempt = node.attempts.get(event.lease)
    if attempt is not None and event.action in ("pause", "evict") and not attempt.sent_back:
        attempt.move(State.PAUSED if event.action == "pause" else State.EVICTED, now)
        attempt.reason, attempt.short_of = event.reason, "gpu" if event.card else "host"
    trial = attempt.ticket.trial if attempt else node.ended.get(event.worker, (None, 0.0))[0]
    if trial is None:
        return None
    return Decision(event.action, trial, event.reason, event.used, event.card or node.host.id)


def review(ledger: Ledger, node: Node) -> None:
    """Learns from the running trials, and brings their forecasts up to date."""
    knowledge = ledger.knowledge
    running = [attempt for attempt in node.admitted if attempt.course.began]
    for attempt in running:
        for kind, trace in attempt.course.traces.items():
            sizes = knowledge.sizes[kind]
            sizes.seen_rising |= bool(attempt.course.reports) and not trace.steady_reports
            value, exact = forecast.glimpse(attempt, kind, knowledge)
            sizes.glimpse(attempt.ticket.trial, value, exact=exact)
    knowledge.prepare([attempt.ticket for attempt in running])
    for kind, sizes in knowledge.sizes.items():
        if sizes.growth.completed:
            continue
        traces = (attempt.course.traces.get(kind) for attempt in running)
        shares = [t.usual / t.peak for t in traces if t and t.peak and t.is_steady]
        sizes.usual_share = max(shares, default=sizes.usual_share)
    for attempt in running:
        pools = {pool.kind: pool for pool in sorted(attempt.pools, key=attempt.part)}.values()
        attempt.forecasts = {p.kind: forecast.while_running(attempt, p, knowledge) for p in pools}
        attempt.keep_least()


def orders(ledger: Ledger, node: Node) -> Orders:
    leases = {lease: _order(ledger, attempt) for lease, attempt in node.attempts.items()}
    wanted = {node.wait.pool: node.wait.bytes} if node.wait and node.wait.pool else {}
    # Trials that were let in beside an outsider do not wait for it to leave, unless alone.
    rooms = [attempt.room for attempt in node.admitted]
    squeezed = node.host.crowded and (len(rooms) < 2 or node.host.room < 0.9 * max(rooms))
    seen_out = bool(ledger.knowledge.sizes["gpu"].growth.completed)
    return Orders(leases, frozenset(node.idle), wanted, ledger.last_lease, squeezed, seen_out)


def needed_now(ledger: Ledger, attempt: Attempt, pool: Pool) -> int:
    return int(forecast.needed_now(attempt, pool, ledger.knowledge) * attempt.part(pool))


def _order(ledger: Ledger, attempt: Attempt) -> Order:
    host, record = attempt.forecasts.get("host", Forecast(0, 0)), attempt.ticket.record
    return Order(
        attempt.worker,
        attempt.admitted,
        {pool.id: needed_now(ledger, attempt, pool) for pool in attempt.pools},
        host.expected,
        host.upper,
        host.usual,
        # Whole seconds, so that orders do not change with every reading.
        math.inf if host.remaining is None else round(host.remaining),
        record.failures,
        record.protected,
        attempt.forecasts.get("gpu", Forecast(0, 0)).upper,
        forecast.needed_soon(attempt, "gpu", ledger.knowledge),
    )
