"""What we keep of each trial inside Tune's own record of it, so that both are saved as one."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ray.tune.experiment import Trial

from tune_headroom.core.ledger import Record
from tune_headroom.tune.pickling import FORMAT, check_format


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
    told_as: str | None = None
    """The id under which the searcher heard that it ended, before it was run again."""
    record: Record = field(default_factory=Record)

    @classmethod
    def of(cls, trial: Trial) -> "Memo":
        saved: dict[str, Any] = dict(getattr(trial.run_metadata, "headroom", {}))
        check_format(saved.pop("format", FORMAT), f"Trial {trial}")
        return cls(**{**saved, "record": Record(**saved.get("record", {}))})

    def save(self, trial: Trial) -> None:
        trial.run_metadata.headroom = {"format": FORMAT, **asdict(self)}
