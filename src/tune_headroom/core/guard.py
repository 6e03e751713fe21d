"""The Guard rule: a host's trials may grow while some order remains in which all can finish.

As a banker does with loans, it goes down that order. A trial is held when it grows while one ahead
of it is short of what it may still need. The first is never held on another's account. If the limit
is reached all the same, `victims` picks whom to evict.

| Place | Trials | Why there |
| 0 | Raised above the level at which they had settled | They soon give that back, or end |
| 1 | Those that need no more, then the rest by their end | |
| 2 | At rest between brief peaks | Their turn comes when they rise |
| 3 | Standing still while others were held | They may be waiting for one of those |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tune_headroom.core import victims
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Occupant, Pressure, Remedy
from tune_headroom.units import MiB

_LEAST_NOISE = 2 * MiB
_LATELY_S = 2.0
_SWING = 0.8
"""A trial that has settled below this share of its peak comes back down after each."""


@dataclass(slots=True)
class _Watch:
    mark: int
    """Growth is counted from here."""
    most: int = 0
    grew_at: float = -math.inf
    rises: int = 0
    """How often it has set out for a new peak."""
    resumed_at: float = -math.inf
    held_until: float = -math.inf
    usual: int = 0
    swings: bool = False
    raised_since: float | None = None
    held_since: float | None = None
    suspended_since: float | None = None
    lead: int = 0
    """The room to grow that it must have to be let go. It rises with each hold, so none flaps."""
    blocked: bool = False
    leaving_since: float | None = None
    """It is to be paused as soon as it has been saved."""

    @property
    def held(self) -> bool:
        return self.held_since is not None

    def climbs(self, occupant: Occupant) -> bool:
        return self.rises > 2 and not occupant.order.usual

    def note(self, now: float, occupant: Occupant, noise: int) -> None:
        # What a held trial gains in its moments to run adds up, so it is allowed the least.
        if occupant.used > self.mark + (_LEAST_NOISE if self.held else noise):
            self.rises += now - self.grew_at > _LATELY_S and occupant.used > self.most
            self.grew_at = now
        self.most = max(self.most, occupant.used)
        self.held_until = now if self.held else self.held_until
        if occupant.order.usual:
            self.usual = occupant.order.usual
            self.swings = self.usual < _SWING * self.most
        raised = 0 < self.usual < occupant.used - max(noise, self.usual // 16)
        self.raised_since = (self.raised_since or now) if raised else None
        self.blocked &= _stands_still(occupant) or occupant.worker.overdue > 0


def _stands_still(occupant: Occupant) -> bool:
    """One that waits on its card may be waiting for a held trial to park."""
    worker = occupant.worker
    return worker.stalled or bool(worker.card and worker.card.waits)


class Guard:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._watches: dict[Occupant, _Watch] = {}
        self._now = 0.0
        self._last: tuple[float, int] | None = None
        self._at_line_since: float | None = None
        self._turned_away_at = -math.inf

    def decide(self, now: float, pressure: Pressure, occupants: Sequence[Occupant]) -> list[Remedy]:
        running = [occupant for occupant in occupants if occupant.started]
        known = {occupant.lease: watch for occupant, watch in self._watches.items()}
        self._now, self._watches = now, {o: known.get(o.lease) or _Watch(o.used) for o in running}
        noise = max(_LEAST_NOISE, pressure.reserve // (4 * max(len(running), 1)))
        for occupant, watch in self._watches.items():
            watch.note(now, occupant, noise)
        falling = self._fall_per_reaction(pressure.headroom)
        # An undisturbed run may wait on any other trial, so then none is held.
        may_hold = not any(occupant.order.protected for occupant in running)
        line = self._draw_line(pressure, falling, lone=len(occupants) == 1, early=not may_hold)
        remedies = self._turn_if_stalled()
        leaving = [o for o in running if self._watches[o].leaving_since is not None]
        can_wait = may_hold and (pressure.harmless or pressure.headroom >= 0)
        if gone := [o for o in leaving if not can_wait or self._is_done_leaving(o, pressure, line)]:
            return remedies + [victims.send_back(occupant, pressure) for occupant in gone]

        order = sorted((o for o in running if o not in leaving), key=self._place)
        all_wait = may_hold and (bool(leaving) or self._waits_for_memory(pressure, order))
        if may_hold:
            remedies += self._hold(pressure, order, falling, all_wait=all_wait)
        else:
            remedies += self._release_all(order)
        growing = [occupant for occupant in order if self._grows(occupant)]
        first = (
            growing[0]
            if growing and not all_wait and (not may_hold or growing[0] is order[0])
            else None
        )
        by_outsider = falling > noise and not growing and pressure.headroom < line - falling // 2
        if pressure.headroom >= 0 and not (pressure.headroom < line and (first or by_outsider)):
            return remedies + (self._turn_away(occupants) or self._pause(order))
        short = line - pressure.headroom - pressure.dying - sum(o.used for o in leaving)
        for victim in victims.choose([o for o in occupants if o not in leaving], first, short):
            if can_wait and victim.worker.pausable and not (victim.is_saved or victim in growing):
                remedies += self._save_first(victim, pressure)
            else:
                remedies.append(victims.send_back(victim, pressure))
        return remedies

    @property
    def must_hurry(self) -> bool:
        """A held trial is having its moment to run, and is to be stopped at its first gain."""
        free = (watch for watch in self._watches.values() if watch.suspended_since is None)
        return any(self._now - watch.resumed_at < self._policy.reaction_s for watch in free)

    def _grows(self, occupant: Occupant) -> bool:
        return self._watches[occupant].grew_at == self._now

    def _need(self, occupant: Occupant) -> int:
        """Nobody waits, maybe for hours, on the margin of a trial that has stopped growing."""
        watch, order = self._watches[occupant], occupant.order
        # One that has just been let go may not have had a core yet.
        if watch.held or self._now - max(watch.grew_at, watch.held_until) < _LATELY_S:
            return max(order.upper - occupant.used, 0)
        return order.expected - occupant.used if order.expected > 1.1 * occupant.used else 0

    def _place(self, occupant: Occupant) -> tuple[int, bool, float, int]:
        watch, lease = self._watches[occupant], occupant.lease
        active = watch.held or self._grows(occupant)
        needy = active or self._need(occupant) > 0
        if watch.blocked:
            return 3, needy, occupant.order.remaining, lease
        if watch.raised_since is not None:
            return 0, needy, watch.raised_since, lease
        return 2 if watch.swings and not active else 1, needy, occupant.order.remaining, lease

    def _fall_per_reaction(self, headroom: int) -> int:
        (then, before), reaction = self._last or (self._now, headroom), self._policy.reaction_s
        self._last = (self._now, headroom)
        return int(max(before - headroom, 0) * reaction / max(self._now - then, reaction / 3))

    def _draw_line(self, pressure: Pressure, falling: int, *, lone: bool, early: bool) -> int:
        """The headroom below which a trial is evicted. Notes when it was reached.

        It is `early` where nothing can be held while a victim's memory comes back.
        """
        policy = self._policy
        held_at, least = (
            int(pressure.reserve * s) for s in (policy.hold_level, policy.evict_level)
        )
        line = (held_at if early else least) + min(falling, held_at)
        if lone and not pressure.returning:
            # A lone trial may use the reserve.
            line = 0 if pressure.harmless else least
        if pressure.headroom > held_at + line:
            self._at_line_since = None
        elif pressure.headroom < line and self._at_line_since is None:
            self._at_line_since = self._now
        return line

    def _waits_for_memory(self, pressure: Pressure, order: list[Occupant]) -> bool:
        """Even the first trial waits a while for memory that may come back by itself."""
        policy, worth_it = self._policy, pressure.reserve // 4
        if pressure.dying > worth_it and pressure.headroom < pressure.reserve * policy.hold_level:
            return True
        if pressure.headroom < pressure.reserve and any(map(self._is_being_saved, order[1:])):
            return True
        if self._at_line_since is None or not order:
            return False
        since = (watch.suspended_since for watch in self._watches.values())
        due_to_run = sum(
            self._now - (then or self._now) >= 0.9 * policy.suspension_s for then in since
        )
        if not pressure.harmless and 0 <= pressure.headroom < policy.moment * due_to_run:
            return False
        patience = max(policy.patience_s / 2, order[0].worker.unsaved)
        return (
            pressure.returning > worth_it or pressure.crowded
        ) and self._now - self._at_line_since < patience

    def _is_being_saved(self, occupant: Occupant) -> bool:
        """It is held, and on its way to a report at which it can be paused."""
        watch, worker = self._watches[occupant], occupant.worker
        return (
            watch.held
            and watch.suspended_since is None
            and worker.pausable
            and not worker.between_reports
        )

    def _hold(
        self, pressure: Pressure, order: list[Occupant], falling: int, *, all_wait: bool
    ) -> list[Remedy]:
        """Goes down the order, and holds each for whom those ahead leave too little."""
        policy, now = self._policy, self._now
        remedies: list[Remedy] = []
        hold_level = pressure.reserve * policy.hold_level + falling
        available = unpromised = pressure.headroom
        slack = -math.inf if all_wait else math.inf
        for occupant in order:
            watch, need = self._watches[occupant], self._need(occupant)
            room, lead = slack, min(watch.lead, need)
            swinging = watch.swings and watch.raised_since is not None
            if swinging and slack < math.inf:
                # Part of a brief peak is of no use to it, and is missed by those ahead.
                room, lead = min(slack, unpromised - need), 0
            if watch.suspended_since and now - (watch.held_since or now) < 3 * policy.reaction_s:
                pass
            elif room >= (pressure.reserve + falling + lead if watch.held else hold_level):
                if watch.held:
                    remedies.append(Remedy("release", occupant.lease, pressure.describe()))
                    # Released all at once, they would be at the line before the next look.
                    available -= policy.moment
                    slack -= max(lead, policy.moment)
                watch.held_since = watch.suspended_since = None
                # The first trial's slow growth has to add up, to be noticed at the line.
                if slack < math.inf or pressure.headroom >= hold_level or self._grows(occupant):
                    watch.mark = occupant.used
            elif watch.suspended_since is not None:
                if now - watch.suspended_since >= policy.suspension_s:
                    watch.suspended_since, watch.mark, watch.resumed_at = None, occupant.used, now
                    remedies.append(Remedy("resume", occupant.lease))
            elif self._grows(occupant):
                ahead = " until others let go" if all_wait else ", which trials ahead of it need"
                remedies += self._begin_hold(
                    occupant, f"it is growing, and {pressure.describe()}{ahead}"
                )
                # What it takes on the way to its next report can be had back at no cost.
                goes_on = occupant.worker.pausable and occupant is not order[0]
                if not goes_on or pressure.headroom < pressure.reserve // 4:
                    watch.suspended_since = now
                    remedies.append(Remedy("suspend", occupant.lease))
                watch.mark = occupant.used
            elif need and (pressure.headroom < hold_level or watch.climbs(occupant)):
                # At a report it can wait for hours. In mid-step it gains in each moment to run.
                remedies += self._begin_hold(
                    occupant, f"it is about to grow, and {pressure.describe()}"
                )
            watch.mark = min(watch.mark, occupant.used)
            slack = min(slack, available - need)
            unpromised -= need
            available += occupant.used - (watch.usual if swinging else 0)
        return remedies

    def _begin_hold(self, occupant: Occupant, why: str) -> list[Remedy]:
        watch = self._watches[occupant]
        if watch.held:
            return []
        watch.held_since = self._now
        watch.lead = min(4 * max(watch.lead, self._policy.moment), occupant.order.upper)
        return [Remedy("hold", occupant.lease, why)]

    def _release_all(self, order: list[Occupant]) -> list[Remedy]:
        held = [occupant for occupant in order if self._watches[occupant].held]
        for occupant in order:
            watch = self._watches[occupant]
            watch.held_since = watch.suspended_since = None
            # Slow growth has to add up, to be noticed at the line.
            anew = self._at_line_since is None or self._grows(occupant)
            watch.mark = occupant.used if anew else min(watch.mark, occupant.used)
        return [Remedy("release", o.lease, "a trial is to run undisturbed") for o in held]

    def _turn_if_stalled(self) -> list[Remedy]:
        """A hold lasts only while one of the trials that are free to run makes progress."""
        held = {o: w.held_since for o, w in self._watches.items() if w.held_since is not None}
        free = [occupant for occupant in self._watches if occupant not in held]
        if not held or all(self._watches[occupant].blocked for occupant in free):
            return []
        # One that spins on a lock uses a core. Only its reports show that it gets anywhere.
        patience, waited = victims.patience([*held], self._policy), self._now - min(held.values())
        if not all(_stands_still(o) or min(o.worker.overdue, waited) > patience for o in free):
            return []
        for occupant in free:
            self._watches[occupant].blocked = True
        return victims.blame_stalled(free)

    def _save_first(self, victim: Occupant, pressure: Pressure) -> list[Remedy]:
        """It runs on to its next report, while all others wait."""
        watch = self._watches[victim]
        why = f"it is to be saved and paused, as the limit was at hand ({pressure.describe()})"
        remedies = self._begin_hold(victim, why)
        if watch.suspended_since is not None:
            remedies.append(Remedy("resume", victim.lease))
        watch.leaving_since, watch.suspended_since, watch.mark = self._now, None, victim.used
        return remedies

    def _is_done_leaving(self, occupant: Occupant, pressure: Pressure, line: int) -> bool:
        """It has been saved, or cannot be waited for any longer."""
        waited = self._now - (self._watches[occupant].leaving_since or self._now)
        return (
            occupant.is_saved
            or occupant.worker.stalled
            or (pressure.headroom < line and self._grows(occupant))
            or waited > max(self._policy.patience_s, occupant.worker.unsaved) / 2
        )

    def _turn_away(self, occupants: Sequence[Occupant]) -> list[Remedy]:
        """Actors that wait at their gates give way to a held trial, one at a time."""
        waiting = [occupant.lease for occupant in occupants if not occupant.started]
        holds = [w.held_since for w in self._watches.values() if w.held_since is not None]
        delay = self._policy.suspension_s / 2
        if not waiting or not holds or self._now - max(min(holds), self._turned_away_at) < delay:
            return []
        self._turned_away_at = self._now
        return [
            Remedy("pause", max(waiting), "it has not begun, and a held trial needs its memory")
        ]

    def _pause(self, order: list[Occupant]) -> list[Remedy]:
        """Frees a held trial's memory for another held one, where that loses no work."""
        long_ago = self._now - self._policy.suspension_s / 2
        held = [o for o in order if (self._watches[o].held_since or self._now) < long_ago]
        if not (saved := [occupant for occupant in held[1:] if occupant.is_saved]):
            return []
        for occupant in held:
            self._watches[occupant].held_since = self._now
        reason = "it has a checkpoint at its latest report, and a held trial needs its memory"
        return [Remedy("pause", saved[-1].lease, reason)]
