"""What we keep of each trial inside Tune's own record of it, so that both are saved as one."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ray.tune.experiment import Trial

from tune_headroom.core.ledger import Record

FORMAT = 1


@dataclass
class Memo:
    attempt: int = 1
    """Counts restarts after memory failures and restores."""
    seen: int | None = None
    """While it repeats itself: the last iteration that the scheduler and searcher have had."""
    stop_at_seen: bool = False
    """They stopped it there, but it was killed before its last checkpoint was saved."""
    stale_checkpoints: bool = False
    """Its checkpoints are of an attempt that it did not take up from."""
    too_large: dict[str, int] | None = None
    """The capacities, by kind of pool, under which it was stopped."""
    record: Record = field(default_factory=Record)

    @classmethod
    def of(cls, trial: Trial) -> "Memo":
        saved: dict[str, Any] = dict(getattr(trial.run_metadata, "headroom", {}))
        if saved.pop("format", FORMAT) != FORMAT:
            return cls()
        return cls(**{**saved, "record": Record(**saved.get("record", {}))})

    def save(self, trial: Trial) -> None:
        trial.run_metadata.headroom = {"format": FORMAT, **asdict(self)}
