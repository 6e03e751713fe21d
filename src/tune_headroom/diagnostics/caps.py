"""Says when a setting of the user's, and not memory, limits how many trials run."""

import math
from collections.abc import Callable

from tune_headroom.core.ledger import Ledger
from tune_headroom.core.state import Attempt, Node
from tune_headroom.units import format_bytes

_ENOUGH_TRIALS = 3
_WORTHWHILE_GAIN = 2


def on_caps(
    ledger: Ledger,
    *,
    max_concurrent: int | None,
    to_come: float,
    cpus_used: Callable[[Attempt], float | None],
) -> str | None:
    """Silent unless that one setting, changed, would let twice as many run, with work for them."""
    running = [attempt for attempt in ledger.attempts() if attempt.course.began]
    sizes = ledger.knowledge.sizes["host"]
    if not running or ledger.blocked or sizes.growth.completed < _ENOUGH_TRIALS:
        return None
    demand = running[0].ticket.demand
    if to_come < len(running) or any(attempt.ticket.demand != demand for attempt in running):
        return None
    asked = dict(demand.resources)
    nodes = [node for node in ledger.nodes.values() if node.could_run(demand)]
    peak = max(sizes.typical or 0, *(attempt.expected("host") for attempt in running), 1)
    fitting = sum(_fitting(ledger, node, peak, on_cards=bool(demand.gpus)) for node in nodes)
    allowed = {
        name: sum(int(node.resources[name] / amount + 1e-6) for node in nodes)
        for name, amount in asked.items()
        if amount
    }
    if max_concurrent is not None:
        allowed["max_concurrent"] = max_concurrent
    cap = min(allowed, key=allowed.__getitem__)
    possible = min([fitting, *(most for name, most in allowed.items() if name != cap)])
    if len(running) < allowed[cap] or possible < _WORTHWHILE_GAIN * allowed[cap]:
        return None
    used = [count for attempt in running if (count := cpus_used(attempt)) is not None]
    if any(used) and all(node.cores for node in nodes):
        # Ray may have been told of more CPUs than there are cores.
        possible = min(possible, int(sum(n.cores or 0 for n in nodes) * len(used) / sum(used)))
    if possible < _WORTHWHILE_GAIN * allowed[cap]:
        return None

    but = f"lets {allowed[cap]} run at once, but {fitting} trials of {format_bytes(peak)} fit"
    if cap == "max_concurrent":
        return (
            f"max_concurrent={max_concurrent} {but} in memory. If it is there to save memory, "
            f"raise it to {possible} or drop it: bytes still decide which trials run."
        )
    if cap == "memory":
        return (
            f'{{"memory": {format_bytes(asked[cap])}}} {but} in memory. Drop it from the '
            "trial's resources: each trial is admitted by the bytes that it really needs."
        )
    if cap == "CPU" and asked[cap] > 1:
        enough = max(math.ceil(1.25 * max(used, default=asked[cap])), 1)
        if _WORTHWHILE_GAIN * enough <= asked[cap]:
            return (
                f'{{"cpu": {asked[cap]:g}}} {but} in memory, and none uses more than '
                f'{max(used):.1f} CPUs. Ask for {{"cpu": {enough}}}.'
            )
    return None


def _fitting(ledger: Ledger, node: Node, peak: int, *, on_cards: bool) -> int:
    fitting = node.host.usable() // peak
    on_card = ledger.knowledge.sizes["gpu"].typical
    if on_cards and on_card and node.cards:
        return min(fitting, sum(card.usable() // on_card for card in node.cards.values()))
    return fitting
