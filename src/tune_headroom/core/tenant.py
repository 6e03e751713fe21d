"""What the card's guard makes of one trial."""

import math
from dataclasses import dataclass

from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Occupant
from tune_headroom.core.readings import CardUse

_RISING_S = 2.0


@dataclass(slots=True)
class Watch:
    steps: int = 0
    known: int = 0
    """Its peak as of its last step."""
    top: int = 0
    grew_at: float = -math.inf
    rising_since: float | None = None
    keeps: int = 0
    """What it kept when every trial could last have finished."""
    asking_since: float | None = None


@dataclass(slots=True, eq=False)
class Tenant:
    """One trial, as of this round."""

    occupant: Occupant
    use: CardUse
    watch: Watch
    allowed: int
    asked: int
    upper: int
    """What it may need before it next gives anything back."""
    surprising: bool
    granted: bool = False
    to_park: bool = False
    sidelined: bool = False
    """It waits for a trial to end, and nobody need make way for it."""
    why: str = ""

    @classmethod
    def follow(
        cls, now: float, occupant: Occupant, watch: Watch, policy: Policy, *, seen_out: bool
    ) -> "Tenant":
        use, order = occupant.worker.card, occupant.order
        assert use is not None
        peak = occupant.worker.peak.get(use.pool, 0)
        size = max(peak, use.asked)
        if use.steps != watch.steps or not use.usual:
            watch.steps, watch.known, watch.rising_since = use.steps, peak, None
        if size > watch.top:
            watch.grew_at = now
        watch.top = size
        if use.usual and size > policy.leeway * watch.known:
            watch.rising_since = watch.rising_since or now
        watch.asking_since = (watch.asking_since or now) if use.asked else None
        # Nobody waits, maybe for hours, on the margin of a trial that has stopped growing.
        lately = max(_RISING_S, watch.grew_at - (watch.rising_since or now))
        rising = watch.rising_since is not None and (use.asked or now - watch.grew_at < lately)
        surprising = bool(rising) and not seen_out
        upper = order.card_soon if use.stepping else order.card_upper
        upper = int(policy.surprise_growth * size) if surprising else max(upper, use.asked)
        allowed = max(use.allowed, 0 if use.asked else occupant.used)
        return cls(occupant, use, watch, allowed, use.asked, upper, surprising)

    def excess(self, noise: int) -> int:
        """What it would give up at no cost."""
        usual = self.use.usual if self.use.stepping and self.use.usual else self.occupant.used
        excess = 0 if self.asked else self.allowed - usual
        return excess if excess > noise else 0

    @property
    def is_training(self) -> bool:
        return bool(self.use.usual) and self.use.stepping and not self.is_parked

    @property
    def keeps(self) -> int:
        return min(self.use.parked, self.allowed) if self.use.steps else self.allowed

    @property
    def is_parked(self) -> bool:
        return bool(self.asked) and self.use.between_steps

    @property
    def seniority(self) -> tuple[float, int]:
        return self.occupant.order.remaining, self.occupant.lease

    @property
    def place(self) -> tuple[int, tuple[float, int]]:
        if self.surprising:
            return 1, (self.watch.rising_since or 0.0, 0)
        return (3 if self.is_parked else 2), self.seniority
