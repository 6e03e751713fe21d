"""What a sweep came to, and what it was worth. The terminal and the report give the same lines."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator

from tune_headroom.journal.history import History, PoolHistory
from tune_headroom.report import next_time, replay
from tune_headroom.units import count, format_apart, format_seconds

_ORDER = ("complete", "stopped early", "error", "too large", "crowded out", "not run")
_BRIEF_S = 0.1
"""A trial on a card spends so long just asking, with all the room that it wants."""


def summarise(history: History) -> list[str]:
    """At most five lines."""
    lines = [f"{_outcomes(history)}."]
    if any(trial.attempts for trial in history.trials.values()):
        lines.append(" ".join([_concurrency(history), *_peaks(history)]))
        lines.append(_costs(history) if history.enforced else _if_enforced(history))
    if replay.that_ran(history) and history.latest_pools:
        lines.append(_under_a_cap(history))
    if request := next_time.line(history):
        lines.append(f"Next time: {request}")
    return lines


def _outcomes(history: History) -> str:
    states = Counter(dict.fromkeys(_ORDER, 0))
    states.update(trial.state for trial in history.trials.values())
    states["ended before tune-headroom was added"] = history.ended_earlier
    states["not started"] = history.undrawn
    told = {"error": "failed"}
    counts = ", ".join(f"{n} {told.get(state, state)}" for state, n in states.items() if n)
    runs = f" over {len(history.starts)} runs" if history.starts[1:] else ""
    took = f"{count(states.total(), 'trial')} in {format_seconds(history.seconds)}{runs}"
    return f"{took}: {counts}" if counts else took


def _concurrency(history: History) -> str:
    periods = replay.at_work(history)
    most = max((trials for _, trials in periods), default=0)
    mean = sum(itertools.starmap(operator.mul, periods)) / max(history.seconds, 1e-3)
    return f"{mean:.1f} ran at once on average, and {max(most, 1)} at most."


def _fill(pool: PoolHistory) -> float:
    return pool.fullest().peak / max(pool.fullest().room, 1)


def _peaks(history: History) -> Iterator[str]:
    for kind in ("host", "gpu"):
        pools = [pool for pool in history.pools if pool.kind == kind]
        # A brief trial's peak can fall between two samples.
        most = max(trial.peaks.get(kind, 0) for trial in history.trials.values())
        if pools and most:
            pool = max(pools, key=_fill)
            peak, room = max(pool.fullest().peak, most * (len(pools) == 1)), pool.fullest().room
            link = " of" if room == pool.samples[0].room else ", with room for"
            link = ", over its limit of" if peak > room else link
            yield f"Peak of {pool.label}: {f'{link} '.join(format_apart(peak, max(room, 0)))}."


def _costs(history: History) -> str:
    trials = history.trials.values()
    worked = sum(attempt.worked for trial in trials for attempt in trial.attempts)

    def amount(seconds: float) -> str:
        return f"{format_seconds(seconds)} ({seconds / worked:.1%})"

    held = [seconds for trial in trials if (seconds := trial.held(history.last)) >= _BRIEF_S]
    holds = f"{len(held)} held for {amount(sum(held))} in all" if held else "none was held"
    repeats = "no work was repeated"
    if again := sum(trial.reruns > 0 for trial in trials):
        lost = sum(trial.repeated for trial in trials)
        cost = f"up to {amount(lost)} of work" if lost else "no work"
        repeats = f"{again} ran again, which repeated {cost}"
    elif history.starts[1:]:
        repeats += ", except by a restore"
    waited = sum(trial.count("wait") > 0 for trial in trials)
    return f"{waited or 'None'} waited for memory; {holds}; {repeats}."


def _if_enforced(history: History) -> str:
    trials = [trial for trial in history.trials.values() if trial.attempts]
    failures = [a.ended for trial in trials for a in trial.attempts if a.out_of_memory]
    passed = [(s.time, pool) for pool in history.pools for s in pool.samples if s.peak > s.room]
    if not (failures or passed):
        return "Observing only. No limit was passed, so enforcing had nothing to prevent."
    if passed:
        first, pool = min(passed, key=lambda item: item[0])
        what = f"The limit on {pool.label} was passed"
    else:
        first, what = min(failures), "A trial ran out of memory"
        pool = max(history.pools, key=_fill)
    rooms = [other.usual_room for other in history.latest_pools if other.kind == pool.kind]
    sizes = [(sum(a.worked for a in t.attempts), t.peaks.get(pool.kind, 0)) for t in trials]
    fitting = [(seconds, size) for seconds, size in sizes if size <= pool.fullest().room]
    slots = replay.all_slots(history)
    ends = replay.ends_in_order(fitting, slots), replay.ends_in_order(fitting, slots, sum(rooms))
    changes = {
        "made about {} wait": sum(map(operator.lt, *ends)),
        "stopped {} as too large": len(sizes) - len(fitting),
        "saved {} that ran out of memory": len(failures),
    }
    done = ", and ".join(text.format(count(n, "trial")) for text, n in changes.items() if n)
    when = format_seconds(first - history.began)
    return f"Observing only. {what} after {when}. Enforcing would have {done or 'held a trial'}."


def _under_a_cap(history: History) -> str:
    cap, trials = replay.safe_cap(history), replay.that_ran(history)
    seconds = replay.seconds_under(history, cap)
    # Fewer trials on a card may each run faster, by an amount that is not recorded.
    cards = [pool for pool in history.pools if pool.kind == "gpu" and pool.most_at_once]
    on_cards = sum(card.most_at_once for card in cards if not card.useful)
    about = "at most about" if cap < on_cards else "about"
    took = f"{about} {format_seconds(seconds)}"
    if any(trial.refused_at for trial in history.trials.values()):
        took += ", without the trials that were too large"
    elif history.ended:
        took += f", {seconds / max(history.seconds, 1e-3):.1f} times as long"
    if cap >= min(len(trials), replay.all_slots(history)):
        return f"Estimate: no cap was needed, and stock Tune would take {took}."
    # Stock trials keep their allocators' caches, which are no part of the recorded sizes.
    safe = "safe but for GPU caches" if cards and cap > len(cards) else "safe"
    return f"Estimate: a fixed cap of {cap} would have been {safe}, and would take {took}."
