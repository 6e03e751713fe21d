"""The node's last word on a lease, taken against what is free at that moment."""

from collections.abc import Collection, Mapping

from tune_headroom.core.readings import Order, PoolReading

Usage = Mapping[str, int]


def unspent(orders: Mapping[int, Order], used: Mapping[int, Usage], pool: str) -> int:
    """Bytes of `pool` that the leases in `used` were granted and have yet to take."""
    return sum(
        max(orders[lease].upfront.get(pool, 0) - usage.get(pool, 0), 0)
        for lease, usage in used.items()
    )


def grant(
    orders: Mapping[int, Order],
    pools: Collection[PoolReading],
    running: Mapping[int, Usage],
    gated: Mapping[int, Usage],
) -> list[int]:
    """The leases among `gated` whose trials may run."""
    if not gated:
        return []
    left = {
        pool.id: pool.capped(pool.free + pool.ours - pool.promised)
        - pool.ours
        - unspent(orders, running, pool.id)
        for pool in pools
    }
    granted = []
    for lease in sorted(gated):
        order = orders[lease]
        needs = {pool: unspent(orders, {lease: gated[lease]}, pool) for pool in order.upfront}
        if order.go and all(need <= max(left.get(pool, 0), 0) for pool, need in needs.items()):
            granted.append(lease)
            for pool, need in needs.items():
                left[pool] = left.get(pool, 0) - need
    return granted
