"""What we keep of each trial inside Tune's own record of it, so that both are saved as one."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ray.tune.experiment import Trial

from tune_headroom.core.state import Record
from tune_headroom.pickling import check_format

FORMAT = 2


@dataclass
class Memo:
    attempt: int = 1
    """Counts the restarts that were our doing, and those after a restore."""
    settled: bool = True
    """Its logs hold no attempt that was cut short by us, or by the end of a driver."""
    sent_back: bool = False
    """Its next start is our doing, and not Tune's, as it is after a pause by the scheduler."""
    seen: int | None = None
    """While it may repeat itself: the last iteration that the scheduler and searcher have had."""
    stop_at_seen: bool = False
    """They stopped it there, but it was killed before its last checkpoint was saved."""
    abandoned: list[str] = field(default_factory=list)
    """The folders of checkpoints whose steps it has made again."""
    too_large: dict[str, int] | None = None
    """The capacities, by kind of pool, under which it was stopped for want of room."""
    told_as: str | None = None
    """The id under which the searcher heard that it ended, before it was run again."""
    searchers_notes: str | None = None
    """What the searcher kept under that id, pickled."""
    record: Record = field(default_factory=Record)

    @classmethod
    def of(cls, trial: Trial) -> "Memo":
        saved: dict[str, Any] = dict(getattr(trial.run_metadata, "headroom", {}))
        found = saved.pop("format", FORMAT)
        check_format(found, f"Trial {trial}", FORMAT)
        if found == 1:
            # Its next report shows anew whether it takes up from its checkpoints.
            del saved["stale_checkpoints"]
            saved["settled"] = saved["seen"] is None
        return cls(**{**saved, "record": Record(**saved.get("record", {}))})

    def save(self, trial: Trial) -> None:
        trial.run_metadata.headroom = {"format": FORMAT, **asdict(self)}
        trial.run_metadata.invalidate_cache()
