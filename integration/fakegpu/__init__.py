"""Stand-in NVIDIA cards for machines that have none. See `FakeCards`, and `cuda` to use them."""

from integration.fakegpu.cards import FakeCards

__all__ = ["FakeCards"]
