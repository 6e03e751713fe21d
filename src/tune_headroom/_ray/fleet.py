"""The agents: one on each node that can run trials, replaced when it dies."""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_headroom._ray import cluster
from tune_headroom._ray.request import Request
from tune_headroom.core.readings import NodeReading, Orders
from tune_headroom.core.state import Demand, covers
from tune_headroom.errors import HeadroomError
from tune_headroom.faults import describe
from tune_headroom.node.agent import HeadroomAgent, NodeSetup
from tune_headroom.node.platform import Brief, preview
from tune_headroom.probes.host import HostProbe, RayMonitor
from tune_headroom.units import MiB

_LIST_NODES_EVERY_S = 2.0
_RESTART_AFTER_S = 0.5
_BUSY_SYNC_S = 0.03
_CALM_SYNC_S = 0.25
_STILL_SYNC_S = 0.5
_STILL_AFTER_S = 2.0
_STIR = 32 * MiB
_MOST_SYNCS_PER_S = 200
_WAIT_FOR_AGENT_S = 2.0

_RemoteAgent: Any = ray.remote(num_cpus=0)(HeadroomAgent)


@dataclass
class Post:
    """One node, and our agent there."""

    node: str
    name: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    agent: Any = None
    reply: Any = None
    sent_at: float = 0.0
    heard_at: float = field(default_factory=time.monotonic)
    failed_at: float = 0.0
    resting: bool = False
    """It has no agent for now, so that an autoscaler can take it back."""
    gist: object = None
    stirred_at: float = 0.0
    """When the gist of its readings last changed."""
    setup: NodeSetup = field(default_factory=NodeSetup)
    setup_reply: Any = None


