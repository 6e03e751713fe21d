"""Why Ray cannot give a trial the CPUs, GPUs or other resources that it asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tune_headroom._ray import cluster
from tune_headroom._ray.cluster import Holding, Resources
from tune_headroom._ray.fleet import matches, total
from tune_headroom._ray.request import Request
from tune_headroom.core.state import covers
from tune_headroom.units import format_bytes

_MOST_NAMED = 3


@dataclass(frozen=True)
class Cause:
    reason: str
    final: bool = False
    """Only a new node could end the wait."""


class Books:
    """The cluster at one moment."""

    def __init__(self) -> None:
        nodes = cluster.alive_nodes()
        self._totals = {node: entry["Resources"] for node, entry in nodes.items()}
        self._labels = {node: entry.get("Labels", {}) for node, entry in nodes.items()}

    def beyond_every_node(self, request: Request) -> Cause | None:
        if could_place(request, self._totals, self._labels):
            return None
        asked = total(request.bundles)
        most = {name: max(has.get(name, 0) for has in self._totals.values()) for name in asked}
        bundles = f" in {len(request.bundles)} bundles" if request.bundles[1:] else ""
        labels = f" with labels {request.selectors}" if any(request.selectors) else ""
        return Cause(
            f"it asks for {amounts(asked)}{bundles}{labels}, which the cluster cannot meet: the "
            f"most that a node has is {amounts(most)}. Ask for less in tune.with_resources, or "
            "add a node that has it",
            final=True,
        )

    def held_by_the_sweep_itself(self, request: Request) -> Cause | None:
        own = cluster.own_holding()
        if own is None:
            return None
        left = {
            node: {name: has - own.by_node.get(node, {}).get(name, 0) for name, has in all_.items()}
            for node, all_ in self._totals.items()
        }
        if could_place(request, left, self._labels):
            return None
        held = _held(own, _scarce(request, left))
        options = {"CPU": "num_cpus=0", "GPU": "num_gpus=0", "memory": "memory=0"}
        fix = " and ".join(options.get(name, f"no {name}") for name in held)
        return Cause(
            f"it asks for {amounts(total(request.bundles))}, but the {own.who} that runs this "
            f"sweep holds {amounts(held)} itself until the sweep ends. Give that {fix}: trials "
            "get their own resources",
            final=True,
        )

    def held_by_others(self, request: Request) -> Cause | None:
        free = cluster.available()
        if could_place(request, free, self._labels):
            return None
        scarce = _scarce(request, free)
        holders = [(h.who, held) for h in cluster.other_holdings() if (held := _held(h, scarce))]
        holders.sort(key=lambda holder: -sum(holder[1].values()))
        names = "; ".join(f"{who}: {amounts(held)}" for who, held in holders[:_MOST_NAMED])
        jobs = " or ".join(["this job", *cluster.other_jobs()[:_MOST_NAMED]])
        most = {
            name: max((has.get(name, 0) for has in free.values()), default=0) for name in scarce
        }
        return Cause(
            f"it asks for {amounts(total(request.bundles))}, and no node has more than "
            f"{amounts(most)} free. Held by {names or f'tasks of {jobs}'}. It starts when that "
            "is given back"
        )


def could_place(
    request: Request, nodes: Mapping[str, Resources], labels: Mapping[str, Mapping[str, str]]
) -> bool:
    """Never wrongly false: it does not try every way of packing the bundles."""
    homes = [
        {n for n, has in nodes.items() if covers(has, bundle) and matches(labels.get(n, {}), rules)}
        for bundle, rules in zip(request.bundles, request.selectors, strict=True)
    ]
    asked = total(request.bundles)
    if request.strategy == "STRICT_PACK":
        return any(covers(nodes[node], asked) for node in set.intersection(*homes))
    usable = set().union(*homes)
    if request.strategy == "STRICT_SPREAD" and len(usable) < len(homes):
        return False
    return all(homes) and covers(total([nodes[node] for node in usable]), asked)


def _scarce(request: Request, nodes: Mapping[str, Resources]) -> list[str]:
    asked = total(request.bundles)
    short = [n for n in asked if not any(has.get(n, 0) >= asked[n] for has in nodes.values())]
    return short or list(asked)


def _held(holding: Holding, names: Collection[str]) -> Resources:
    held = total(list(holding.by_node.values()))
    return {name: held[name] for name in names if held.get(name)}


def amounts(resources: Resources) -> str:
    return " and ".join(
        f"{format_bytes(amount) if 'memory' in name else format(amount, 'g')} {name}"
        for name, amount in resources.items()
    )
