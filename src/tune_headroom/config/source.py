"""Where a sweep's settings come from, kept so that a restored sweep reads its file anew."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tune_headroom.config import HeadroomConfig
from tune_headroom.terminal import say

ConfigLike = HeadroomConfig | Mapping[str, Any] | str | os.PathLike[str] | None


class ConfigSource:
    def __init__(self, config: ConfigLike) -> None:
        self.config = HeadroomConfig.coerce(config)
        self.given = config is not None
        is_path = isinstance(config, str | os.PathLike)
        self.path = str(Path(config).expanduser().absolute()) if is_path else None  # type: ignore[arg-type]

    def current(self) -> HeadroomConfig:
        if self.path is None:
            return self.config
        if not Path(self.path).exists():
            say(f"{self.path} is gone; going on with the settings that it last had.")
            return self.config
        return HeadroomConfig.from_yaml(self.path)


def agree(sources: Sequence[ConfigSource]) -> HeadroomConfig:
    """The one config of a sweep's scheduler and limiter."""
    configs = [source.current() for source in sources if source.given]
    if any(config != configs[0] for config in configs):
        raise ValueError(
            "MemoryAwareScheduler and MemoryAwareLimiter were given different configs. "
            "They share one: pass `config=` to either of them, or the same to both."
        )
    return configs[0] if configs else HeadroomConfig()
