"""Says when Ray's object store is full, or spills."""

from collections.abc import Mapping

import ray

from tune_headroom._ray import cluster
from tune_headroom._ray.fleet import Post
from tune_headroom.probes.spill import Spill, read_spills
from tune_headroom.units import MiB, format_bytes

_FULL = 0.9
_SMALLEST_SPILL = 64 * MiB
_ANSWER_WITHIN_S = 3.0


def on_store(post: Post, system_config: Mapping[str, object], *, may_block: bool) -> str | None:
    """Another node's spill is only read with `may_block`, since that takes a task there."""
    size = post.resources.get("object_store_memory", 0)
    free = cluster.available().get(post.node, post.resources).get("object_store_memory", 0)
    spills = _spills(post.node, cluster.spill_folders(system_config), may_block=may_block)
    spill = max(spills, key=lambda spill: spill.bytes, default=Spill("", 0, False))
    if spill.bytes < _SMALLEST_SPILL and size - free <= _FULL * size:
        return None
    message = (
        f"Ray's object store on node {post.name} holds {format_bytes(size - free)} of "
        f"{format_bytes(size)}"
    )
    remedy = "Drop references that are no longer needed, or raise object_store_memory"
    if spill.bytes:
        message += f", and has spilled {format_bytes(spill.bytes)} to {spill.folder}"
    if spill.in_memory:
        message += ", a tmpfs, which is memory too"
        remedy = "Pass ray.init(object_spilling_directory=...) a folder on a disk"
    return f"{message}. {remedy}."


def _spills(node: str, folders: list[str], *, may_block: bool) -> list[Spill]:
    if node == ray.get_runtime_context().get_node_id():
        return read_spills(folders, node)
    if not may_block:
        return []
    answer = cluster.run_on(node, read_spills, folders, node)
    return list(ray.get(answer)) if ray.wait([answer], timeout=_ANSWER_WITHIN_S)[0] else []