class Fleet:
    def __init__(
        self,
        brief: Brief,
        system_config: Mapping[str, object],
        tell_once: Callable[[str, str], None],
    ) -> None:
        self._tell_once = tell_once
        self.posts: dict[str, Post] = {}
        self.sweep = brief.sweep
        self._brief = brief
        self.system_config = system_config
        self.home = ray.get_runtime_context().get_node_id()
        self._bundles: list[dict[str, float]] = []
        self._listed_at = -_LIST_NODES_EVERY_S

    def follow_nodes(self, now: float) -> list[str]:
        """Gives the nodes that have gone."""
        if now - self._listed_at < _LIST_NODES_EVERY_S:
            return []
        self._listed_at, alive = now, self._post_to_new_nodes()
        gone = [node_id for node_id in self.posts if node_id not in alive]
        for node_id in gone:
            del self.posts[node_id]
        return gone

    def _post_to_new_nodes(self) -> set[str]:
        """Gives all that are alive."""
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for node_id, node in alive.items():
            resources = node["Resources"]
            useful = any(covers(resources, bundle) for bundle in self._bundles or [{"CPU": 1e-3}])
            if useful and node_id not in self.posts:
                name = f"{node['NodeManagerHostname']} ({node_id[:6]})"
                self.posts[node_id] = Post(node_id, name, resources, node.get("Labels", {}))
        return set(alive)

    def on_one_node(self, request: Request) -> bool:
        several = len(self.posts) > 1
        if len(request.bundles) == 1 or request.strategy == "STRICT_PACK":
            return True
        if request.strategy == "STRICT_SPREAD" or (request.strategy == "SPREAD" and several):
            return False
        asked = total(request.bundles)
        return any(covers(post.resources, asked) for post in self.posts.values())

    def demand(self, request: Request) -> Demand:
        """What a trial takes on the node of its own actor, with the nodes that there are now."""
        for bundle in request.bundles:
            if bundle not in self._bundles:
                self._bundles.append(bundle)
                self._post_to_new_nodes()
        count = len(request.bundles) if self.on_one_node(request) else 1
        resources = tuple(sorted(total(request.bundles[:count]).items()))
        elsewhere = tuple(sorted(total(request.bundles[count:]).items()))
        selector = [rule for rules in request.selectors[:count] for rule in rules.items()]
        if not selector:
            return Demand(resources, elsewhere=elsewhere)
        nodes = frozenset(
            post.node
            for post in self.posts.values()
            if all(_label_matches(post.labels.get(key), rule) for key, rule in selector)
        )
        return Demand(resources, nodes, elsewhere)

    def preview(self) -> Iterator[tuple[Post, NodeReading]]:
        """On a lone machine, a first reading by the driver lets actors start beside the agent.

        They wait at their gates for the agent all the same. Cards are only read by agents.
        """
        post = self.posts.get(self.home)
        alone = post is not None and len(self.posts) == 1 and not post.resources.get("GPU")
        if post is not None and alone and not post.sent_at:
            probe = HostProbe(RayMonitor.from_settings(os.environ, self.system_config))
            post.setup = NodeSetup.here(os.environ, self.system_config)
            yield post, preview(self._brief, post.node, probe)

    def collect(self, now: float) -> Iterator[tuple[Post, NodeReading]]:
        asked = {post.reply: post for post in self.posts.values() if post.reply is not None}
        ready = ray.wait(list(asked), num_returns=len(asked), timeout=0)[0] if asked else []
        for reply in ready:
            if (reading := self._receive(asked[reply], now, None)) is not None:
                yield asked[reply], reading

    def send(
        self, now: float, orders_for: Callable[[str], Orders], *, changed: set[str], busy: bool
    ) -> None:
        for post in self.posts.values():
            calm = _STILL_SYNC_S if now - post.stirred_at > _STILL_AFTER_S else _CALM_SYNC_S
            interval = max(_BUSY_SYNC_S if busy else calm, len(self.posts) / _MOST_SYNCS_PER_S)
            if post.reply is None and (post.node in changed or now - post.sent_at >= interval):
                self._send(post, orders_for(post.node), now)
                changed.discard(post.node)

    def ask_now(self, node: str, orders: Orders) -> Iterator[tuple[Post, NodeReading]]:
        """The reading under way, and one taken after this call. Waits a little for each."""
        post = self.posts.get(node)
        for fresh in (False, True) if post is not None and post.agent is not None else ():
            assert post is not None
            if fresh and post.reply is None and post.agent is not None:
                self._send(post, orders, time.monotonic())
            if post.reply is not None:
                reading = self._receive(post, time.monotonic(), _WAIT_FOR_AGENT_S)
                if reading is not None:
                    yield post, reading

    def set_resting(self, node: str, resting: bool, now: float) -> None:
        post = self.posts.get(node)
        if post is not None and post.resting != resting:
            _dismiss([post.agent] if resting and post.agent is not None else [])
            post.resting, post.agent, post.reply, post.heard_at = resting, None, None, now

    def _send(self, post: Post, orders: Orders, now: float) -> None:
        if post.agent is None:
            if post.resting or now - post.failed_at < _RESTART_AFTER_S:
                return
            brief = replace(
                self._brief,
                driver=os.getpid() if post.node == self.home else None,
                gpus=math.ceil(post.resources.get("GPU", 0)),
                actor_cards=cluster.actor_cards,
            )
            post.agent = _RemoteAgent.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(post.node, soft=False),
                # Ray lowers its workers' priority, and the guard must not queue behind the trials.
                runtime_env={"env_vars": {"RAY_worker_niceness": "0"}},
            ).remote(brief, post.node, self.system_config)
            post.setup_reply = post.agent.setup.remote()
        post.reply, post.sent_at = post.agent.sync.remote(orders), now

    def _receive(self, post: Post, now: float, timeout: float | None) -> NodeReading | None:
        try:
            reading: NodeReading = ray.get(post.reply, timeout=timeout)
            if post.setup_reply is not None:
                post.setup, post.setup_reply = ray.get(post.setup_reply), None
        except GetTimeoutError:
            return None
        except (RayError, ActorUnschedulableError) as error:
            self._lose(post, error, now)
            return None
        post.reply, post.heard_at = None, now
        gist = (
            [pool.ours // _STIR for pool in reading.pools],
            [w.phase for w in reading.workers.values()],
        )
        if gist != post.gist:
            post.gist, post.stirred_at = gist, now
        return reading

    def _lose(self, post: Post, error: Exception, now: float) -> None:
        ray.kill(post.agent)
        post.agent, post.reply, post.failed_at = None, None, now
        if isinstance(error, RayActorError) and error.actor_init_failed:
            if "No module named 'tune_headroom" in str(error):
                raise HeadroomError(
                    f"tune-headroom is not installed on node {post.name}. Install it on every "
                    "node, or add it to the job's runtime_env."
                ) from error
            if "MemoryError" not in str(error):
                message = f"tune-headroom's agent could not start on node {post.name}: {error}"
                raise HeadroomError(message) from error
        if not isinstance(error, RayActorError | ActorUnschedulableError):
            self._tell_once(
                f"agent: {describe(error)[:40]}",
                f"the agent on node {post.name} failed ({describe(error)}), and is started again.",
            )

    def broadcast(self, orders: Orders) -> None:
        for post in self.posts.values():
            if post.agent is not None:
                post.agent.sync.remote(orders)

    def close(self) -> None:
        agents = [post.agent for post in self.posts.values() if post.agent is not None]
        self.posts = {}
        _dismiss(agents)


def _dismiss(agents: list[Any]) -> None:
    if agents and ray.is_initialized():
        # An agent that does not answer is killed, and its watchdog resumes what it stopped.
        with suppress(RayError):
            ray.get([agent.close.remote() for agent in agents], timeout=_WAIT_FOR_AGENT_S)
        for agent in agents:
            ray.kill(agent)


def total(bundles: list[dict[str, float]]) -> dict[str, float]:
    summed: Counter[str] = Counter()
    for bundle in bundles:
        summed.update(bundle)
    return dict(summed)


def matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    return all(_label_matches(labels.get(key), rule) for key, rule in selector.items())


def _label_matches(label: str | None, rule: str) -> bool:
    negated, listed, single = re.fullmatch(r"(!?)(?:in\((.*)\)|(.*))", rule).groups()  # type: ignore[union-attr]
    values = [value.strip() for value in listed.split(",")] if listed else [single]
    return (label in values) != bool(negated)
