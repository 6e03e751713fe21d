"""Why a trial starts or waits, in the figures of the schedule that decided it."""

from collections.abc import Iterator
from typing import NamedTuple

from tune_headroom.core.decisions import Decision
from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.pool import Pool
from tune_headroom.core.schedule import Fit, Schedule
from tune_headroom.core.state import Node, State, Ticket
from tune_headroom.units import MiB, format_apart, format_bytes

_MOST_NAMED = 3


class _Pinch(NamedTuple):
    """Where a trial that started now would be shortest of one pool."""

    pool: Pool
    expected: int
    need: int
    unreserved: int
    later: bool = False
    """It would have enough at first."""

    @property
    def shortfall(self) -> float:
        return (self.need - self.unreserved) / max(self.pool.capacity, 1)


def why_admitted(ticket: Ticket, fit: Fit, schedule: Schedule) -> Iterator[Decision]:
    for pool, need in fit.forecasts.items():
        free = schedule.timelines[pool].free[0] + fit.credit.get(pool, 0)
        first, peak = format_bytes(fit.profiles[pool].usual[0]), format_bytes(need.expected)
        reason = f"{first} of {pool.reading.label} reserved, of {format_bytes(free)} unreserved"
        if pool.kind in fit.alone:
            reason = "it runs alone, after failing for memory"
        elif peak != first:
            reason += f"; its peak of {peak} is due later"
        yield Decision("admit", ticket.trial, reason, need.expected, pool.id)


def why_waiting(
    ticket: Ticket, node: Node, cards: tuple[Pool, ...], schedule: Schedule, knowledge: Knowledge
) -> Decision:
    pinches = [_pinch(ticket, node, node.host, schedule)]
    if count := knowledge.card_count(ticket):
        on_cards = [_pinch(ticket, node, card, schedule) for card in cards or node.cards.values()]
        pinches += sorted(on_cards, key=lambda pinch: pinch.shortfall)[:count]
    pool, expected, need, unreserved, later = max(pinches, key=lambda pinch: pinch.shortfall)
    label = pool.reading.label
    if need <= unreserved:
        reason, reserved = _other_cause(ticket, node, schedule), 0
    else:
        wanted, left = format_apart(need, max(unreserved, 0))
        if need > pool.capacity:
            wanted = f"all {format_bytes(max(pool.capacity, 0))}"
        if knowledge.sizes[pool.kind].fitted(ticket) is None:
            verb = "is of unknown size and wants"
        else:
            verb = "may need" if need > min(expected, pool.capacity) else "needs"
        reason = f"it {verb} {wanted} of {label}{' later on' * later}; {left} is unreserved"
        reason += " by then" * later
        taken = schedule.timelines[pool].usable - max(unreserved, 0)
        reserved = 0 if later else taken - pool.reading.ours
    if holders := "; ".join(_holders(node, pool, reserved)):
        reason += f". Held by {holders}"
    return Decision("wait", ticket.trial, reason, expected, pool.id)


def why_no_new_actor(ticket: Ticket, fit: Fit, schedule: Schedule) -> Decision | None:
    """Where actors are reused, trials that end meanwhile leave it no room: their actors run on."""
    for pool, profile in fit.profiles.items():
        if kept := schedule.changing_hands(pool):
            figures = schedule.timelines[pool].figures(profile.delayed(schedule.startup), -kept)
            need, left = (each[schedule.startup :] for each in figures)
            if need[column := (need - left).argmax()] > left[column]:
                wanted, rest = format_apart(int(need[column]), max(int(left[column]), 0))
                reason = (
                    f"it may need {wanted} of {pool.reading.label} in a new actor; {rest} is "
                    "unreserved by then, beside actors that will soon be free for it"
                )
                return Decision("wait", ticket.trial, reason, fit.forecasts[pool].expected, pool.id)
    return None


