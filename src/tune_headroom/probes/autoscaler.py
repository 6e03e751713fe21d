"""Finds Ray's autoscaler among the head node's processes, and reads what it may launch."""

from dataclasses import dataclass
from pathlib import Path

import psutil
from ruamel.yaml import YAML


@dataclass(frozen=True)
class NodeType:
    name: str
    resources: dict[str, float]
    most: int


def monitor_options(gcs_address: str) -> dict[str, str] | None:
    """The command line of this cluster's monitor. None if it runs elsewhere, or not at all."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any("autoscaler" in word and word.endswith("monitor.py") for word in words[:4]):
            options = {name: value for name, _, value in (word.partition("=") for word in words)}
            if options.get("--gcs-address", "").endswith(f":{port}"):
                return options
    return None


def node_types(gcs_address: str) -> list[NodeType] | None:
    """Empty for a monitor that only watches. None if there is no monitor here to ask."""
    options = monitor_options(gcs_address)
    if options is None:
        return None
    path = options.get("--autoscaling-config")
    return read_node_types(Path(path).expanduser()) if path else []


def read_node_types(path: Path) -> list[NodeType]:
    config = YAML(typ="safe").load(path)
    overall = config.get("max_workers", 2)
    types = [
        NodeType(name, entry.get("resources", {}), min(entry.get("max_workers", overall), overall))
        for name, entry in config["available_node_types"].items()
        if name != config.get("head_node_type") or entry.get("max_workers")
    ]
    return [node_type for node_type in types if node_type.most > 0]
