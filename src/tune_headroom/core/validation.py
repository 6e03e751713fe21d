"""What must hold of the ledger after every event. Tests and the simulator check it."""

from collections import Counter

from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import Pool
from tune_headroom.core.state import Attempt, Node, State, covers
from tune_headroom.core.tracking import needed_now


def validate(ledger: Ledger, now: float) -> None:
    queued = list(ledger.queue)
    assert all(ledger.tickets.get(t.trial) is t and not t.attempt for t in queued), "bad queue"
    for ticket in ledger.tickets.values():
        if attempt := ticket.attempt:
            assert attempt.node.attempts.get(attempt.lease) is attempt, "an attempt has no node"
    for node in ledger.nodes.values():
        _validate_resources(node)
        for attempt in node.attempts.values():
            _validate_attempt(ledger, attempt)
        for pool in node.pools:
            _validate_bytes(ledger, node, pool, now)


def _validate_resources(node: Node) -> None:
    workers = [*(attempt.worker for attempt in node.attempts.values()), *node.idle]
    assert len(set(workers)) == len(workers), "an actor has two uses"
    taken: Counter[str] = Counter()
    for demand, _ in node.holders():
        taken.update(dict(demand.resources))
    assert covers(node.resources, taken), "Ray's resources are overbooked"
    for card in node.cards.values():
        shares = sum(demand.card_share for demand, cards in node.holders() if card in cards)
        assert covers({"card": 1}, {"card": shares}), "a card's shares are overbooked"


def _validate_attempt(ledger: Ledger, attempt: Attempt) -> None:
    assert ledger.attempt(attempt.ticket.trial) is attempt, "an attempt has no trial"
    assert attempt.state is not State.ENDED, "an attempt has outlived its end"
    if not attempt.sent_back:
        assert attempt.admitted == (attempt.state is not State.WAITING), "bad reservation"
        assert attempt.course.began == (attempt.state in (State.RUNNING, State.HELD)), "bad state"
    for forecast in attempt.forecasts.values():
        sizes = (forecast.held, forecast.usual)
        assert 0 <= min(sizes) <= max(sizes) <= forecast.expected <= forecast.upper, "bad forecast"


def _validate_bytes(ledger: Ledger, node: Node, pool: Pool, now: float) -> None:
    owners = {*(attempt.worker for attempt in node.attempts.values()), *node.idle, *node.guests}
    charged = sum(node.used_by(worker, pool) for worker in owners)
    charged += sum(node.leftovers(pool).values())
    assert charged == pool.reading.ours, "bytes are charged to nobody, or twice"

    unspent = {
        attempt: max(needed_now(ledger, attempt, pool) - node.used_by(attempt.worker, pool), 0)
        for attempt in node.admitted
        if pool in attempt.pools
    }
    if pool.kind == "gpu":
        # A guarded trial gives up its cache when it is told to.
        guarded = (attempt for attempt in unspent if attempt.course.card)
        charged -= sum(node.used_by(a.worker, pool) - a.forecasts["gpu"].held for a in guarded)
    just_promised = any(
        n for a, n in unspent.items() if a.state is State.ADMITTED and a.since == now
    )
    if just_promised and ledger.enforce and not (ledger.cautious or node.blind):
        assert charged + sum(unspent.values()) <= pool.usable(lone=True), "a pool is overbooked"
