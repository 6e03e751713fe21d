"""Where Ray's memory monitor starts to kill workers."""

from collections.abc import Mapping
from dataclasses import dataclass

from tune_headroom.units import format_bytes

COUNT_SWAP = "count_swap_in_memory_monitor"


@dataclass(frozen=True)
class RayMonitor:
    """The settings of one raylet's memory monitor. The defaults are Ray's."""

    threshold: float = 0.95
    min_free_bytes: int | None = None
    enabled: bool = True
    counts_swap: bool = False

    @classmethod
    def from_settings(
        cls, environ: Mapping[str, str], system_config: Mapping[str, object]
    ) -> "RayMonitor":
        """Read the raylet's environment and Ray's system config, which wins."""

        def text(name: str, default: object) -> str:
            return str(system_config.get(name, environ.get(f"RAY_{name}", default)))

        def setting(name: str, default: float) -> float:
            value = text(name, default)
            try:
                return float(value)
            except ValueError:
                raise ValueError(f"RAY_{name} must be a number, not {value!r}") from None

        min_free = int(setting("min_memory_free_bytes", -1))
        return cls(
            threshold=setting("memory_usage_threshold", cls.threshold),
            min_free_bytes=min_free if min_free >= 0 else None,
            enabled=setting("memory_monitor_refresh_ms", 250) > 0,
            counts_swap=text(COUNT_SWAP, False).lower() in ("1", "true"),
        )

    def kill_line(self, total: int) -> tuple[str, int]:
        """A phrase for the line, and its bytes, where Ray sees `total` bytes."""
        line = int(total * self.threshold)
        rule = f"{self.threshold * 100:.3g}% of {format_bytes(total)}"
        if self.min_free_bytes is not None and total - self.min_free_bytes > line:
            line = total - self.min_free_bytes
            rule = f"{format_bytes(total)} less {format_bytes(self.min_free_bytes)}"
        return f"Ray's memory monitor ({rule})", line
