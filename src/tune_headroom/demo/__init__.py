"""`tune-headroom demo`: a real sweep that is short of memory, small enough for a laptop."""

from pathlib import Path

SETTINGS = Path(__file__).with_name("headroom.yaml")
TRIALS = 12
SLOTS = 4
"""Logical CPUs, whatever the machine has, so that memory is what runs out first."""