def _pinch(ticket: Ticket, node: Node, pool: Pool, schedule: Schedule) -> _Pinch:
    line = schedule.timelines[pool]
    own = (attempt for attempt in node.attempts.values() if attempt.ticket is ticket)
    credit = sum(schedule.holding(attempt, pool) for attempt in own)
    if (need := schedule.need_within(ticket, pool)) is None:
        expected = schedule.need(ticket, pool).expected
        return _Pinch(pool, expected, expected, min(line.unreserved + credit, line.usable))
    profile = schedule.profile(pool, need)
    needs, left = line.figures(profile, credit)
    column = int((needs > left).argmax())
    return _Pinch(pool, need.expected, int(needs[column]), int(left[column]), column > 0)


def _other_cause(ticket: Ticket, node: Node, schedule: Schedule) -> str:
    """Of a wait for which there are bytes enough."""
    others = [attempt for attempt in node.attempts.values() if attempt.ticket is not ticket]
    for other in others:
        if other.state is State.HELD:
            return f"no trial starts while {other.ticket.trial} is held"
        if other.waits_on_card:
            return f"no trial joins {other.ticket.trial} on its card while that one waits there"
        if other.alone:
            return f"{other.ticket.trial} runs alone, after failing for memory"
    for card in node.cards.values():
        if most := node.is_saturated(card) and card.reading.most_trials:
            return f"{card.reading.label} gets no more done with more than {most} at once"
    if ticket.record.alone:
        return "it is to run alone, after failing for memory"
    if any(schedule.need_within(ticket, pool) is None for pool in node.pools):
        return "it would fill all the room that there is now, and more is to come"
    if schedule.releasing:
        return "trials that have ended are still giving their memory back"
    if node.host.rebound and node.admitted:
        return "another program may want its memory back, and only one trial runs in that gap"
    if node.idle:
        return "an idle actor has to make way for it"
    return "the trials ahead of it have yet to start, or to give back their share of a card"


def _holders(node: Node, pool: Pool, reserved: int) -> Iterator[str]:
    """What each holds now. `reserved` is what the sweep has set aside beyond that."""
    if running := [attempt for attempt in node.admitted if pool in attempt.pools]:
        who = f"{len(running)} running trials" if running[1:] else running[0].ticket.trial
        held = format_bytes(sum(node.used_by(attempt.worker, pool) for attempt in running))
        more = f", and {format_bytes(reserved)} reserved to grow into" if reserved >= MiB else ""
        yield f"{who}: {held}{more}"
    if idle := sum(node.used_by(worker, pool) for worker in node.idle):
        yield f"actors kept for reuse: {format_bytes(idle)}"
    if guests := sum(node.used_by(worker, pool) for worker in node.guests):
        yield f"bundles of other nodes' trials: {format_bytes(guests)}"
    leftovers = sorted(node.leftovers(pool).items(), key=lambda item: -item[1])
    for worker, count in leftovers[:_MOST_NAMED]:
        trial, _ = node.ended.get(worker, ("a trial", 0.0))
        yield f"what {trial} left behind: {format_bytes(count)}"
    # Under the user's own limit, what others hold or are promised takes nothing from the sweep.
    if pool.usable() + pool.reserve != pool.reading.cap:
        yield from _outside(pool)


def _outside(pool: Pool) -> Iterator[str]:
    outsiders = [
        holder
        for holder in pool.reading.outsiders
        if holder in pool.neighbours or holder.recent_peak > holder.used + 32 * MiB
    ]
    for holder in sorted(outsiders, key=lambda holder: -holder.recent_peak)[:_MOST_NAMED]:
        lately = holder.recent_peak > 1.1 * holder.used
        peak = f", lately {format_bytes(holder.recent_peak)}" if lately else ""
        yield f"{holder}: {format_bytes(holder.used)}{peak}"
    if pool.reading.promised:
        yield f"promised to another sweep: {format_bytes(pool.reading.promised)}"
    elif pool.crowded and not outsiders:
        yield f"no visible process: {format_bytes(pool.capacity - pool.room)}"
