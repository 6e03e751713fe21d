"""What the core tells its caller to do, or to record."""

from dataclasses import dataclass
from typing import Literal

Action = Literal[
    # To be carried out.
    "start",
    "withdraw",
    "retire",
    "decline",
    "requeue",
    "rerun",
    "too_large",
    "crowded_out",
    # Only to be recorded: the node carries these out.
    "admit",
    "wait",
    "hold",
    "release",
    "turn",
    "pause",
    "evict",
    "terminate",
    "leak",
]


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    trial: str
    reason: str
    bytes: int
    pool: str | None = None
    worker: int | None = None
