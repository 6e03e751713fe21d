"""Who runs in an experiment, who waits and why, as of its latest record."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tune_headroom.journal.history import ACTIVE, PENDING, History, Location
from tune_headroom.report import expected_end
from tune_headroom.report.table import one_line
from tune_headroom.units import format_bytes, format_seconds

_MOST_LISTED = 20
_MOST_NOTES = 3


def read(location: Location) -> dict[str, Any]:
    history, now = History.read(location), time.time()
    condition = history.condition(now)
    until = now if condition == "running" else history.last
    pools = [(pool, pool.samples[-1]) for pool in history.latest_pools]
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for pool, sample in pools:
        for trial_id, size in sample.trials.items():
            used[trial_id][pool.kind] += size
    counts = Counter(trial.state for trial in history.trials.values())
    order = (*ACTIVE, *PENDING, "too large", "crowded out", "not run")
    listed = [trial for trial in history.trials.values() if trial.state in order]
    return {
        "condition": condition,
        "description": expected_end.describe(history, now),
        "expected_end": expected_end.expected_end(history, now),
        "counts": dict(counts + Counter({"not started": history.undrawn})),
        "pools": [
            {
                "kind": pool.kind,
                "label": pool.label,
                "node": pool.node,
                "limit": sample.room,
                "source": pool.source_of(sample),
                "used": sample.ours,
                "peak": pool.fullest().peak,
                "outsiders": [
                    {"name": name, "pid": pid, "used": size} for name, pid, size in sample.outsiders
                ],
            }
            for pool, sample in pools
        ],
        "trials": [
            {
                "trial_id": trial.id,
                "name": trial.name,
                "state": trial.state,
                "for_s": round(max(until - trial.since, 0), 1),
                "reason": trial.reason,
                "used": dict(used[trial.id]),
            }
            for trial in sorted(listed, key=lambda trial: order.index(trial.state))
        ],
        "messages": [note.text for note in history.notes if note.time >= history.starts[-1]],
    }


def describe(facts: dict[str, Any]) -> str:
    return "\n".join(map(one_line, _lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    counts = ", ".join(f"{count} {state}" for state, count in facts["counts"].items())
    yield f"sweep: {facts['description']}"
    yield f"trials: {counts or 'none yet'}"
    for pool in facts["pools"]:
        used, limit, peak = (format_bytes(pool[name]) for name in ("used", "limit", "peak"))
        where = f"{pool['label']} on {pool['node']}"
        yield f"{where}: {used} of {limit}, peak {peak}; limit set by {pool['source']}"
        for holder in pool["outsiders"]:
            yield f"  {holder['name']}, outside the sweep: {format_bytes(holder['used'])}"
    if facts["trials"]:
        yield ""
    for trial in facts["trials"][:_MOST_LISTED]:
        sizes = [f"{kind} {format_bytes(size)}" for kind, size in trial["used"].items()]
        # Why it was let in or let go is in its story, and its figures no longer hold.
        reason = "" if trial["state"] == "running" else trial["reason"]
        detail = "; ".join(filter(None, [*sizes, reason]))
        age = format_seconds(trial["for_s"])
        yield f"{trial['state']:<10}{age:>7}  {trial['name']}  {detail}".rstrip()
    if unlisted := len(facts["trials"][_MOST_LISTED:]):
        yield f"and {unlisted} more, which --json lists"
    yield from (f"message: {text}" for text in facts["messages"][-_MOST_NOTES:])
