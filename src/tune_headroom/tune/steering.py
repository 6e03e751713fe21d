"""Make Ray put the next placement group on a card of our choice.

Ray gives a fraction to the fullest card that fits it, and whole cards in order. So we take
placeholder groups until one lands on a wanted card, and free that one: the next request of the
same size lands where it did. Ray's books stay true throughout.
"""

import logging
import threading
import time
from collections.abc import Collection
from typing import Any, Literal

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

logger = logging.getLogger(__name__)

State = Literal["working", "ready", "unavailable"]

_REFUSALS = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")
_STALE_BOOKS_SECONDS = 0.4  # The cluster hears of a freed share a moment after its node does.
_GIVE_UP_SECONDS = 30.0

# A lambda travels by value, so the worker imports nothing. With max_calls=0 Ray keeps that worker
# for the next probe, as it otherwise would not after a GPU task.
_ask_card: Any = ray.remote(num_cpus=0, max_calls=0)(lambda: str(ray.get_gpu_ids()[0]))


class _ClosedError(Exception):
    pass


class Steering:
    """Clear the way for one request of `gpus` to land on the `wanted` cards of a node.

    When `poll` says "ready", create the group; once Ray has placed it, `close`. Steer one request
    at a time on a node. A share that is freed meanwhile can still draw the group elsewhere.
    """

    def __init__(self, node_id: str, gpus: float, wanted: Collection[str]) -> None:
        if not (0 < gpus < 1 or (gpus >= 1 and gpus % 1 == 0)):
            raise ValueError(f"gpus must be a fraction of one card or a whole number, not {gpus}.")
        self._node_id = node_id
        self._gpus = gpus
        self._wanted = frozenset(wanted)
        self._state: State = "working"
        self._closed = False
        self._groups: list[PlacementGroup] = []
        self._lock = threading.Lock()
        self._deadline = time.monotonic() + _GIVE_UP_SECONDS
        # Each step waits on Ray for milliseconds; a poll of Tune's loop can be a hundred away.
        threading.Thread(target=self._run, name="headroom-steering", daemon=True).start()

    def poll(self) -> State:
        return self._state

    def close(self) -> None:
        """Free every placeholder. Safe at any time, and more than once."""
        with self._lock:
            self._closed = True
            while self._groups and ray.is_initialized():
                remove_placement_group(self._groups.pop())
            self._state = "unavailable"

    def _run(self) -> None:
        try:
            if self._clear_the_way():
                with self._lock:
                    self._state = "unavailable" if self._closed else "ready"
                return
        except Exception:
            if not self._closed:
                logger.warning("Could not steer a trial to its card.", exc_info=True)
        self.close()

    def _clear_the_way(self) -> bool:
        if len(self._wanted) < self._gpus:
            return False
        if self._gpus >= 1:
            return self._block_unwanted(1, hits=int(self._gpus), patient=True)
        first = self._take(self._gpus, patient=True)
        if first is None:
            return False
        if self._is_wanted(first):
            self._free(first)
            return True
        # Large placeholders fill the cards in the way in a few steps, and smaller ones the gaps.
        for size in _larger_sizes(self._gpus):
            self._block_unwanted(size, hits=1, patient=False)
        return self._block_unwanted(self._gpus, hits=1, patient=True)

    def _block_unwanted(self, size: float, *, hits: int, patient: bool) -> bool:
        """Take shares of `size` until `hits` of them are on wanted cards, and free those."""
        on_wanted = []
        while len(on_wanted) < hits and (group := self._take(size, patient=patient)):
            if self._is_wanted(group):
                on_wanted.append(group)
        for group in on_wanted:
            self._free(group)
        return len(on_wanted) == hits

    def _take(self, size: float, *, patient: bool) -> PlacementGroup | None:
        with self._lock:
            if self._closed:
                raise _ClosedError
            group = placement_group(
                [{"GPU": size}], bundle_label_selector=[{"ray.io/node-id": self._node_id}]
            )
            self._groups.append(group)
        believe_refusal_at = time.monotonic() + (_STALE_BOOKS_SECONDS if patient else 0)
        while (entry := placement_group_table(group))["state"] in ("PENDING", "PREPARED"):
            refused = entry["stats"]["scheduling_state"] in _REFUSALS
            if time.monotonic() > (believe_refusal_at if refused else self._deadline):
                break
            time.sleep(0.002)
        if entry["state"] == "CREATED":
            return group
        self._free(group)
        return None

    def _is_wanted(self, group: PlacementGroup) -> bool:
        card = _ask_card.options(
            num_gpus=group.bundle_specs[0]["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
        ).remote()
        return ray.get(card, timeout=max(0.0, self._deadline - time.monotonic())) in self._wanted

    def _free(self, group: PlacementGroup) -> None:
        with self._lock:
            if group in self._groups:
                self._groups.remove(group)
                remove_placement_group(group)


def _larger_sizes(fraction: float) -> list[float]:
    """A whole card, then the doublings of `fraction`, largest first."""
    sizes = []
    while (fraction := fraction * 2) < 1:
        sizes.append(fraction)
    return [1, *reversed(sizes)]
