"""Keeps the actors that trials start, such as Ray Train's workers, off the cards that are full.

They ask Ray for their cards themselves, so they cannot be steered. Placeholders take what they
must not get, for as long as any trial has yet to be given its cards.
"""

from collections.abc import Collection

from tune_headroom._ray.steering import Block
from tune_headroom.core.cards import Closed

_RETRY_AFTER_S = 5.0


class Blocks:
    def __init__(self) -> None:
        self._blocks: dict[Closed, tuple[Block, float]] = {}
        self.settled = True
        """Each that is wanted is in place, or could not be had."""

    def tend(self, wanted: Collection[Closed], now: float) -> None:
        for closed, (block, since) in list(self._blocks.items()):
            failed = block.poll() == "unavailable" and now - since > _RETRY_AFTER_S
            if failed or closed not in wanted:
                self._blocks.pop(closed)[0].close()
        # One at a time, since each takes other cards on its way.
        working = any(block.poll() == "working" for block, _ in self._blocks.values())
        missing = [closed for closed in wanted if closed not in self._blocks]
        for closed in missing[: not working]:
            self._blocks[closed] = Block(closed.node, closed.share, [closed.card]), now
        self.settled = not (working or missing)
