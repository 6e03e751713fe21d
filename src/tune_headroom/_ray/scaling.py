"""Lets an autoscaler see the trials that wait, and take back the nodes that stand idle.

Ray is only asked for trials that have a slot and memory, on one node. So demand is shown by
placeholder groups, whose labels rule out today's nodes and which are dropped as a node joins.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from tune_headroom._ray import cluster
from tune_headroom._ray.experiment import Experiment
from tune_headroom._ray.fleet import Fleet
from tune_headroom._ray.request import Request
from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.events import NodeResting
from tune_headroom.core.pool import LARGER
from tune_headroom.core.state import Node, Ticket, covers
from tune_headroom.probes.autoscaler import NodeType, node_types
from tune_headroom.runtime import Runtime

_FEWEST_SHOWN = 16
_WAITED_S = 2.0
_STUCK_S = 10.0
_AGENT_STARTS_WITHIN_S = 30.0
_IDLE_S = 10.0
_LARGER = 1.1
_TRIES = 3
"""The head may lack our package for good, or fail to answer just once."""


class Autoscaler:
    """What is known of the cluster's autoscaler."""

    def __init__(self) -> None:
        self.present: bool | None = None
        self.types: list[NodeType] | None = None
        """None where the autoscaler does not show them, as on KubeRay."""
        self._answer: Any = None
        self._failures = 0

    def find(self) -> None:
        """Never waits, so call it until `present` is known."""
        if self.present is not None:
            return
        try:
            if cluster.is_embedded():
                self._learn([])
            elif self._answer is None:
                self._ask_head()
            elif ray.wait([self._answer], timeout=0)[0]:
                self._learn(ray.get(self._answer))
        except (RayError, OSError):
            self._answer, self._failures = None, self._failures + 1
            if self._failures >= _TRIES:
                self._learn(None)

    def _ask_head(self) -> None:
        context = ray.get_runtime_context()
        nodes = cluster.alive_nodes()
        head = next((n for n in nodes if "node:__internal_head__" in nodes[n]["Resources"]), None)
        if head is None or head == context.get_node_id():
            self._learn(node_types(context.gcs_address))
        else:
            self._answer = cluster.run_on(head, node_types, context.gcs_address)

    def _learn(self, types: list[NodeType] | None) -> None:
        self.present = cluster.has_heard_from_autoscaler() if types is None else bool(types)
        self.types = types if types and all(kind.resources for kind in types) else None

    def could_serve(self, request: Request) -> bool:
        """False only if it is sure that no node for this request can be added."""
        if self.types is None:
            return self.present is not False
        return any(covers(kind.resources, b) for kind in self.types for b in request.bundles)


