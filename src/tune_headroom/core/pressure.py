"""The guard's rules: who is held as a host's limit nears, and who is evicted at it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tune_headroom.units import MiB, format_bytes

SUSPENSION_S = 8.0
"""Ray takes a worker for dead that is silent much longer, so each then gets a moment to run."""
BRIEF_HOLD_S = 4 * SUSPENSION_S
"""A held trial gains a little in each such moment, so a much longer hold is not safe."""
_REACTION_S = 0.06
"""From one look at the memory until a signal sent after the next has taken effect."""
_SHORTEST_HOLD_S = 0.2
_PATIENCE_S = 15.0
_GIVE_WAY_S = 4.0
_GIVE_WAY_TO_ALL_S = 0.5
"""The same when even the first trial is held."""
_LEAST_NOISE = 2 * MiB
_TAKEN_IN_A_MOMENT = 32 * MiB
_BUSY_WAIT_S = 60.0
"""A trial that spins on a lock uses a core. Only its reports show that it is getting anywhere."""
_BUSY_WAIT_PER_WORK = 10.0
_PROTECTED_WORTH = 100.0


@dataclass(frozen=True, slots=True)
class Occupant:
    lease: int
    used: int
    claim: int
    rank: float
    work: float
    """Seconds that an eviction would throw away."""
    worth: float = 1.0
    at_gate: bool = False
    started: bool = True
    pausable: bool = False
    """It can be saved at its next report."""
    rest: int = 0
    """If it peaks only now and then, what it holds in between."""
    plateau: int = 0
    """The level that it keeps to, while no trial has shown that such a level lasts."""
    protected: bool = False
    """It is having its undisturbed run. It may wait on any other, so then none is held."""
    stalled: bool = False
    """It has neither reported nor worked for longer than it usually rests."""
    overdue: float = 0.0
    """Seconds by which its next report is late."""

    @property
    def cost(self) -> float:
        return self.work * self.worth * (_PROTECTED_WORTH if self.protected else 1.0)

    @property
    def is_saved(self) -> bool:
        """Ending it now would lose nothing."""
        return not self.started or (self.at_gate and not self.work)


@dataclass(frozen=True, slots=True)
class Pressure:
    headroom: int
    reserve: int
    returning: int = 0
    """Held by workers that have ended or are idle."""
    dying: int = 0
    """The part of that which is back within moments."""
    crowded: bool = False
    harmless: bool = False
    """The nearest limit is the user's own, and nothing is killed at it."""


@dataclass(frozen=True, slots=True)
class Remedy:
    action: Literal["hold", "suspend", "resume", "release", "turn", "pause", "evict"]
    lease: int
    reason: str = ""


@dataclass(slots=True)
class _Watch:
    mark: int
    """Growth is counted from here."""
    held_since: float | None = None
    suspended_since: float | None = None
    raised_since: float | None = None
    """It is above its level of rest, or has left its plateau."""
    plateau: int = 0
    left_plateau: bool = False
    blocked: bool = False
    """It seems to wait for a held trial, so it has lost its turn until it moves."""
    leaving_since: float | None = None
    """It is to be paused as soon as it has been saved."""
    lead: int = 0
    """The room to grow that it must have to be let go. It rises with each hold, so none flaps."""

    def has_grown(self, used: int, noise: int) -> bool:
        """What a held trial gains in its moments to run adds up, so it is allowed the least."""
        return used > self.mark + (noise if self.held_since is None else _LEAST_NOISE)

    def has_just_stopped(self, now: float) -> bool:
        held = self.held_since
        return held is not None and now - held < _SHORTEST_HOLD_S and bool(self.suspended_since)

    def hold(self, now: float, occupant: Occupant, why: str, *, suspend: bool) -> list[Remedy]:
        remedies = []
        if self.held_since is None:
            self.held_since = now
            self.lead = min(max(4 * self.lead, 4 * _TAKEN_IN_A_MOMENT), occupant.claim)
            remedies.append(Remedy("hold", occupant.lease, why))
        if suspend:
            self.suspended_since = now
            remedies.append(Remedy("suspend", occupant.lease))
        return remedies

    def let_breathe(self, now: float, occupant: Occupant) -> list[Remedy]:
        if self.suspended_since is None or now - self.suspended_since < SUSPENSION_S:
            return []
        self.suspended_since, self.mark = None, occupant.used
        return [Remedy("resume", occupant.lease)]

    def note_level(self, now: float, occupant: Occupant, noise: int) -> None:
        self.plateau = occupant.plateau or (self.plateau if self.left_plateau else 0)
        self.left_plateau = 0 < self.plateau < occupant.used - noise
        raised = self.left_plateau or 0 < occupant.rest < occupant.used - noise
        self.raised_since = (self.raised_since or now) if raised else None


