"""Why a trial starts or waits: the bytes that it needs, and who holds them."""

from collections.abc import Iterator

from tune_headroom.core.decisions import Decision
from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.pool import Pool
from tune_headroom.core.schedule import Fit, Schedule
from tune_headroom.core.state import Node, Ticket
from tune_headroom.units import MiB, format_bytes

_MOST_NAMED = 3


def why_admitted(ticket: Ticket, fit: Fit, schedule: Schedule) -> Iterator[Decision]:
    for pool, need in fit.forecasts.items():
        free = max(schedule.timelines[pool].unreserved + fit.credit.get(pool, 0), 0)
        reason = f"{format_bytes(need.expected)} reserved, of {format_bytes(free)} unreserved"
        if pool.kind in fit.alone:
            reason = "it runs alone, after failing for memory"
        yield Decision("admit", ticket.trial, reason, need.expected, pool.id)


def why_waiting(
    ticket: Ticket, node: Node, cards: tuple[Pool, ...], schedule: Schedule, knowledge: Knowledge
) -> Decision:
    def need(pool: Pool) -> int:
        return (schedule.need_within(ticket, pool) or schedule.need(ticket, pool)).expected

    def shortfall(pool: Pool) -> float:
        return (need(pool) - schedule.timelines[pool].unreserved) / max(pool.capacity, 1)

    candidates = [node.host]
    if node.cards and knowledge.card_count(ticket):
        candidates.append(min(cards or node.cards.values(), key=shortfall))
    pool = max(candidates, key=shortfall)
    free = format_bytes(max(schedule.timelines[pool].unreserved, 0))
    unknown = knowledge.sizes[pool.kind].fitted(ticket) is None
    wants = "is of unknown size and wants" if unknown else "needs"
    reason = f"it {wants} {format_bytes(need(pool))} of {pool.reading.label}; {free} is unreserved"
    if holders := name_holders(node, pool):
        reason += f". {holders}"
    return Decision("wait", ticket.trial, reason, need(pool), pool.id)


def name_holders(node: Node, pool: Pool) -> str:
    parts = []
    running = [attempt for attempt in node.admitted if pool in attempt.pools]
    if running:
        total = sum(max(node.used_by(a.worker, pool), a.expected(pool.kind)) for a in running)
        who = f"{len(running)} running trials" if running[1:] else running[0].ticket.trial
        parts.append(f"{who}: {format_bytes(total)}")
    if idle := sum(node.used_by(worker, pool) for worker in node.idle):
        parts.append(f"actors kept for reuse: {format_bytes(idle)}")
    if guests := sum(node.used_by(worker, pool) for worker in node.guests):
        parts.append(f"bundles of other nodes' trials: {format_bytes(guests)}")
    leftovers = sorted(node.leftovers(pool).items(), key=lambda item: -item[1])
    for worker, count in leftovers[:_MOST_NAMED]:
        trial, _ = node.ended.get(worker, ("a trial", 0.0))
        parts.append(f"what {trial} left behind: {format_bytes(count)}")
    outsiders = [
        holder
        for holder in pool.reading.outsiders
        if pool.usable() + pool.reserve != pool.reading.cap
        and (holder in pool.neighbours or holder.recent_peak > holder.used + 32 * MiB)
    ]
    for holder in sorted(outsiders, key=lambda holder: -holder.recent_peak)[:_MOST_NAMED]:
        lately = holder.recent_peak > 1.1 * holder.used
        peak = f", lately {format_bytes(holder.recent_peak)}" if lately else ""
        parts.append(f"{holder}: {format_bytes(holder.used)}{peak}")
    if pool.reading.promised:
        parts.append(f"promised to another sweep: {format_bytes(pool.reading.promised)}")
    if pool.crowded and not outsiders and not pool.reading.promised:
        parts.append(f"no visible process: {format_bytes(pool.capacity - pool.room)}")
    return "Held by " + "; ".join(parts) if parts else ""
