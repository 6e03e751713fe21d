"""Whether some order remains in which a card's trials can all go on."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tune_headroom.core.tenant import Tenant

Allowances = Mapping[Tenant, int]


def _shortfall(free: int, moves: Iterable[tuple[int, int]]) -> int:
    """Each in turn takes what it needs, and then gives that and more back."""
    worst = 0
    for need, back in moves:
        worst, free = max(worst, need - free), free + back
    return worst


def step_shortfall(
    tenants: Sequence[Tenant], free: int, changed: Allowances, parked: Collection[Tenant] = ()
) -> int:
    """For every trial that is under way to reach the end of its step, after these changes."""
    allowed = {t: changed.get(t, t.allowed) for t in tenants}
    free -= sum(count - t.allowed for t, count in allowed.items())
    waiting = {t for t in tenants if (t.is_parked or t.sidelined) and t not in changed}
    moving = [t for t in tenants if t not in parked and t not in waiting]
    backs = {t: max(allowed[t] - t.use.parked, 0) * bool(t.use.steps) for t in moving}
    most = free + sum(backs.values())
    needs = {t: max(min(t.upper - allowed[t], most - backs[t]), 0) for t in moving}
    moving.sort(key=lambda t: t.place if t.surprising else (2, (needs[t], 0)))
    return _shortfall(free, ((needs[t], backs[t]) for t in moving))


def outgrowing(tenants: Sequence[Tenant], free: int, noise: int) -> list[Tenant]:
    """Those that keep ever more between steps, while no order lets all run to their ends."""
    needs = {t: max(t.occupant.order.card_upper - t.keeps, 0) for t in tenants}
    order = sorted(tenants, key=lambda t: (needs[t], t.seniority))
    free += sum(t.allowed - t.keeps for t in order)
    whole = free + sum(t.keeps for t in order)
    short = _shortfall(free, ((min(needs[t], whole - t.keeps), t.keeps) for t in order))
    for tenant in order[:1] if short else order:
        tenant.watch.keeps = tenant.keeps
    return [t for t in order if t.watch.keeps and t.keeps > t.watch.keeps + noise]
