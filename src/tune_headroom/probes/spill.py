"""How much Ray's object store has spilled on this node, and whether that is memory too."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Spill:
    folder: str
    bytes: int
    in_memory: bool


def read_spills(folders: list[str], node: str) -> list[Spill]:
    spills = []
    for folder in folders:
        size = 0
        for file in Path(folder, f"ray_spilled_objects_{node}").glob("*"):
            with suppress(FileNotFoundError):
                size += file.stat().st_size
        if size:
            spills.append(Spill(folder, size, is_in_memory(folder)))
    return spills


def is_in_memory(name: str) -> bool:
    folder = Path(name).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kinds = (mounts[place] for place in (folder, *folder.parents) if place in mounts)
    return next(kinds, None) in ("tmpfs", "ramfs")
