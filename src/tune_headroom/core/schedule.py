"""One node's pools over the time to come, and where a trial would fit into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_headroom.core import forecast, spanning
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import LARGER, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Forecast, Node, Ticket
from tune_headroom.core.timeline import COLUMNS, COLUMNS_PER_TRIAL, Profile, Timeline

RELEASE_S = 0.3
"""From a trial's end until its memory is back."""
_LINGERING_S = 2.0

Credit = Mapping[Pool, int]
"""Bytes that are charged already, and that a trial would take over."""


@dataclass(frozen=True, slots=True)
class Fit:
    """Where and when a trial could run."""

    start: int
    forecasts: Mapping[Pool, Forecast]
    profiles: Mapping[Pool, Profile]
    alone: frozenset[Kind]
    credit: Credit

    @property
    def cards(self) -> tuple[Pool, ...]:
        return tuple(pool for pool in self.forecasts if pool.kind == "gpu")


class Schedule:
    def __init__(self, ledger: Ledger, node: Node, largest: Mapping[Kind, int], now: float) -> None:
        self._node = node
        self._knowledge = knowledge = ledger.knowledge
        self._policy = policy = ledger.policy
        self._largest = largest
        self._now = now
        self._impatient = now - (ledger.active_at or now) > policy.patience_s
        durations, admitted = knowledge.durations, node.admitted
        self._column_s = (durations.typical or math.inf) / COLUMNS_PER_TRIAL
        self.startup = min(round(durations.startup / self._column_s), COLUMNS // 2)
        """Columns until an actor that is asked for now is at its gate."""
        self.horizon = min(round(policy.lead * durations.startup / self._column_s), COLUMNS // 2)
        """An actor is started for a trial that will have room within this many columns."""
        self.releasing = False
        """Trials that have just ended are giving memory back."""
        self._first_sizes = {
            kind: max(
                (
                    a.expected(kind)
                    for a in admitted
                    if forecast.has_shown_a_size(a, kind, knowledge)
                ),
                default=0,
            )
            for kind, sizes in knowledge.sizes.items()
            if not sizes.estimator.evidence
        }
        self.timelines = {pool: Timeline(pool.usable(lone=not admitted)) for pool in node.pools}
        for pool, timeline in self.timelines.items():
            self._charge_leftovers(pool, timeline)
            self._charge_actors(pool, timeline)
        self.timelines[node.host].hold(spanning.awaited(ledger, node))

    def _columns(self, seconds: float | None) -> int:
        if seconds is None or self._column_s == math.inf:
            return COLUMNS
        return math.ceil((seconds + RELEASE_S) / self._column_s)

    def _charge_leftovers(self, pool: Pool, timeline: Timeline) -> None:
        fresh = 0
        for worker, count in self._node.leftovers(pool).items():
            _, ended_at = self._node.ended.get(worker, ("", -math.inf))
            if self._now - ended_at < _LINGERING_S:
                fresh += count
            else:
                timeline.lingering += count
        self.releasing |= fresh > 0
        timeline.hold(timeline.lingering)
        # Where earlier trials have been slow to give memory back, the latest will be too.
        slow = timeline.lingering > timeline.usable * self._policy.noise
        timeline.expect_back(fresh, COLUMNS if slow else min(self._columns(0), COLUMNS - 1))

    def _charge_actors(self, pool: Pool, timeline: Timeline) -> None:
        node = self._node
        held = sum(node.used_by(worker, pool) for worker in (*node.idle, *node.guests))
        for attempt in node.attempts.values():
            if pool.kind not in attempt.forecasts or pool not in attempt.pools:
                held += self.holding(attempt, pool)
                continue
            need = attempt.forecasts[pool.kind]
            if pool.kind in attempt.alone:
                whole = max(timeline.usable, need.expected)
                profile = Profile.flat(whole, columns=self._columns(need.remaining))
            else:
                profile = self.profile(pool, need, attempt.course.worked)
            now = need.held if attempt.course.began else self.holding(attempt, pool)
            profile = profile.delayed(self.until_gate(attempt)).holding(now)
            # Those that the head found running will be gone in the end.
            is_ahead = node.head is None or attempt.lease <= node.head.last_ahead
            timeline.take(profile.ending() if is_ahead else profile)
        timeline.hold(held)

    def profile(self, pool: Pool, need: Forecast, worked: float = 0.0) -> Profile:
        sizes, columns = self._knowledge.sizes[pool.kind], self._columns(need.remaining)
        if not forecast.lends(pool, self._knowledge):
            return Profile.flat(need.expected, need.upper, columns)
        if need.remaining is None or self._column_s == math.inf:
            return Profile.flat(need.usual or need.expected, need.upper, columns, need.parked_share)
        base = self._knowledge.durations.base
        return Profile.along(sizes.growth, need, base, worked, self._column_s, columns)

    def until_gate(self, attempt: Attempt) -> int:
        elapsed = int((self._now - attempt.created_at) / self._column_s)
        return max(self.startup - elapsed, 0) if attempt.starting else 0

    def holding(self, attempt: Attempt, pool: Pool) -> int:
        """What an attempt's actor holds, or will by the time it is at its gate."""
        used = self._node.used_by(attempt.worker, pool)
        starting = pool is self._node.host and attempt.starting
        return max(used, self._knowledge.durations.base) if starting else used

    def need(self, ticket: Ticket, pool: Pool) -> Forecast:
        """Whether or not the pool could meet it."""
        usable, reading = self.timelines[pool].usable, pool.reading
        sizes = self._knowledge.sizes[pool.kind]
        if sizes.pool_policy.guarded and sizes.fitted(ticket) is None:
            # A trial of unknown size is no smaller for another sweep's having most of the room.
            usable = max(
                min(usable + reading.promised + reading.other_sweeps, pool.capacity), usable
            )
        first_sizes = self._first_sizes.get(pool.kind, 0)
        need = forecast.before_start(ticket, pool.kind, usable, self._knowledge, first_sizes)
        least = self._least(ticket, pool)
        return (
            need
            if need.expected >= least
            else need._replace(expected=least, upper=max(need.upper, least))
        )

    def _least(self, ticket: Ticket, pool: Pool) -> int:
        """However small the pool, a trial of unknown size will take something beyond its actor."""
        base = self._knowledge.durations.base if pool is self._node.host else 0
        known = self._knowledge.sizes[pool.kind].fitted(ticket) is not None
        return base if known else int(base * self._policy.overrun)

    def _whole(self, pool: Pool) -> int:
        """A little is left for what ended trials are slow to give back."""
        timeline = self.timelines[pool]
        whole = int(timeline.usable * (1 - self._policy.noise))
        # That may also stay for good, so in the end a trial tries beside it.
        return min(whole, timeline.usable - timeline.lingering) if self._impatient else whole

    def need_within(self, ticket: Ticket, pool: Pool) -> Forecast | None:
        """None if the trial had better wait for a larger pool, or for others to leave."""
        need, whole = self.need(ticket, pool), self._whole(pool)
        if need.upper < whole:
            return need
        more_to_come = (
            self._largest[pool.kind] > LARGER * pool.capacity
            or pool.crowded
            or (self._impatient and self.timelines[pool].lingering)
        )
        if whole <= 0 or (more_to_come and need.expected >= whole and self._surely(ticket, pool)):
            return None
        return need._replace(expected=min(need.expected, whole), upper=whole)

    def _surely(self, ticket: Ticket, pool: Pool) -> bool:
        """Whether it needs more than the pool has now, margins aside."""
        fitted = self._knowledge.sizes[pool.kind].fitted(ticket)
        guess = 0 if self._impatient else int(pool.capacity * (1 - self._policy.near_share))
        least = fitted.median if fitted else max(guess, self._least(ticket, pool))
        return max(least, ticket.record.floors.get(pool.kind, 0)) > self._whole(pool)

    def may_fit_soon(self, ticket: Ticket, credit: int) -> bool:
        """A quick test that turns most of a long queue away."""
        for kind, room in self._most_free_soon.items():
            sizes = self._knowledge.sizes[kind]
            needed = kind == "host" or self._knowledge.card_count(ticket)
            if needed and (fitted := sizes.fitted(ticket)):
                share = sizes.growth.usual[0] if sizes.pool_policy.guarded else 1.0
                if fitted.median * share > room + credit and room < self._most_usable[kind] / 2:
                    return False
        return True

    @cached_property
    def _most_free_soon(self) -> dict[Kind, float]:
        """Later bookings only take from it, so it stays an upper bound."""
        most: dict[Kind, float] = {}
        for pool, line in self.timelines.items():
            free = float(line.left[: self.horizon + 1].max())
            most[pool.kind] = max(most.get(pool.kind, -math.inf), free)
        return most

    @cached_property
    def _most_usable(self) -> dict[Kind, int]:
        return {
            p.kind: line.usable
            for p, line in sorted(self.timelines.items(), key=lambda i: i[1].usable)
        }

    def find(
        self, ticket: Ticket, cards: tuple[Pool, ...] = (), credit: Credit | None = None
    ) -> Fit | None:
        """The first fit for a trial, on `cards` if given."""
        host, credit = self._node.host, credit or {}
        count = self._knowledge.card_count(ticket) if self._node.cards else 0
        needs, profiles, starts, alone = {}, {}, {}, set()
        for pool in (host, *(cards or self._open_cards(ticket) if count else ())):
            if (need := self.need_within(ticket, pool)) is not None:
                needs[pool], profiles[pool] = need, self.profile(pool, need)
                if ticket.record.failures and need.expected >= self._whole(pool):
                    alone.add(pool)
                    profiles[pool] = Profile.flat(need.expected, columns=len(profiles[pool].usual))
                starts[pool] = self.timelines[pool].starts(profiles[pool], credit.get(pool, 0))
        possible = starts.pop(host, None)
        if possible is None or len(starts) < count:
            return None
        if count:
            possible = possible & (np.sum(list(starts.values()), axis=0) >= count)
        if not possible.any():
            return None
        start = int(possible.argmax())
        open_then = sorted((card for card in starts if starts[card][start]), key=self._preference)
        chosen = [host, *open_then[:count]]
        kinds = frozenset(pool.kind for pool in chosen if pool in alone)
        return Fit(
            start, {p: needs[p] for p in chosen}, {p: profiles[p] for p in chosen}, kinds, credit
        )

    def _open_cards(self, ticket: Ticket) -> list[Pool]:
        cards = list(self._node.cards.values())
        if not ticket.demand.gpus:
            return cards[:1]
        return [
            card
            for card in cards
            if card.unavailable_until <= self._now and self._node.has_share(card, ticket.demand)
            if not self._node.is_saturated(card)
        ]

    def _preference(self, card: Pool) -> tuple[bool, int]:
        return bool(card.neighbours or card.rebound), -self.timelines[card].unreserved

    def book(self, fit: Fit, ready_in: int = 0) -> None:
        for pool, profile in fit.profiles.items():
            delayed = profile.delayed(ready_in - fit.start)
            self.timelines[pool].take(delayed, fit.start, fit.credit.get(pool, 0))
