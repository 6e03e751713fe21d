"""This machine's pools: each one's limit, its use, and who holds it."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

import psutil

from tune_headroom.config.sizes import PoolRule
from tune_headroom.core.holder import Holder
from tune_headroom.node.host import Host
from tune_headroom.node.registry import Registry
from tune_headroom.probes.footprint import UNREADABLE, read_proc
from tune_headroom.probes.host import Ceiling, HostProbe, RayMonitor
from tune_headroom.probes.kernel_files import field
from tune_headroom.probes.nvml import CardProbe, CardReading
from tune_headroom.probes.outsiders import MOST_REPORTED
from tune_headroom.probes.processes import ProcessTrees
from tune_headroom.report.table import one_line
from tune_headroom.units import KiB, format_bytes


def read() -> dict[str, Any]:
    raylet, environ = _raylet()
    probe = HostProbe(RayMonitor.from_settings(environ, {}))
    entries = Registry("status").others()
    host = Host("", probe, PoolRule(), None)
    holders = host.read(time.monotonic(), 0, ProcessTrees(), entries).outsiders
    pools = [host_facts(probe.ceilings(), holders, sum(map(_owned_by, psutil.pids())))]
    with closing(CardProbe(environ)) as cards:
        pools += [card_facts(card) for card in cards.read() if not card.unified]
        faults = cards.faults()
    sweeps = [
        {
            "id": n.sweep,
            "name": n.name or n.sweep,
            "held": n.held,
            "promised": n.promised,
            "wanted": n.wanted,
        }
        for n in entries
    ]
    return {"raylet": raylet, "pools": pools, "sweeps": sweeps, "faults": faults}


def host_facts(
    ceilings: Sequence[Ceiling], holders: Sequence[Holder], owned: int
) -> dict[str, Any]:
    """`owned` is what all visible processes hold together."""
    tightest = min(ceilings, key=lambda ceiling: ceiling.free)
    ray = next((ceiling for ceiling in ceilings if ceiling.source.startswith("Ray's")), None)
    return {
        "id": "host",
        "label": "host memory",
        **asdict(tightest),
        "holders": _largest(holders),
        "unowned": max(tightest.used - owned, 0),
        "ray": ray and {**asdict(ray), "gap": ray.free - tightest.free},
    }


def card_facts(card: CardReading) -> dict[str, Any]:
    used = card.total - card.free
    known = {pid: size for pid, size in card.processes.items() if size is not None}
    is_complete = len(known) == len(card.processes)
    return {
        "id": card.uuid,
        "label": f"GPU {card.ray_id} ({card.name})",
        **asdict(Ceiling("the card's memory", card.total, used)),
        "holders": _largest([Holder(_name(pid), pid, size, size) for pid, size in known.items()]),
        "unowned": max(used - sum(known.values()), 0) if is_complete else None,
    }


def _largest(holders: Sequence[Holder]) -> list[dict[str, Any]]:
    largest = sorted(holders, key=lambda holder: -holder.used)[:MOST_REPORTED]
    return [{"name": holder.name, "pid": holder.pid, "used": holder.used} for holder in largest]


def _raylet() -> tuple[int | None, Mapping[str, str]]:
    """A raylet whose environment can be read, or else the one that a new raylet would inherit."""
    for process in psutil.process_iter(["name"]):
        if process.info["name"] in ("raylet", "raylet.exe"):
            with suppress(psutil.Error):
                return process.pid, process.environ()
    return None, os.environ


def _name(pid: int) -> str:
    with suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "a process not visible here"


def _owned_by(pid: int) -> int:
    """Its share of the pages that are not file cache, or a rougher figure if that is private."""
    with suppress(*UNREADABLE):
        table = read_proc(pid, "smaps_rollup")
        anonymous, shared = field(table, b"Pss_Anon:"), field(table, b"Pss_Shmem:")
        if anonymous is not None and shared is not None:
            return (anonymous + shared) * KiB
    with suppress(*UNREADABLE):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def describe(facts: dict[str, Any]) -> str:
    blocks = [list(_pool(pool, facts)) for pool in facts["pools"]] + [facts["faults"]]
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in blocks if lines)


def _pool(pool: dict[str, Any], facts: dict[str, Any]) -> Iterator[str]:
    free = format_bytes(max(pool["limit"] - pool["used"], 0))
    yield pool["label"]
    yield _row("limit", pool["limit"], f"set by {pool['source']}")
    yield _row("in use", pool["used"], f"which leaves {free}")
    for holder in pool["holders"]:
        yield _row("held", holder["used"], f"by {holder['name']} (pid {holder['pid']})")
    usual = "tmpfs files, the kernel" if pool["id"] == "host" else "the driver"
    yield _row("unowned", pool["unowned"], f"{usual}, or processes not visible here")
    for sweep in facts["sweeps"]:
        sizes = (sweep[name].get(pool["id"], 0) for name in ("held", "promised", "wanted"))
        held, promised, wanted = sizes
        if held or promised or wanted:
            plans = f"reserves {format_bytes(promised)} more"
            plans += f", and waits for {format_bytes(wanted)}" if wanted else ""
            yield _row("sweep", held, f"in the trials of {sweep['name']}, which {plans}")
    if ray := pool.get("ray"):
        whose = f"raylet {facts['raylet']}" if facts["raylet"] else "a raylet started from here"
        yield _row(
            "Ray",
            ray["limit"],
            f"is where {whose} starts to kill; it counts {format_bytes(ray['used'])} in use",
        )
        gap = f"that Ray takes for free lies beyond {pool['source']}"
        yield _row("gap", ray["gap"], gap if ray["gap"] else "Ray's reading is the same as ours")


def _row(name: str, size: int | None, text: str) -> str:
    return f"  {name:<8}{'unknown' if size is None else format_bytes(size):>11}  {text}"
