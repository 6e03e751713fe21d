"""The Guard rule on a card, where a trial asks before it grows and can be parked between steps.

A request is granted if an order remains in which every trial can reach the end of its step, and
give back what it does not keep there. While one waits, the others are told to park.

| Served | Trials | Why there |
| 1 | Rising as no trial has yet | Others may follow, so room is kept for one at a time |
| 2 | In mid-step | They hold more than parked ones |
| 3 | Parked, those nearest to their end first | |
| 4 | Admitted, and at their gates | |
"""

from collections.abc import Iterable, Sequence

from tune_headroom.core import banker, victims
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Answer, Occupant, Pressure, Remedy
from tune_headroom.core.readings import PoolReading
from tune_headroom.core.sharing import Sharing
from tune_headroom.core.tenant import Tenant, Watch
from tune_headroom.units import format_bytes

_PASSING_S = 0.5
"""Most requests are granted sooner, and are not worth a record."""


class CardGuard:
    def __init__(self, policy: Policy) -> None:
        self.sharing = Sharing(policy.sharing_loss)
        self._policy = policy
        self._watches: dict[int, Watch] = {}
        self._tenants: list[Tenant] = []
        self._now = 0.0
        self._free = 0
        """Beyond the reserve and every allowance."""

    def decide(
        self,
        now: float,
        pool: PoolReading,
        occupants: Sequence[Occupant],
        *,
        returning: int = 0,
        seen_out: bool = True,
    ) -> list[Answer | Remedy]:
        """`returning` is held by workers that have just ended or are idle."""
        self._now = now
        guarded = [(o, use) for o in occupants if o.started and (use := o.worker.card)]
        self._watches = {o.lease: self._watches.get(o.lease) or Watch() for o, _ in guarded}
        self._tenants = tenants = [
            Tenant.follow(now, o, self._watches[o.lease], self._policy, seen_out=seen_out)
            for o, _ in guarded
        ]
        self.sharing.note(now, {occupant.lease: use for occupant, use in guarded})
        others = [o for o in occupants if o.started and not o.worker.card]
        unspent = sum(t.allowed - t.occupant.used for t in tenants)
        unspent += sum(max(o.order.needs.get(pool.id, 0) - o.used, 0) for o in others)
        room = pool.capped(pool.free + pool.ours - pool.promised)
        self._free = room - pool.ours - unspent - pool.reserve

        for tenant in tenants:
            if tenant.asked > pool.free + pool.ours and not tenant.use.between_steps:
                # It could never have that. A search for a batch size or a workspace expects this.
                tenant.asked, tenant.granted = 0, True
        self._serve(arriving=any(not o.started and o.order.admitted for o in occupants))
        undisturbed = any(occupant.order.protected for occupant in occupants)
        remedies = [] if returning > pool.reserve else self._unblock(pool, occupants, undisturbed)
        for tenant in tenants:
            tenant.to_park &= not undisturbed
            remedies += self._tell(tenant, pool)
        return [*self._answers(), *remedies]

    # Granting

    def _serve(self, *, arriving: bool) -> None:
        tenants, noise = self._tenants, self._policy.moment
        for tenant in tenants:
            if 0 < tenant.asked <= tenant.allowed and not tenant.is_parked:
                self._grant(tenant, tenant.allowed)
        outgrowing, blocked = banker.outgrowing(tenants, self._free, noise), False
        line = sorted((t for t in tenants if t.asked), key=lambda t: t.place)
        for tenant in line:
            if tenant in outgrowing and (tenant.is_parked or not tenant.use.steps):
                tenant.sidelined, tenant.why = True, "others need the rest to finish"
            elif tenant.is_parked and not self._has_turn(tenant):
                tenant.why = f"more than {self.sharing.most_trials} at once gain nothing there"
            elif blocked and tenant.is_parked:
                continue
            elif size := self._most_that_is_safe(tenant, last=tenant is line[-1] and not blocked):
                self._grant(tenant, size)
            else:
                blocked |= self._make_way_for(tenant)
        running = sorted((t for t in tenants if t.is_training), key=lambda t: t.seniority)
        for tenant in (*outgrowing, *running[self.sharing.most_trials or len(running) :]):
            tenant.to_park = True
        unsafe = banker.step_shortfall(self._tenants, self._free, {}) > 0
        for tenant in tenants:
            tenant.to_park |= unsafe or (arriving and tenant.excess(noise) > 0)

    def _has_turn(self, tenant: Tenant) -> bool:
        most = self.sharing.most_trials
        return (
            most is None or not tenant.use.usual or sum(t.is_training for t in self._tenants) < most
        )

    def _most_that_is_safe(self, tenant: Tenant, *, last: bool) -> int:
        """The `last` in line gets a share of what is left, so that it seldom has to ask again."""
        asked = tenant.asked
        sizes = [asked] if tenant.is_parked else [int(asked * self._policy.leeway), asked]
        if last and not tenant.surprising:
            known = max(tenant.watch.known, sizes[0])
            left = max(self._free - (known - tenant.allowed), 0)
            sizes[:0] = [known + left // (2 * len(self._tenants) + 2)]
        # A trial that is under way may go on while it makes nothing worse.
        tolerated = 0 if tenant.is_parked else banker.step_shortfall(self._tenants, self._free, {})
        return next((size for size in sizes if self._is_safe({tenant: size}, tolerated)), 0)

    def _is_safe(
        self, changed: banker.Allowances, tolerated: int = 0, parked: Sequence[Tenant] = ()
    ) -> bool:
        taken = sum(count - tenant.allowed for tenant, count in changed.items())
        return (
            taken <= self._free
            and banker.step_shortfall(self._tenants, self._free, changed, parked) <= tolerated
        )

    def _grant(self, tenant: Tenant, size: int) -> None:
        self._free -= size - tenant.allowed
        tenant.allowed, tenant.asked, tenant.granted = size, 0, True

    def _make_way_for(self, tenant: Tenant) -> bool:
        """Tells others to park, if that would let it go on."""
        others = [t for t in self._tenants if t is not tenant and not t.is_parked]
        behind = [
            t
            for t in others
            if t.use.stepping
            and not t.sidelined
            and (not tenant.is_parked or t.seniority > tenant.seniority)
        ]
        noise = self._policy.moment
        trimmed = {t: t.allowed - t.excess(noise) for t in others if t.excess(noise)}
        for parked in ([], behind):
            changed = trimmed | {t: t.keeps for t in parked} | {tenant: tenant.asked}
            if self._is_safe(changed, 0, parked):
                for other in (*trimmed, *parked):
                    other.to_park = True
                return True
        for other in others:
            # It cannot be told how much of what such a one holds is cache.
            other.to_park |= not other.use.stepping
        tenant.sidelined = True
        return False

    # When nobody can go on

    def _unblock(
        self, pool: PoolReading, occupants: Sequence[Occupant], undisturbed: bool
    ) -> list[Remedy]:
        """A wait lasts only while a trial that is free to run makes progress."""
        waiting = sorted((t for t in self._tenants if t.asked), key=lambda t: t.place)
        leases = {tenant.occupant.lease for tenant in waiting}
        free = [o for o in occupants if o.started and o.lease not in leases]
        if not waiting or (any(t.granted for t in self._tenants) and not undisturbed):
            return []
        since = min(tenant.watch.asking_since or 0.0 for tenant in waiting)
        patience = victims.patience([t.occupant for t in waiting], self._policy)
        stuck = all(
            min(max(o.worker.still, o.worker.overdue), self._now - since) > patience for o in free
        )
        if not (undisturbed or stuck or all(o.worker.stalled or o.worker.held for o in free)):
            return []
        first, lone = waiting[0], len(waiting) == 1 and not free
        for tenant in waiting:
            if lone or tenant.asked - tenant.allowed <= self._free + pool.reserve * (not free):
                self._grant(tenant, tenant.asked)
                return victims.blame_stalled(free)
        if not (stuck or undisturbed):
            return []
        short = first.asked - first.allowed - self._free - pool.reserve
        pressure = Pressure(max(self._free + pool.reserve, 0), pool.reserve)
        holders = [occupant for occupant in occupants if occupant.used]
        chosen = victims.choose(holders, first.occupant, max(short, 1))
        return [victims.send_back(victim, pressure) for victim in chosen]

    # Telling

    def _waits(self, tenant: Tenant) -> bool:
        return bool(tenant.asked) and self._now - (tenant.watch.asking_since or 0) >= _PASSING_S

    def _tell(self, tenant: Tenant, pool: PoolReading) -> list[Remedy]:
        lease, free = tenant.occupant.lease, format_bytes(max(self._free, 0))
        if self._waits(tenant) == tenant.use.waits:
            return []
        if tenant.use.waits:
            return [Remedy("release", lease, f"{free} of {pool.label} is unreserved")]
        where = "it is parked between two steps" if tenant.is_parked else "an allocation waits"
        more = tenant.asked - tenant.allowed
        ahead = f"trials ahead of it may need the {free} that is left"
        why = tenant.why or (ahead if more <= self._free else f"only {free} is left")
        return [Remedy("hold", lease, f"{where} for {format_bytes(more)} of {pool.label}; {why}")]

    def _answers(self) -> Iterable[Answer]:
        for tenant in self._tenants:
            use, waits = tenant.use, self._waits(tenant)
            if tenant.granted or (tenant.to_park, waits) != (use.to_park, use.waits):
                allowance = tenant.allowed if tenant.granted else None
                yield Answer(tenant.occupant.lease, allowance, tenant.to_park, waits)
            if tenant.granted:
                tenant.watch.asking_since = None
