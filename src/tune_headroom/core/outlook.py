"""One node's pools over the time to come, and where a trial would fit into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Lease, Node, Spare, Ticket
from tune_headroom.core.policy import Policy
from tune_headroom.core.pool import LARGER, Pool
from tune_headroom.core.pressure import BRIEF_HOLD_S
from tune_headroom.core.readings import Kind
from tune_headroom.core.timeline import (
    COLUMNS,
    COLUMNS_PER_TRIAL,
    Mask,
    Profile,
    Timeline,
    delayed,
    flat,
    rising,
)

WHOLE = 0.98
"""A claim on a whole pool leaves this much for what ended trials are slow to give back."""
RELEASE_S = 0.3
_LINGERING_S = 2.0


@dataclass(frozen=True, slots=True)
class Fit:
    """Where and when a trial could run."""

    start: int
    claims: Mapping[Pool, int]
    profiles: Mapping[Pool, Profile]

    @property
    def cards(self) -> tuple[Pool, ...]:
        return tuple(pool for pool in self.claims if pool.kind == "gpu")


def _turn(lease: Lease, kind: Kind) -> tuple[bool, float, int]:
    """The order in which the guard lets trials grow."""
    unsure = lease.doubts.get(kind, 0) > 0.1 * lease.claims.get(kind, 0)
    return unsure, math.inf if lease.duration is None else lease.duration - lease.worked, lease.id


def _lent(pool: Pool, brief: int) -> int:
    return brief if pool.policy.guarded else 0


class Outlook:
    def __init__(
        self,
        node: Node,
        knowledge: Knowledge,
        policy: Policy,
        largest: Mapping[Kind, int],
        now: float,
        *,
        impatient: bool,
        awaited: int,
    ) -> None:
        """`awaited` is the host memory that other nodes' trials may yet take here."""
        self._node = node
        self._knowledge = knowledge
        self._policy = policy
        self._largest = largest
        self._now = now
        self._impatient = impatient
        timer = knowledge.timer
        known = [lease.duration for lease in node.leases.values() if lease.duration]
        self._column_s = (timer.typical or max(known, default=math.inf)) / COLUMNS_PER_TRIAL
        self.startup = min(round(timer.startup / self._column_s), COLUMNS // 2)
        """Columns until an actor that is asked for now is at its gate."""
        self.horizon = min(round(policy.lead * timer.startup / self._column_s), COLUMNS // 2)
        """An actor is started for a trial that will have room within this many columns."""
        self.foresees = self._column_s < math.inf
        """Something is known of when trials end."""
        worked = max((lease.worked for lease in node.leases.values()), default=0.0)
        self.open_ended = not self.foresees and worked > BRIEF_HOLD_S
        """A wait could last hours."""
        self.releasing = False
        """Trials that have just ended are giving memory back."""
        lone = not any(lease.go for lease in node.leases.values())
        self.timelines = {pool: Timeline(pool.usable(lone=lone)) for pool in node.pools}
        for pool, timeline in self.timelines.items():
            self._charge(pool, timeline)
        self.timelines[node.host].take(flat(awaited))

    def time_of(self, column: int) -> float:
        known = self.foresees and column < COLUMNS - 1
        return self._now + column * self._column_s if known else math.inf

    def column_at(self, time: float) -> int:
        return max(math.ceil((time - self._now) / self._column_s), 0)

    def _columns(self, seconds: float | None) -> int:
        if seconds is None or self._column_s == math.inf:
            return COLUMNS
        return math.ceil((seconds + RELEASE_S) / self._column_s)

    def _charge(self, pool: Pool, timeline: Timeline) -> None:
        node = self._node
        fresh = 0
        for worker, count in node.leftovers(pool).items():
            _, ended_at = node.ended.get(worker, ("", -math.inf))
            if self._now - ended_at < _LINGERING_S:
                fresh += count
            else:
                timeline.lingering += count
        self.releasing |= fresh > 0
        # Where earlier trials have been slow to give memory back, the latest will be too.
        slow = timeline.lingering > timeline.usable * (1 - WHOLE)
        timeline.take(flat(timeline.lingering))
        timeline.expect_back(fresh, COLUMNS if slow else min(self._columns(0), COLUMNS - 1))
        for worker in (*node.spares, *node.guests):
            timeline.take(flat(node.used_by(worker, pool)))
        running = {}
        for lease in node.leases.values():
            if not lease.go or pool not in lease.pools:
                timeline.take(flat(self.holding(lease, pool)))
                continue
            profile = self._running(lease, pool)
            # Those that the next in line found running will be gone in the end.
            timeline.take(profile[:-1] if self._is_senior(lease, profile) else profile)
            running[lease] = min(len(profile), COLUMNS - 1)
        briefs = [_lent(pool, lease.brief) for lease in running]
        timeline.shared = max([*briefs, int(self._policy.brief_overlap * sum(briefs))])
        kept = self._room_for_doubts(running, pool)
        # Brief peaks leave their room empty most of the time, so it serves for doubts too.
        kept = np.maximum(kept - timeline.shared, 0)
        timeline.kept = int(kept[0])
        timeline.take(kept + timeline.shared)

    def _room_for_doubts(self, running: Mapping[Lease, int], pool: Pool) -> Profile:
        """Room for any one trial to grow is enough for all of them to, one after another.

        Where the guard can hold a trial, it may also wait for what those ahead of it give back.
        """
        sizer = self._knowledge.sizers[pool.kind]
        wary = self.open_ended or sizer.wary or not sizer.growth.completed
        trust = self._policy.trust if pool.policy.guarded and not wary else 0.0
        kept, returned = flat(0, COLUMNS - 1), 0.0
        for lease in sorted(running, key=lambda lease: _turn(lease, pool.kind)):
            if (doubt := lease.doubts.get(pool.kind, 0) - trust * returned) > 0:
                kept[: running[lease]] = np.maximum(kept[: running[lease]], doubt)
            returned += lease.claims.get(pool.kind, 0)
        return kept

    def until_gate(self, lease: Lease) -> int:
        if lease.phase != "starting" or lease.reused:
            return 0
        return max(self.startup - int((self._now - lease.created_at) / self._column_s), 0)

    def _is_senior(self, lease: Lease, profile: Profile) -> bool:
        node = self._node
        before = node.next_in_line is None or lease.created_at <= node.in_line_since
        return before and len(profile) == COLUMNS

    def holding(self, lease: Lease, pool: Pool) -> int:
        """What a lease's actor holds, or will by the time it is at its gate."""
        used = self._node.used_by(lease.worker, pool)
        starting = pool.kind == "host" and lease.phase == "starting" and not lease.reused
        return max(used, self._knowledge.timer.base) if starting else used

    def _running(self, lease: Lease, pool: Pool) -> Profile:
        used = self.holding(lease, pool)
        claim = max(lease.claims.get(pool.kind, 0), used)
        left = self._columns(None if lease.duration is None else lease.duration - lease.worked)
        wait = self.until_gate(lease)
        if pool.kind in lease.alone:
            return flat(max(self.timelines[pool].usable, claim), left + wait)
        level = lease.claims.get(pool.kind, 0) - _lent(pool, lease.brief)
        level = max(level, 0) if lease.brief else claim
        profile = self._profile(pool, level, lease.duration, lease.worked, left)
        profile = delayed(profile, wait, int(profile[0]))
        return np.maximum(profile, max(used, min(lease.peak(pool.kind), level)))

    def _profile(
        self, pool: Pool, claim: int, duration: float | None, worked: float, columns: int
    ) -> Profile:
        shape = self._knowledge.sizers[pool.kind].growth.shape
        if not pool.policy.guarded or not duration or shape[0] >= 1:
            return flat(claim, columns)
        base = min(self._knowledge.timer.base, claim)
        return rising(base, claim, shape, worked / duration, self._column_s / duration, columns)

    def claim(self, ticket: Ticket, pool: Pool) -> int | None:
        """None if the trial had better wait for a larger pool, or for outsiders to leave."""
        sizer, usable = self._knowledge.sizers[pool.kind], self.timelines[pool].usable
        base = self._knowledge.timer.base if pool.kind == "host" else 0
        # However small the pool, a trial of unknown size will take something beyond its actor.
        least = base if sizer.size(ticket) else int(base * self._policy.overrun_factor)
        # A trial of unknown size is no smaller for another sweep's having most of the room.
        guessed = pool.policy.guarded and not sizer.size(ticket)
        shared = pool.reading.promised + pool.reading.other_sweeps if guessed else 0
        claim = max(sizer.claim(ticket, max(min(usable + shared, pool.capacity), usable)), least)
        larger_exists = self._largest[pool.kind] > LARGER * pool.capacity
        lingering = self.timelines[pool].lingering
        # What ended trials left may stay for good, so a trial that could fit beside it tries to.
        blocked = self._impatient and lingering > usable * (1 - WHOLE)
        usable -= lingering if blocked else 0
        if claim < usable * WHOLE or not (larger_exists or blocked or pool.crowded):
            return min(claim, int(usable * WHOLE)) if usable > 0 else None
        size = sizer.size(ticket)
        guess = base if self._impatient else max(base, pool.capacity // 4)
        floor = ticket.record.floors.get(pool.kind, 0)
        wanted = max(guess if size is None else size.expected, floor, 1)
        return None if wanted > usable else min(claim, int(usable * WHOLE))

    def could_start_soon(self, ticket: Ticket, credit: int) -> bool:
        """A quick test that turns most of a long queue away."""
        host = self._node.host
        sizer = self._knowledge.sizers["host"]
        size, room = sizer.size(ticket), self._free_soon[host] + credit
        room += self.timelines[host].shared
        least = min(size.expected, self.timelines[host].usable * WHOLE) if size else 0
        if least * sizer.growth.shape[0] > room:
            return False
        claim = self.claim(ticket, host)
        if claim is None or claim * sizer.growth.shape[0] > room:
            return False
        return not self._cards_needed(ticket) or any(
            (claim := self.claim(ticket, card)) is not None
            and (credit > 0 or claim <= self._free_soon[card])
            for card in self._node.cards.values()
        )

    @cached_property
    def _free_soon(self) -> dict[Pool, float]:
        """Later bookings only take from it, so it stays an upper bound."""
        soon = self.horizon + 1
        return {pool: float(line.free[:soon].max()) for pool, line in self.timelines.items()}

    def _cards_needed(self, ticket: Ticket) -> int:
        return self._knowledge.card_count(ticket) if self._node.cards else 0

    def find(
        self,
        ticket: Ticket,
        *,
        cards: tuple[Pool, ...] | None = None,
        credit: Mapping[Pool, int] | None = None,
    ) -> Fit | None:
        """The first fit for a trial, on `cards` if given, that takes over the bytes in `credit`."""
        count = self._cards_needed(ticket)
        duration = self._knowledge.timer.duration(ticket)
        claims: dict[Pool, int] = {}
        profiles: dict[Pool, Profile] = {}
        starts: dict[Pool, Mask] = {}
        for pool in (self._node.host, *(cards or self._open_cards(ticket) if count else ())):
            claim = self.claim(ticket, pool)
            if claim is not None:
                claims[pool] = claim
                level = claim - self._covered(pool, claim)
                profiles[pool] = self._profile(pool, level, duration, 0, self._columns(duration))
                if self.is_whole(ticket, pool, claim):
                    profiles[pool] = flat(claim, len(profiles[pool]))
                extra = credit.get(pool, 0) if credit else 0
                starts[pool] = self.timelines[pool].starts(profiles[pool] - extra)
        host = starts.pop(self._node.host, None)
        if host is None or len(starts) < count:
            return None
        possible = host & (np.sum(list(starts.values()), axis=0) >= count) if count else host
        if not possible.any():
            return None
        start = int(possible.argmax())
        open_then = sorted((card for card in starts if starts[card][start]), key=self._preference)
        chosen = [self._node.host, *open_then[:count]]
        return Fit(start, {p: claims[p] for p in chosen}, {p: profiles[p] for p in chosen})

    def _covered(self, pool: Pool, claim: int) -> int:
        """The part of a new claim for which room is set aside already."""
        if not (shared := self.timelines[pool].shared):
            return 0
        growth = max(claim - self._knowledge.timer.base, 0)
        return min(_lent(pool, self._knowledge.sizers[pool.kind].brief(growth)), shared)

    def is_whole(self, ticket: Ticket, pool: Pool, claim: int) -> bool:
        """Whether the trial is to have the pool to itself until it ends."""
        return bool(ticket.record.failures) and claim >= int(self.timelines[pool].usable * WHOLE)

    def may_go(self, ticket: Ticket, fit: Fit, spare: Spare | None = None) -> bool:
        """Whether a trial may begin now: it fits, and no other must have a pool to itself."""
        if fit.start:
            return False
        others = [lease for lease in self._node.leases.values() if lease.ticket is not ticket]
        for pool, claim in fit.claims.items():
            sharing = [lease for lease in others if pool in lease.pools]
            if self.is_whole(ticket, pool, claim):
                idle = [s for s in self._node.spares.values() if s is not spare]
                if any(lease.go or pool.kind == "host" for lease in sharing) or any(
                    self._node.used_by(s.worker, pool) for s in idle
                ):
                    return False
            if any(lease.held or pool.kind in lease.alone for lease in sharing):
                return False
            if pool.rebound and any(lease.go for lease in sharing) and claim > pool.usable():
                return False
        return True

    def _open_cards(self, ticket: Ticket) -> list[Pool]:
        cards = list(self._node.cards.values())
        if not ticket.demand.gpus:
            return cards[:1]
        return [
            card
            for card in cards
            if card.unavailable_until <= self._now and self._node.has_share(card, ticket.demand)
        ]

    def _preference(self, card: Pool) -> tuple[bool, float]:
        return bool(card.neighbours or card.rebound), -self.timelines[card].free[0]

    def book(self, fit: Fit, credit: Mapping[Pool, int], ready_in: int = 0) -> None:
        """Reserves a fit. The bytes in `credit` are already charged, and count towards it."""
        for pool, profile in fit.profiles.items():
            timeline, held = self.timelines[pool], credit.get(pool, 0)
            profile = delayed(profile, ready_in - fit.start, int(profile[0]))
            timeline.free[fit.start :] += held
            timeline.take(np.maximum(profile, held), fit.start)
