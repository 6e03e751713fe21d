"""What each setting comes to on this machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tune_headroom.config import HeadroomConfig, PoolSettings, Size
from tune_headroom.probes.host import Ceiling, HostProbe, RayMonitor
from tune_headroom.probes.nvml import CardReading, read_cards
from tune_headroom.units import format_bytes, format_seconds


def check_file(path: Path) -> str:
    """Describe a settings file against this machine, or raise ConfigError."""
    config = HeadroomConfig.from_yaml(path)
    host = HostProbe(RayMonitor.from_settings(os.environ, {}))
    return "\n".join(describe(config, host.total(), host.ceilings(), read_cards()))


def describe(
    config: HeadroomConfig, total: int, ceilings: Sequence[Ceiling], cards: Sequence[CardReading]
) -> Iterator[str]:
    yield _row("version", str(config.version))
    yield _row("mode", config.mode)
    yield _row("warm_start", _warm_start(config.warm_start))
    timeout = config.wait_timeout
    yield _row("wait_timeout", "none" if timeout is None else format_seconds(timeout))
    yield _row("fork", str(config.fork).lower())
    yield f"\nhost: {format_bytes(total)}"
    yield from _pool(config.host, total, ceilings)
    for card in cards:
        if card.unified:
            yield f"\ngpu: {card.name} ({card.uuid}) shares host memory, so the host settings apply"
            continue
        yield f"\ngpu: {card.name} ({card.uuid}), {format_bytes(card.total)}"
        memory = Ceiling("the card's memory", card.total, card.total - card.free)
        yield from _pool(config.gpu, card.total, [memory])
    if not cards:
        yield "\ngpu: no NVIDIA card can be read here"
        yield from (_row(f"  {name}", str(size)) for name, size in config.gpu if size is not None)


def _pool(settings: PoolSettings, total: int, ceilings: Sequence[Ceiling]) -> Iterator[str]:
    for ceiling in ceilings:
        free, size = format_bytes(max(ceiling.free, 0)), format_bytes(ceiling.limit)
        yield _row("  free now", f"{free} of {size} under {ceiling.source}")
    limit = settings.rule.limit_bytes(total)
    bounds = [*ceilings] if limit is None else [*ceilings, Ceiling("the limit setting", limit, 0)]
    tightest = min(bounds, key=lambda ceiling: ceiling.free)
    room = max(tightest.free, 0)
    reserve = settings.rule.reserve_bytes(room, in_cgroup=tightest.is_cgroup)
    hint = settings.hint.resolve(total) if isinstance(settings.hint, Size) else None

    yield _row("  limit", _resolved(settings.limit, limit, total))
    yield _row("  reserve", _resolved(settings.reserve, reserve, room))
    yield _row("  hint", _resolved(settings.hint, hint, total))
    yield _row("  for trials", f"{format_bytes(max(room - reserve, 0))}, set by {tightest.source}")
    if limit is not None and limit > total:
        yield _row("  warning", f"the limit is above the {format_bytes(total)} that there is")
    if reserve >= room:
        yield _row("  warning", "nothing is left after the reserve: one trial at a time, at most")
    if hint is not None and hint > room:
        yield _row("  warning", f"the hint is above the {format_bytes(room)} of room")


def _resolved(setting: object, count: int | None, whole: int) -> str:
    if count is None:
        return "none"
    if not isinstance(setting, Size):
        return f"default = {format_bytes(count)}"
    share_of = "" if setting.share is None else f" of {format_bytes(whole)}"
    return f"{setting}{share_of} = {format_bytes(count)}"


def _warm_start(location: str | bool) -> str:
    if isinstance(location, bool):
        return "the latest matching sweep" if location else "false"
    shown = location if location.isprintable() else repr(location)
    if "://" in location:
        return f"{shown} (not checked)"
    # Unlike Path.exists, this does not raise for a path that may not be read.
    return shown if os.path.exists(location) else f"{shown} (not found here)"  # noqa: PTH110


def _row(name: str, value: str) -> str:
    return f"{name:<14}{value}"
