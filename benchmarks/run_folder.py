"""The files through which the launcher, the sweep and its trials talk."""

import json
from pathlib import Path
from typing import Any


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.order = path / "order.json"
        self.started = path / "started.json"
        self.outcome = path / "outcome.json"
        self.trial_log = path / "trials.jsonl"
        self.driver_log = path / "driver.log"
        self.raylet_log = path / "raylet.log"


def publish(path: Path, content: dict[str, Any]) -> None:
    """Write a file that another process is waiting for, so that it never appears half written."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content))
    draft.replace(path)
