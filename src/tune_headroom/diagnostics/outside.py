"""Names what takes from the sweep and is neither its driver nor a running trial."""

from collections import Counter, defaultdict, deque

from tune_headroom._ray import cluster
from tune_headroom._ray.fleet import total
from tune_headroom.core.ledger import Ledger
from tune_headroom.core.state import Attempt, Node
from tune_headroom.diagnostics.driver_size import Course, worth_saying
from tune_headroom.diagnostics.shortage import amounts
from tune_headroom.forkserver.folders import WORKER_VARIABLE
from tune_headroom.probes.outsiders import MOST_REPORTED
from tune_headroom.units import format_bytes

_ACTOR = "ray::"
_COUNT_EVERY_S = 5.0
_GONE_WITHIN_S = 5.0
"""Ray removes a placement group soon after the actor that made it has ended."""
_KEPT_ENDS = 256


class Growth:
    """Of what else holds one node's host memory, by name."""

    def __init__(self) -> None:
        self._courses: dict[str, Course] = defaultdict(Course)
        self._actors: Counter[str] = Counter()
        self._counted_at = -_COUNT_EVERY_S

    def look(self, node: Node, now: float) -> str | None:
        sizes: dict[str, list[int]] = defaultdict(list)
        for holder in node.host.others:
            if not holder.is_sweep:
                is_actor = holder.name.startswith(_ACTOR)
                sizes[holder.name.partition(".")[0] if is_actor else holder.name] += [holder.used]
        # A node reports only its largest processes, and leaked actors are many and small.
        is_cut = len(node.host.reading.outsiders) >= MOST_REPORTED
        several = any(name.startswith(_ACTOR) and used[1:] for name, used in sizes.items())
        if is_cut and several and now - self._counted_at >= _COUNT_EVERY_S:
            self._counted_at, self._actors = now, cluster.count_actors(node.id)
        self._courses = defaultdict(Course, {name: self._courses[name] for name in sizes})
        for name, used in sizes.items():
            count = max(len(used), self._actors[name.removeprefix(_ACTOR)] * is_cut)
            course = self._courses[name]
            course.note(sum(used) + (count - len(used)) * min(used))
            if course.growth >= worth_saying(node.host.capacity) and course.is_news():
                return _describe(name, count, course)
        return None


def _describe(name: str, count: int, course: Course) -> str:
    who, remedy = name + f" ({count} processes)" * (count > 1), ""
    if name.startswith(_ACTOR):
        who = f"Ray actors or tasks named {name.removeprefix(_ACTOR)}, of which there are {count},"
        remedy = " If a callback or the script starts them, end each with ray.kill() after use."
    return (
        f"something outside the trials and the driver keeps growing: {who} went from "
        f"{format_bytes(course.least)} to {format_bytes(course.now)}, which trials cannot use."
        f"{remedy}"
    )


class LeftGroups:
    """Placement groups that outlive the trials that made them. Times are the wall clock's."""

    def __init__(self, ledger: Ledger, sweep: str) -> None:
        self.found: list[str] = []
        self._ledger = ledger
        self._sweep = sweep
        self._ends: deque[tuple[float, int, str]] = deque(maxlen=_KEPT_ENDS)
        self._looked_at = 0.0

    def ended(self, attempt: Attempt, name: str, now: float) -> None:
        self._ends.append((now, attempt.worker, name))

    def look(self, now: float) -> None:
        """Ray lists every group that there has ever been, so the older it is the rarer."""
        settled = [end for end in self._ends if end[0] < now - _GONE_WITHIN_S]
        interval = self._ledger.last_lease / 20
        unseen = settled and settled[-1][0] > self._looked_at - _GONE_WITHIN_S
        if not (unseen or self.found) or now - self._looked_at < interval:
            return
        self._looked_at, self.found = now, []
        for group in cluster.groups_of_actors():
            tag = group.environment.get(WORKER_VARIABLE)
            makers = [
                name
                for ended_at, worker, name in settled
                if tag == f"{self._sweep}/{worker}" and group.made_at < ended_at
            ]
            held = amounts(total(list(group.holding.by_node.values())))
            self.found += [
                f"{maker} left {group.holding.who} behind, with {held}" for maker in makers[:1]
            ]
