"""What a trial asks of Ray."""

from dataclasses import dataclass
from typing import Any

from ray.tune.execution.placement_groups import PlacementGroupFactory
from ray.tune.experiment import Trial


@dataclass(frozen=True)
class Request:
    """A trial's request for resources, taken apart."""

    bundles: list[dict[str, float]]
    headless: bool
    strategy: str
    selectors: list[dict[str, str]]

    @classmethod
    def of(cls, trial: Trial) -> "Request":
        factory: Any = trial.placement_group_factory
        bundles = factory.bundles
        selectors = factory._kwargs.get("bundle_label_selector") or [{} for _ in bundles]
        return cls(bundles, factory.head_bundle_is_empty, factory.strategy, selectors)

    def of_actor(self, resource: str) -> float:
        """What goes to the trial's own actor, and not to the workers that it starts."""
        return 0.0 if self.headless else self.bundles[0].get(resource, 0.0)


def pinned(trial: Trial, node: str, *, all_bundles: bool) -> Any:
    """The pin stays off the trial, whose request schedulers compare and save."""
    request = Request.of(trial)
    factory: Any = trial.placement_group_factory
    selectors = [
        {**selector, "ray.io/node-id": node} if all_bundles or not index else selector
        for index, selector in enumerate(request.selectors)
    ]
    return PlacementGroupFactory(
        [{}, *request.bundles] if request.headless else request.bundles,
        request.strategy,
        *factory._args,
        **{**factory._kwargs, "bundle_label_selector": selectors},
    )
