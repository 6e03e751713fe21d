"""Someone other than a running trial who holds memory."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Holder:
    name: str
    pid: int | None
    used: int
    recent_peak: int
    """The most that it has held lately, and so may want again."""
    is_driver: bool = False
    """It is the script that runs the sweep, and so cannot leave."""
    is_sweep: bool = False

    def __str__(self) -> str:
        return self.name if self.pid is None else f"{self.name} (pid {self.pid})"
