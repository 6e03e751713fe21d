"""Ray's own books: who holds its resources, how full its stores are, and whether it can grow."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray._private import worker
from ray._private.state import state
from ray.core.generated import gcs_pb2
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Resources = dict[str, float]


@dataclass(frozen=True)
class Holding:
    who: str
    by_node: Mapping[str, Resources]


def alive_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def available() -> dict[str, Resources]:
    return dict(state.available_resources_per_node())


def is_embedded() -> bool:
    """Whether this very process started the cluster with `ray.init()`."""
    node = worker._global_node
    return node is not None and bool(node.head)


def job_path() -> list[str]:
    """The folders that Ray puts first on the path of each of this job's workers."""
    this: Any = worker.global_worker
    return list(this.core_worker.get_job_config().py_driver_sys_path)


def has_heard_from_autoscaler() -> bool:
    return _internal_kv_get(b"AutoscalerMetricsAddress") is not None


def autoscaler_reads_labels() -> bool:
    """Version 1 does not."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    # Ray's cached answer may be of a cluster that this process was connected to before.
    return bool(is_autoscaler_v2(fetch_from_server=True))


def run_on(node: str, function: Callable[..., Any], *args: Any) -> Any:
    """Gives a reference to the result."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(num_cpus=0, max_retries=0)(function)
    return task.options(scheduling_strategy=strategy).remote(*args)


def spill_folders(system_config: Mapping[str, object]) -> list[str]:
    config = json.loads(str(system_config.get("object_spilling_config") or "{}"))
    folders = config.get("params", {}).get("directory_path", [])
    return [folders] if isinstance(folders, str) else list(folders)


def own_holding() -> Holding | None:
    """What the task or actor that runs this sweep holds."""
    if worker.global_worker.mode != worker.WORKER_MODE:
        return None
    context = ray.get_runtime_context()
    if actor := context.get_actor_id():
        who = f"actor {state.actor_table(actor)['ActorClassName']}"
    else:
        who = f"task {context.get_task_name()}"
    if group := ray.util.get_current_placement_group():
        entry = ray.util.placement_group_table(group)
        return Holding(f"placement group of the {who}", _by_node(entry))
    return Holding(who, {context.get_node_id(): context.get_assigned_resources()})


def _by_node(group: Mapping[str, Any]) -> dict[str, Resources]:
    held: dict[str, Counter[str]] = {}
    for index, node in group["bundles_to_node_id"].items():
        held.setdefault(node, Counter()).update(group["bundles"][index])
    return {node: dict(resources) for node, resources in held.items()}


def _accessor() -> Any:
    if connect := getattr(state, "_connect_and_get_accessor", None):
        return connect()
    state.job_table()  # An older Ray connects as a table is first read.
    return vars(state)["global_state_accessor"]


def _live_actors(job: Any = None) -> Iterator[Any]:
    rows = _accessor().get_actor_table(job, "ALIVE")
    return map(gcs_pb2.ActorTableData.FromString, rows)  # type: ignore[attr-defined]


def _placed_groups() -> Iterator[Any]:
    rows = _accessor().get_placement_group_table()
    groups = map(gcs_pb2.PlacementGroupTableData.FromString, rows)  # type: ignore[attr-defined]
    return (group for group in groups if group.state == group.CREATED)


def actor_cards() -> dict[int, dict[int, float]]:
    """For the pid of each of this job's actors on this node, its share of each card by index."""
    node = ray.get_runtime_context().get_node_id()
    return {
        actor.pid: {
            card.index: card.quantity
            for entry in actor.resource_mapping
            if entry.name.partition("_group_")[0] == "GPU"
            for card in entry.resource_ids
        }
        for actor in _live_actors(worker.global_worker.current_job_id)
        if actor.address.node_id.hex() == node
    }


def count_actors(node: str) -> Counter[str]:
    """By class."""
    return Counter(a.class_name for a in _live_actors() if a.address.node_id.hex() == node)


class Group(NamedTuple):
    """A placement group that an actor made."""

    holding: Holding
    made_at: float
    environment: Mapping[str, str]
    """The variables of that actor's runtime environment."""


def groups_of_actors() -> Iterator[Group]:
    """In this job."""
    job = worker.global_worker.current_job_id.binary()
    for group in _placed_groups():
        if group.creator_job_id == job and group.creator_actor_id[:8].strip(b"\xff"):
            row = _accessor().get_actor_info(ray.ActorID(group.creator_actor_id))
            actor = gcs_pb2.ActorTableData.FromString(row or b"")  # type: ignore[attr-defined]
            variables = json.loads(actor.serialized_runtime_env or "{}").get("env_vars", {})
            yield Group(_holding(group), group.stats.creation_request_received_ns / 1e9, variables)


def _holding(group: Any, whose: str = "") -> Holding:
    who = f"placement group {group.name or group.placement_group_id.hex()[:8]} {whose}"
    return Holding(who.strip(), _by_node(state._gen_placement_group_info(group)))


def other_holdings() -> Iterator[Holding]:
    """Live actors and placement groups. Ray lists what tasks hold only through its dashboard."""
    jobs = {job["JobID"]: job for job in state.job_table()}

    def of_job(job_id: bytes) -> str:
        job = jobs.get(job_id.hex(), {})
        if job_id.hex() == ray.get_runtime_context().get_job_id():
            return "of this job"
        return f"of job {job_id.hex()} (driver pid {job.get('DriverPid')})"

    for actor in _live_actors():
        if not actor.placement_group_id.strip(b"\xff"):
            who = f"actor {actor.name or actor.class_name} (pid {actor.pid}) {of_job(actor.job_id)}"
            yield Holding(who, {actor.address.node_id.hex(): dict(actor.required_resources)})
    for group in _placed_groups():
        yield _holding(group, of_job(group.creator_job_id))


def other_jobs() -> list[str]:
    ours = ray.get_runtime_context().get_job_id()
    return [
        f"job {job['JobID']} (driver pid {job['DriverPid']})"
        for job in state.job_table()
        if not job["IsDead"] and job["JobID"] != ours
    ]
