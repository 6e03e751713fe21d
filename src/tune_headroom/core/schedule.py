"""One node's pools over the time to come, and where a trial would fit into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_headroom.core import forecast, spanning
from tune_headroom.core.cards import Wish, part_of, wish
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.pool import LARGER, Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Forecast, Node, Ticket
from tune_headroom.core.timeline import COLUMNS, COLUMNS_PER_TRIAL, Profile, Timeline

RELEASE_S = 0.3
"""From a trial's end until its memory is back."""

_NO_CARD = Wish()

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

    @property
    def by_kind(self) -> dict[Kind, Forecast]:
        """That of its busiest card stands for all."""
        needs = sorted(self.forecasts.items(), key=lambda item: item[1].expected)
        return {pool.kind: need for pool, need in needs}

    @property
    def parts(self) -> dict[Pool, float]:
        most = max((self.forecasts[card].expected for card in self.cards), default=0)
        return {card: self.forecasts[card].expected / most for card in self.cards if most}


class Schedule:
    def __init__(self, ledger: Ledger, node: Node, largest: Mapping[Kind, int], now: float) -> None:
        self._ledger = ledger
        self._node = node
        self._wishes: dict[Ticket, Wish] = {}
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
        timeline.lingering = sum(self._node.lingering(pool, self._now).values())
        fresh = sum(self._node.leftovers(pool).values()) - timeline.lingering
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
            need = part_of(attempt.forecasts[pool.kind], attempt.part(pool))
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

    def changing_hands(self, pool: Pool) -> int:
        """What the trials hold that will end before a new actor could be ready."""
        node, soon = self._node, self._knowledge.durations.startup
        left = {a.worker: a.forecasts["host"].remaining for a in node.admitted if not a.starting}
        ending = (worker for worker, s in left.items() if s is not None and s < soon)
        return sum(node.used_by(worker, pool) for worker in ending) if self.startup else 0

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
        need = part_of(need, self._wishes.get(ticket, _NO_CARD).all_of.get(pool, 1.0))
        least = self._least(ticket, pool)
        if pool is self._node.host:
            least = max(least, min(self.for_inputs(ticket), usable))
        return (
            need
            if need.expected >= least
            else need._replace(expected=least, upper=max(need.upper, least))
        )

    def for_inputs(self, ticket: Ticket) -> int:
        """What a trial of unknown size holds once it has copied what it is handed."""
        if not self._ledger.inputs or self._knowledge.sizes["host"].fitted(ticket) is not None:
            return 0
        return self._ledger.inputs + self._knowledge.durations.base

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
                lent = sizes.growth.shares(parkable=sizes.parked_share < 1)[0]
                lent *= 1 if sizes.growth.completed else sizes.usual_share
                share = lent if sizes.pool_policy.guarded else 1.0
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
        self,
        ticket: Ticket,
        cards: tuple[Pool, ...] = (),
        credit: Credit | None = None,
        ready_in: int = 0,
    ) -> Fit | None:
        """The first fit for a trial, on `cards` if given, whose actor is ready in that column."""
        host, credit = self._node.host, credit or {}
        self._wishes[ticket] = wanted = wish(
            self._ledger, self._node, ticket, cards, self._unreserved, self._now
        )
        needs, profiles, starts, alone = {}, {}, {}, set()
        for pool in (host, *wanted.cards):
            if (need := self.need_within(ticket, pool)) is not None:
                needs[pool], profiles[pool] = need, self.profile(pool, need)
                if ticket.record.failures and need.expected >= self._whole(pool):
                    alone.add(pool)
                    profiles[pool] = Profile.flat(need.expected, columns=len(profiles[pool].usual))
                starts[pool] = self.timelines[pool].starts(profiles[pool], credit.get(pool, 0))
        chosen, choice = [host, *wanted.all_of], [c for c in wanted.one_of or () if c in starts]
        if not starts.keys() >= set(chosen) or not (choice or wanted.one_of is None):
            return None
        possible = np.all([starts[pool] for pool in chosen], axis=0)
        if choice:
            possible &= np.any([starts[card] for card in choice], axis=0)
        # A start that is granted sooner takes effect only then.
        possible[:ready_in] &= possible[ready_in]
        if not possible.any():
            return None
        start = int(possible.argmax())
        choice = choice if wanted.in_order else sorted(choice, key=self._preference)
        chosen += [card for card in choice if starts[card][start]][:1]
        kinds = frozenset(pool.kind for pool in chosen if pool in alone)
        return Fit(
            start, {p: needs[p] for p in chosen}, {p: profiles[p] for p in chosen}, kinds, credit
        )

    def cards_in_question(self, ticket: Ticket) -> tuple[Pool, ...]:
        """Those by which it was last found to fit, or not to."""
        wanted = self._wishes.get(ticket, _NO_CARD)
        if wanted.one_of or len(wanted.all_of) <= ticket.demand.card_count:
            return wanted.cards
        # Some of them are not Ray's to give, and any one may be what it waits for.
        shortest = max(
            wanted.all_of, key=lambda c: self.need(ticket, c).expected - self._unreserved(c)
        )
        return (shortest,)

    def _unreserved(self, pool: Pool) -> int:
        return self.timelines[pool].unreserved

    def _preference(self, card: Pool) -> tuple[bool, int]:
        return bool(card.neighbours or card.rebound), -self.timelines[card].unreserved

    def book(self, fit: Fit, ready_in: int = 0) -> None:
        for pool, profile in fit.profiles.items():
            delayed = profile.delayed(ready_in - fit.start)
            self.timelines[pool].take(delayed, fit.start, fit.credit.get(pool, 0))
