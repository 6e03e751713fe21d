"""The node's last word on a lease, taken against what is free at that moment."""

from collections.abc import Collection, Mapping

from tune_headroom.core.readings import Order, PoolReading, WorkerReading

Workers = Mapping[int, WorkerReading]
"""By lease."""


def unspent(orders: Mapping[int, Order], workers: Workers, pool: str) -> int:
    """Bytes of `pool` that these workers need, and have yet to take."""
    return sum(
        max(claim(orders[lease], worker, pool) - worker.used.get(pool, 0), 0)
        for lease, worker in workers.items()
    )


def claim(order: Order, worker: WorkerReading, pool: str) -> int:
    allowed = worker.card.allowed if worker.card and worker.card.pool == pool else 0
    return max(order.needs.get(pool, 0), allowed)


def grant(
    orders: Mapping[int, Order], pools: Collection[PoolReading], workers: Workers
) -> list[int]:
    """The leases at their gates whose trials may run."""
    running = {lease: worker for lease, worker in workers.items() if worker.phase == "running"}
    left = {
        pool.id: pool.capped(pool.free + pool.ours - pool.promised)
        - pool.ours
        - unspent(orders, running, pool.id)
        for pool in pools
    }
    # Where only a card's total can be read, two first allocations cannot be told apart.
    one_by_one = {pool.id for pool in pools if pool.solo_start}
    awaited = one_by_one & {card for worker in running.values() for card in worker.untouched}
    granted = []
    for lease, worker in sorted(workers.items()):
        order, cards = orders[lease], left.keys() & (worker.cards or ())
        if worker.phase != "gated" or not order.admitted or worker.cards_unknown or cards & awaited:
            continue
        needs = {pool: unspent(orders, {lease: worker}, pool) for pool in order.needs}
        # Ray may have given it other cards than were planned.
        as_planned = len(needs) == 1 or cards <= needs.keys()
        if as_planned and all(need <= max(left.get(pool, 0), 0) for pool, need in needs.items()):
            granted.append(lease)
            awaited |= cards & one_by_one
            for pool, need in needs.items():
                left[pool] = left.get(pool, 0) - need
    return granted