class Guard:
    """Keeps an order in which every trial can finish, as a banker keeps one for loans.

    Trials that have stopped growing come first, as they need nothing more. A trial is held when
    it grows while one ahead of it is short of what it may still need. The first is never held on
    another's account, so one trial can always finish.

    Trials may wait for each other, as on a lock. So when none of those that are free to run makes
    progress, the order turns: they go last, and the first held trial leads.

    Trials that peak only now and then take turns: ahead of all others while they are raised, since
    they soon give that back, and behind all others while they rest. A trial that leaves an unproven
    plateau goes ahead too: those that seem steady may well do the same, and never finish first.
    """

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._last: tuple[float, int] | None = None
        self._at_line_since: float | None = None
        self._turned_away_at = -math.inf

    def decide(self, now: float, pressure: Pressure, occupants: Sequence[Occupant]) -> list[Remedy]:
        self._watches = {o.lease: self._watches.get(o.lease) or _Watch(o.used) for o in occupants}
        falling = self._fall_per_reaction(now, pressure.headroom)
        running = [occupant for occupant in occupants if occupant.started]
        noise = max(_LEAST_NOISE, pressure.reserve // (4 * max(len(running), 1)))
        growing = {o.lease for o in running if self._watches[o.lease].has_grown(o.used, noise)}
        for occupant in running:
            self._watches[occupant.lease].note_level(now, occupant, noise)
        may_hold = not any(occupant.protected for occupant in running)
        line = self._draw_line(now, pressure, falling, lone=len(occupants) == 1, early=not may_hold)
        at_line = pressure.headroom < line
        remedies = self._turn_if_stalled(now, running)
        leaving = [o for o in running if self._watches[o.lease].leaving_since is not None]
        staying = [occupant for occupant in running if occupant not in leaving]
        order = sorted(staying, key=lambda occupant: self._turn(occupant, growing))
        if ends := self._see_off(now, pressure, leaving, growing, at_line, may_wait=may_hold):
            return remedies + ends

        waiting = may_hold and (bool(leaving) or self._waits_for_memory(now, pressure, order))
        if may_hold:
            remedies += self._hold(now, pressure, order, growing, falling, hold_first=waiting)
        else:
            remedies += self._release_all(order, growing)
        leader = order[0] if order else None
        if not may_hold:
            leader = next((occupant for occupant in order if occupant.lease in growing), None)
        leader_grows = leader is not None and leader.lease in growing and not waiting
        others_grow = falling > noise and not growing and pressure.headroom < pressure.reserve // 8
        if not waiting and any(self._watches[lease].left_plateau for lease in growing):
            # Each that follows takes a little before it is stopped, and Ray's kill would take all.
            line = max(line, pressure.reserve // 4 * (len(occupants) > 1))
            at_line = others_grow = pressure.headroom < line
        if pressure.headroom < 0 or (at_line and (leader_grows or others_grow)):
            spared = leader if leader_grows and len(occupants) > 1 else None
            short = line - pressure.headroom - pressure.dying - sum(o.used for o in leaving)
            victims = _victims([o for o in occupants if o not in leaving], spared, short)
            can_wait = may_hold and (pressure.harmless or pressure.headroom >= 0)
            for victim in victims:
                savable = victim.pausable and not victim.is_saved and victim.lease not in growing
                if can_wait and savable:
                    remedies += self._save_first(now, victim, pressure)
                else:
                    remedies.append(_evict(pressure, victim))
        else:
            remedies += self._turn_away(now, occupants, at_once=waiting) or self._pause(now, order)
        return remedies

    def _turn_if_stalled(self, now: float, running: list[Occupant]) -> list[Remedy]:
        """A hold lasts only while one of the trials that are free to run makes progress."""
        since = {o.lease: self._watches[o.lease].held_since for o in running}
        held = [occupant for occupant in running if since[occupant.lease] is not None]
        free = [occupant for occupant in running if since[occupant.lease] is None]
        for occupant in running:
            self._watches[occupant.lease].blocked &= occupant.stalled or occupant.overdue > 0
        if not held or all(self._watches[occupant.lease].blocked for occupant in free):
            return []
        waited = now - min(then for then in since.values() if then is not None)
        patience = max(_BUSY_WAIT_S, _BUSY_WAIT_PER_WORK * min(occupant.work for occupant in held))
        if not all(o.stalled or min(o.overdue, waited) > patience for o in free):
            return []
        for occupant in free:
            self._watches[occupant.lease].blocked = True
        reason = "it has stood still while another was held, and may be waiting for that one"
        return [Remedy("turn", occupant.lease, reason) for occupant in free if occupant.stalled][:1]

    def _save_first(self, now: float, victim: Occupant, pressure: Pressure) -> list[Remedy]:
        """It runs on to its next report, while all others wait."""
        watch = self._watches[victim.lease]
        why = f"it is to be saved and paused, as the limit was reached ({_free(pressure)})"
        remedies = watch.hold(now, victim, why, suspend=False)
        if watch.suspended_since is not None:
            remedies.append(Remedy("resume", victim.lease))
        watch.leaving_since, watch.suspended_since, watch.mark = now, None, victim.used
        return remedies

    def _see_off(
        self,
        now: float,
        pressure: Pressure,
        leaving: list[Occupant],
        growing: set[int],
        at_line: bool,
        *,
        may_wait: bool,
    ) -> list[Remedy]:
        """Ends those that have been saved, and those that cannot be waited for any longer."""
        may_wait &= pressure.harmless or pressure.headroom >= 0
        return [
            _evict(pressure, occupant)
            for occupant in leaving
            if occupant.is_saved
            or not may_wait
            or occupant.stalled
            or (at_line and occupant.lease in growing)
            or now - (self._watches[occupant.lease].leaving_since or now)
            > max(_PATIENCE_S, occupant.work / 2)
        ]

    def _release_all(self, order: list[Occupant], growing: set[int]) -> list[Remedy]:
        remedies = []
        for occupant in order:
            watch = self._watches[occupant.lease]
            if watch.held_since is not None:
                remedies.append(Remedy("release", occupant.lease, "a trial is to run undisturbed"))
            watch.held_since = watch.suspended_since = None
            # Slow growth has to add up, to be noticed at the line.
            anew = self._at_line_since is None or occupant.lease in growing
            watch.mark = occupant.used if anew else min(watch.mark, occupant.used)
        return remedies

    def _draw_line(
        self, now: float, pressure: Pressure, falling: int, *, lone: bool, early: bool
    ) -> int:
        """The headroom below which a trial is evicted. Notes when it was reached.

        It is `early` where nothing can be held while a victim's memory comes back.
        """
        line = pressure.reserve // (2 if early else 8) + min(falling, pressure.reserve // 2)
        if lone and not pressure.returning:
            # A lone trial may use the reserve.
            line = 0 if pressure.harmless else pressure.reserve // 8
        if pressure.headroom > pressure.reserve // 2 + line:
            self._at_line_since = None
        elif pressure.headroom < line and self._at_line_since is None:
            self._at_line_since = now
        return line

    def _fall_per_reaction(self, now: float, headroom: int) -> int:
        then, before = self._last or (now, headroom)
        self._last = (now, headroom)
        return int(max(before - headroom, 0) * _REACTION_S / max(now - then, _REACTION_S / 3))

    def _turn(self, occupant: Occupant, growing: set[int]) -> tuple[int, bool, float, int]:
        lease, needy = occupant.lease, self._needy(occupant, growing)
        watch = self._watches[lease]
        if watch.blocked:
            return 3, needy, occupant.rank, lease
        if watch.raised_since is not None:
            return 0, needy, watch.raised_since, lease
        resting = occupant.rest and lease not in growing and watch.held_since is None
        return 2 if resting else 1, needy, occupant.rank, lease

    def _needy(self, occupant: Occupant, growing: set[int]) -> bool:
        held = self._watches[occupant.lease].held_since is not None
        return held or occupant.lease in growing or occupant.claim > 1.1 * occupant.used

    def _waits_for_memory(self, now: float, pressure: Pressure, order: list[Occupant]) -> bool:
        """Even the first trial waits a while for memory that may come back by itself."""
        if pressure.dying > pressure.reserve // 4 and pressure.headroom < pressure.reserve // 2:
            return True
        if pressure.headroom < pressure.reserve and any(map(self._is_being_saved, order[1:])):
            return True
        if self._at_line_since is None or not order:
            return False
        about_to_be_taken = _TAKEN_IN_A_MOMENT * self._due_to_run(now)
        if not pressure.harmless and 0 <= pressure.headroom < about_to_be_taken:
            return False
        coming = pressure.returning > pressure.reserve // 4 or pressure.crowded
        return coming and now - self._at_line_since < max(_PATIENCE_S, order[0].work)

    def _due_to_run(self, now: float) -> int:
        """How many suspensions are about to expire."""
        since = (watch.suspended_since for watch in self._watches.values())
        return sum(then is not None and now - then >= 0.9 * SUSPENSION_S for then in since)

    def _is_being_saved(self, occupant: Occupant) -> bool:
        """It is held, and on its way to a report at which it can be paused."""
        watch = self._watches[occupant.lease]
        running = watch.held_since is not None and watch.suspended_since is None
        return running and occupant.pausable and not occupant.at_gate

    def _hold(
        self,
        now: float,
        pressure: Pressure,
        order: list[Occupant],
        growing: set[int],
        falling: int,
        *,
        hold_first: bool,
    ) -> list[Remedy]:
        """Goes down the order, and holds each for whom those ahead leave too little."""
        remedies: list[Remedy] = []
        hold_level = pressure.reserve // 2 + falling
        release_level = pressure.reserve + falling
        available = unpromised = pressure.headroom
        slack = -math.inf if hold_first else math.inf
        plateaus_end = any(watch.left_plateau for watch in self._watches.values())
        for occupant in order:
            lease, watch = occupant.lease, self._watches[occupant.lease]
            need = max(occupant.claim - occupant.used, 0) if self._needy(occupant, growing) else 0
            room = slack
            lead = min(watch.lead, need)
            if occupant.rest and watch.raised_since is not None and slack < math.inf:
                # Part of a brief peak is of no use to it, and is missed by those ahead.
                room, lead = min(slack, unpromised - need), 0
            if watch.has_just_stopped(now):
                pass
            elif room >= (hold_level if watch.held_since is None else release_level + lead):
                if watch.held_since is not None:
                    remedies.append(Remedy("release", lease, _free(pressure)))
                    # Released all at once, they would be at the line before the next look.
                    available -= _TAKEN_IN_A_MOMENT
                    slack -= max(lead, _TAKEN_IN_A_MOMENT)
                watch.held_since = watch.suspended_since = None
                # The first trial's slow growth has to add up, to be noticed at the line.
                if slack < math.inf or pressure.headroom >= hold_level or lease in growing:
                    watch.mark = occupant.used
            elif watch.suspended_since is not None:
                remedies += watch.let_breathe(now, occupant)
            elif lease in growing:
                why = _why_held(pressure, all_wait=hold_first)
                # What it takes on the way to its next report can be had back at no cost.
                goes_on = occupant.pausable and occupant is not order[0]
                at_once = not goes_on or pressure.headroom < pressure.reserve // 4
                remedies += watch.hold(now, occupant, why, suspend=at_once)
                watch.mark = occupant.used
            elif pressure.headroom < hold_level and (need or (plateaus_end and watch.plateau)):
                # So near the line, what it would take before a signal stops it is too much.
                why = f"it is about to grow, and {_free(pressure)}"
                remedies += watch.hold(now, occupant, why, suspend=False)
            watch.mark = min(watch.mark, occupant.used)
            slack = min(slack, available - need)
            unpromised -= need
            available += occupant.used - (0 if watch.raised_since is None else occupant.rest)
        return remedies

    def _turn_away(
        self, now: float, occupants: Sequence[Occupant], *, at_once: bool
    ) -> list[Remedy]:
        """Actors that wait at their gates give way to a held trial, one at a time."""
        waiting = [occupant for occupant in occupants if not occupant.started]
        holds = [w.held_since for w in self._watches.values() if w.held_since is not None]
        delay = _GIVE_WAY_TO_ALL_S if at_once else _GIVE_WAY_S
        if not waiting or not holds or now - max(min(holds), self._turned_away_at) < delay:
            return []
        self._turned_away_at = now
        last = max(waiting, key=lambda occupant: occupant.lease)
        return [Remedy("pause", last.lease, "it has not begun, and a held trial needs its memory")]

    def _pause(self, now: float, order: list[Occupant]) -> list[Remedy]:
        """Frees a held trial's memory for another held one, where that loses no work."""
        since = {o.lease: self._watches[o.lease].held_since for o in order}
        held = [o for o in order if (then := since[o.lease]) and now - then > SUSPENSION_S / 2]
        saved = [occupant for occupant in held[1:] if occupant.is_saved]
        if not saved:
            return []
        for occupant in held:
            self._watches[occupant.lease].held_since = now
        reason = "it has a checkpoint at its latest report, and a held trial needs its memory"
        return [Remedy("pause", saved[-1].lease, reason)]


def _victims(occupants: Sequence[Occupant], first: Occupant | None, short: int) -> list[Occupant]:
    """The trial that is `first` in turn is spared, unless others would lose far more than it."""
    others = (occupant for occupant in occupants if occupant is not first)
    victims = []
    for victim in sorted(others, key=lambda o: (o.cost / max(o.used, 1), -o.used)):
        if short <= 0:
            break
        victims.append(victim)
        short -= victim.used
    if first is not None and sum(victim.cost for victim in victims) > 2 * first.cost:
        return [first]
    return victims


def _evict(pressure: Pressure, victim: Occupant) -> Remedy:
    reason = f"the limit was reached ({_free(pressure)})"
    return Remedy("pause" if victim.is_saved else "evict", victim.lease, reason)


def _why_held(pressure: Pressure, *, all_wait: bool) -> str:
    if all_wait:
        return f"it is growing, and {_free(pressure)} until others let go"
    return f"it is growing, {_free(pressure)}, and trials ahead of it need that"


def _free(pressure: Pressure) -> str:
    return f"{format_bytes(max(pressure.headroom, 0))} is free"
