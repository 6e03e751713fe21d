"""What to ask for the next time that a sweep runs."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence

from tune_headroom.estimate import sharing
from tune_headroom.journal.history import FINISHED, History, PoolHistory, TrialHistory
from tune_headroom.report import replay
from tune_headroom.units import GiB, format_bytes

_MARGIN = 1.1
"""Ray kills at 95% of a container's limit, and the default reserve is 5% more."""


def measured(history: History, kind: str) -> list[TrialHistory]:
    """The trials that ran until they, or Tune, chose to stop."""
    return [
        trial
        for trial in history.trials.values()
        if trial.state in FINISHED and trial.peaks.get(kind)
    ]


def line(history: History) -> str | None:
    """What to paste. The memory is for one node, with Ray and the driver."""
    if not (trials := measured(history, "host")) or not (host := _fullest(history, "host")):
        return None
    refused = (trial.refused_at.get("host", 0) for trial in history.trials.values())
    size = max(_for_trials(history, host, trials), *refused) + host.overhead
    gib = math.ceil(size * _MARGIN / GiB)
    parts = [f"Slurm --mem={gib}G", f"pod memory: {gib}Gi"]
    if trials[0].bundles == 1:
        resources = {
            name.lower() if name in ("CPU", "GPU") else name: int(n) if n == int(n) else n
            for name, n in _resources(history, host, trials[0]).items()
        }
        parts.insert(0, f"tune.with_resources(trainable, {json.dumps(resources)})")
    return "; ".join(parts)


def advise(history: History, kind: str) -> Iterator[str]:
    """The sizes behind that line, for the trials alone."""
    pool, trials = _fullest(history, kind), measured(history, kind)
    place = "node" if kind == "host" else "card"
    refused = [t.refused_at[kind] for t in history.trials.values() if kind in t.refused_at]
    if refused and pool:
        yield (
            f"Too large: {len(refused)}. To run them, ask for more than "
            f"{format_bytes(max(*refused, pool.fullest().room))} on one {place}."
        )
    if not pool or not trials:
        return
    peaks = [trial.peaks[kind] for trial in trials]
    yield (
        f"{format_bytes(max(peaks) * _MARGIN)} per {place} runs every trial that was measured, the "
        f"largest alone. It peaked at {format_bytes(max(peaks))}, and the median trial at "
        f"{format_bytes(statistics.median(peaks))}."
    )
    if kind == "host":
        yield (
            f"{format_bytes(_for_trials(history, pool, trials) * _MARGIN)} per node runs "
            f"{_at_once(history, pool, trials[0])} at once, the most that its cores and cards "
            f"could use. This sweep had {format_bytes(pool.fullest().room)}."
        )


def _fullest(history: History, kind: str) -> PoolHistory | None:
    pools = (pool for pool in history.pools if pool.kind == kind)
    return max(pools, key=lambda pool: pool.fullest().peak, default=None)


def _by_cores(history: History, host: PoolHistory) -> float:
    """How many trials keep the node's real cores busy. Ray may have been told of more."""
    each = statistics.fmean([replay.work_of(t).cores for t in replay.that_ran(history)] or [0])
    return math.ceil(0.95 * host.cores / each) if each else math.inf


def _resources(history: History, host: PoolHistory, trial: TrialHistory) -> dict[str, float]:
    """Without `memory`, which only keeps trials out."""
    asked = {name: amount for name, amount in trial.resources.items() if name != "memory"}
    card, peaks = _fullest(history, "gpu"), [t.peaks["gpu"] for t in measured(history, "gpu")]
    # As under Ray Train, a trial that asks for no card may leave it to workers that do.
    is_its_own = asked.get("GPU") or any(note.action == "cards-unasked" for note in history.notes)
    if card is None or not peaks or not is_its_own or asked.get("GPU", 0) > 1:
        return asked
    cards, most = host.resources.get("GPU") or 1, card.most_at_once
    bounds = [_by_cores(history, host) / cards, card.useful or math.inf]
    if cpus := asked.get("CPU"):
        bounds.append(host.resources.get("CPU", 0) / cpus / cards)
    allowed = int(1 / asked["GPU"] + 1e-6) if asked.get("GPU") else max(most, 1)
    fitting = card.usual_room / statistics.fmean(peaks)
    # Only a fraction that kept trials out is lowered.
    bounds.append(max(fitting, allowed) if most >= allowed else allowed)
    return asked | {"GPU": sharing.fraction_for(sharing.worth_trying(allowed, *bounds))}


def _at_once(history: History, host: PoolHistory, trial: TrialHistory) -> int:
    slots = replay.slots(host, _resources(history, host, trial))
    bounds = [slots, _by_cores(history, host), len(history.trials) + history.undrawn]
    if (card := _fullest(history, "gpu")) and (on_card := measured(history, "gpu")):
        fitting = card.usual_room / statistics.fmean(t.peaks["gpu"] for t in on_card)
        bounds.append(math.ceil(fitting) * (host.resources.get("GPU") or 1))
    return max(int(min(bounds)), 1)


def _for_trials(history: History, host: PoolHistory, trials: Sequence[TrialHistory]) -> float:
    """What so many trials drawn at random seldom exceed: two deviations above their mean."""
    count = _at_once(history, host, trials[0])
    peaks = sorted(trial.peaks["host"] for trial in trials)
    likely = count * statistics.fmean(peaks) + 2 * math.sqrt(count) * statistics.pstdev(peaks)
    largest = sum(peaks[-count:]) + peaks[-1] * max(count - len(peaks), 0)
    return min(max(likely, peaks[-1]), largest)