class Scaling:
    def __init__(
        self, runtime: Runtime, fleet: Fleet, experiment: Experiment, rule: PoolRule
    ) -> None:
        self.autoscaler = Autoscaler()
        self.larger_host = 0
        """The capacity of a node that could yet be added, if that is more than any has now."""
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._fleet = fleet
        self._experiment = experiment
        self._rule = rule
        self._shown: dict[str, list[PlacementGroup]] = {}
        self._nodes: set[str] = set()
        self._joined_at = -math.inf
        self._used_at: dict[str, float] = {}
        self._larger: NodeType | None = None

    def tend(self, now: float) -> None:
        self.autoscaler.find()
        if not self.autoscaler.present:
            return
        tickets = [self._ledger.tickets[trial] for trial in self._ledger.waiting()]
        queued = [ticket for ticket in tickets if ticket.attempt is None]
        self._look_ahead(queued)
        self._rest_idle_agents(queued, now)
        self._show(queued, now)

    # Larger nodes

    def _look_ahead(self, queued: list[Ticket]) -> None:
        """A type's `memory` is only compared with a node's: neither is the room that trials get."""
        ledger = self._ledger
        tickets = queued or [attempt.ticket for attempt in ledger.attempts()]
        if not tickets or not self._fleet.posts:
            return
        memory = max(post.resources.get("memory", 0) for post in self._fleet.posts.values())
        running = Counter(
            post.labels.get("ray.io/node-group") for post in self._fleet.posts.values()
        )
        larger = [
            kind
            for kind in self.autoscaler.types or ()
            if kind.resources.get("memory", 0) > _LARGER * memory
            and not running[kind.name]
            and covers(kind.resources, dict(tickets[0].demand.resources))
        ]
        self._larger = max(larger, key=lambda kind: kind.resources["memory"], default=None)
        self.larger_host = 0
        if self._larger is not None:
            size = int(self._larger.resources["memory"])
            self.larger_host = min(size, self._rule.limit_bytes(size) or size)

    def _need(self, ticket: Ticket) -> int:
        ledger = self._ledger
        fitted = None if ledger.cautious else ledger.knowledge.sizes["host"].fitted(ticket)
        return max(fitted.median if fitted else 0, ticket.record.floors.get("host", 0))

    def _could_hold(self, node: Node, ticket: Ticket) -> bool:
        """The machine tries even a trial that seems too large, where there is nowhere larger."""
        is_largest = self._ledger.largest()["host"] <= LARGER * node.host.capacity
        fits = is_largest or self._need(ticket) <= node.host.capacity - node.host.reserve
        return fits and node.could_run(ticket.demand)

    # Idle nodes

    def _rest_idle_agents(self, queued: list[Ticket], now: float) -> None:
        """Ray counts a node with any actor on it as busy."""
        ledger = self._ledger
        self._used_at = {node: self._used_at.get(node, now) for node in ledger.nodes}
        for node in ledger.nodes.values():
            wanted = node.attempts or node.idle or node.id == self._fleet.home
            if wanted or any(self._could_hold(node, ticket) for ticket in queued):
                self._used_at[node.id] = now
            resting = now - self._used_at[node.id] >= _IDLE_S
            self._fleet.set_resting(node.id, resting, now)
            if resting:
                self._runtime.handle(NodeResting(node.id))

    # Demand

    def _show(self, queued: list[Ticket], now: float) -> None:
        ledger, posts = self._ledger, self._fleet.posts
        nodes = {*posts}
        if nodes - self._nodes:
            self._joined_at = now
            self.close()
        self._nodes = nodes
        # A new node must take its share of the queue before the rest counts as demand again.
        if nodes - ledger.nodes.keys() and now - self._joined_at < _AGENT_STARTS_WITHIN_S:
            return
        attempts = list(ledger.attempts())
        unplaced = self._experiment.unplaced()
        waiting = [ticket for ticket in queued if now - ticket.queued_at >= _WAITED_S]
        # A trial at its gate has a node, so it only stands for one not yet drawn.
        more_to_come = self._experiment.undrawn > 0
        waiting += [
            attempt.ticket
            for attempt in attempts
            if ((more_to_come and not attempt.admitted) or attempt.ticket.trial in unplaced)
            and now - attempt.created_at >= _STUCK_S
        ]
        most = max(_FEWEST_SHOWN, len(attempts))
        # A searcher that learns is asked late, but would fill the user's cap if there were room.
        unfilled = (self._experiment.max_concurrent or 0) - len(ledger.tickets)
        waiting += waiting[-1:] * min(unfilled, self._experiment.undrawn, most)
        wanted: dict[str, list[Request]] = {}
        for ticket in waiting[:most]:
            if self.autoscaler.could_serve(request := self._placeholder(ticket)):
                wanted.setdefault(repr(request), []).append(request)
        if wanted and not cluster.autoscaler_reads_labels():
            fillers = self._fillers([requests[0] for requests in wanted.values()])
            wanted |= {repr(filler): [filler] for filler in fillers}
        for key in {*wanted, *self._shown}:
            groups, requests = self._shown.pop(key, []), wanted.get(key, [])
            while len(groups) > len(requests):
                remove_placement_group(groups.pop())
            if requests:
                self._shown[key] = groups + [_ask(request) for request in requests[len(groups) :]]

    def _placeholder(self, ticket: Ticket) -> Request:
        request = self._experiment.request(ticket.trial)
        bundles = [dict(bundle) for bundle in request.bundles]
        nodes = self._ledger.nodes.values()
        if self._larger and nodes and not any(self._could_hold(node, ticket) for node in nodes):
            largest = max(node.resources.get("memory", 0) for node in nodes)
            # In steps, or each new estimate would make for a new request.
            wanted = 2 ** math.ceil(math.log2(max(self._need(ticket), 1)))
            most = int(self._larger.resources["memory"] / _LARGER)
            bundles[0]["memory"] = max(min(wanted, most), int(_LARGER * largest))
        selectors = [dict(selector) for selector in request.selectors]
        if self._nodes:
            selectors[0].setdefault("ray.io/node-id", _none_of(self._nodes))
        return Request(bundles, request.headless, request.strategy, selectors)

    def _fillers(self, requests: list[Request]) -> list[Request]:
        """Demand for all that is free today, where an autoscaler would put the placeholders."""
        free = cluster.available()
        fillers = []
        for name in {min(request.bundles[0]) for request in requests if self._nodes}:
            if bundles := [{name: n} for has in free.values() if (n := _whole(has.get(name, 0)))]:
                selectors = [{"ray.io/node-id": _none_of(free)} for _ in bundles]
                fillers.append(Request(bundles, False, "STRICT_SPREAD", selectors))
        return fillers

    def close(self) -> None:
        shown, self._shown = self._shown, {}
        for groups in shown.values() if ray.is_initialized() else ():
            for group in groups:
                remove_placement_group(group)


def _none_of(nodes: Iterable[str]) -> str:
    return f"!in({','.join(sorted(nodes))})"


def _whole(amount: float) -> float:
    """Ray takes no fractions above one."""
    return amount if amount < 1 else math.floor(amount)


def _ask(request: Request) -> PlacementGroup:
    group: PlacementGroup = placement_group(
        request.bundles, request.strategy, bundle_label_selector=request.selectors
    )
    return group
