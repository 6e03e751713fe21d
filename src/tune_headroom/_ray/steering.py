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
_GIVE_UP_SECONDS = 30.0
# A node tells the cluster of freed shares every 0.1 s, or later when it is busy. So only a refusal
# that lasts a second is believed.
_ATTEMPTS = 30
_BETWEEN_ATTEMPTS = 0.03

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
        self._deadline = time.monotonic() + _GIVE_UP_SECONDS
        # Each step waits on Ray for milliseconds; a poll of Tune's loop can be a hundred away.
        self._thread = threading.Thread(target=self._run, name="headroom-steering", daemon=True)
        self._thread.start()

    def poll(self) -> State:
        return self._state

    def close(self) -> None:
        """Free every placeholder. Safe at any time, and more than once."""
        self._closed = True
        self._thread.join()
        self._give_up()

    def _run(self) -> None:
        try:
            if self._clear_the_way():
                self._wait_for_share_to_show()
                self._state = "ready"
                return
        except _ClosedError:
            pass
        except Exception:
            logger.warning("Could not steer a trial to its card.", exc_info=True)
        self._give_up()

    def _give_up(self) -> None:
        try:
            while self._groups and ray.is_initialized():
                remove_placement_group(self._groups.pop())
        finally:
            self._state = "unavailable"

    def _pause(self, seconds: float = 0.0) -> None:
        time.sleep(seconds)
        # After a shutdown, any call to Ray would start a new cluster.
        if self._closed or not ray.is_initialized():
            raise _ClosedError
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"Ray did not answer within {_GIVE_UP_SECONDS:.0f} s.")

    def _wait_for_share_to_show(self) -> None:
        """A group that is asked for before then is refused, and waits out a retry."""
        for _ in range(_ATTEMPTS):
            if ray.available_resources().get("GPU", 0) >= self._gpus:
                return
            self._pause(_BETWEEN_ATTEMPTS)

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
        on_wanted: list[PlacementGroup] = []
        while len(on_wanted) < hits and (group := self._take(size, patient=patient)):
            if self._is_wanted(group):
                on_wanted.append(group)
        for group in on_wanted:
            self._free(group)
        return len(on_wanted) == hits

    def _take(self, size: float, *, patient: bool) -> PlacementGroup | None:
        # Ray would retry a refused group only after up to a second, so ask with a new one.
        for _ in range(_ATTEMPTS):
            if (group := self._ask_for(size)) or not patient:
                return group
            self._pause(_BETWEEN_ATTEMPTS)
        return None

    def _ask_for(self, size: float) -> PlacementGroup | None:
        self._pause()
        group: PlacementGroup = placement_group(
            [{"GPU": size}], bundle_label_selector=[{"ray.io/node-id": self._node_id}]
        )
        self._groups.append(group)
        while (entry := placement_group_table(group))["state"] != "CREATED":
            if entry["stats"]["scheduling_state"] in _REFUSALS:
                self._free(group)
                return None
            self._pause(0.002)
        return group

    def _is_wanted(self, group: PlacementGroup) -> bool:
        card = _ask_card.options(
            num_gpus=group.bundle_specs[0]["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
        ).remote()
        while not ray.wait([card], timeout=0.02)[0]:
            if self._closed:
                ray.cancel(card)  # It would wait for ever on a group that is gone.
            self._pause()
        return ray.get(card) in self._wanted

    def _free(self, group: PlacementGroup) -> None:
        self._groups.remove(group)
        remove_placement_group(group)


class Block(Steering):
    """Keeps a share of one card from being given out, until it is closed."""

    def _clear_the_way(self) -> bool:
        share = super()._clear_the_way() and self._take(self._gpus, patient=True)
        if not share or not self._is_wanted(share):
            return False
        for group in [group for group in self._groups if group is not share]:
            self._free(group)
        return True


def _larger_sizes(fraction: float) -> list[float]:
    """A whole card, then the doublings of `fraction`, largest first."""
    sizes = []
    while (fraction := fraction * 2) < 1:
        sizes.append(fraction)
    return [1, *reversed(sizes)]
