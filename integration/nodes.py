"""Several real raylets on this machine, which share its memory and its address."""

import os
from contextlib import contextmanager
from unittest import mock

import psutil
import ray
from ray.cluster_utils import Cluster

from integration.clusters import NO_PRESTART, kill_line_at, settle, used
from tune_headroom.units import MiB

STORE = 80 * MiB


class Nodes:
    def __init__(self, cluster):
        self.address = cluster.address
        self._cluster = cluster

    def add(self, cpus=4, env=None, **options):
        """`env` is the raylet's, and so its workers'."""
        with mock.patch.dict(os.environ, env or {}):
            return self._cluster.add_node(num_cpus=cpus, object_store_memory=STORE, **options)

    def add_with_rooms(self, *rooms, cpus=4):
        """Each raylet kills once the machine's use is about its room, in MiB, above idle."""
        idle = used() + (len(rooms) * 150 + 100) * MiB
        added = [self.add(cpus, kill_line_at(idle + room * MiB)) for room in rooms]
        settle()
        return added

    def remove(self, node):
        """All at once, as when a pod is killed."""
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            if process.is_running():
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def headed_by_a_node_without_cpus(*, connect=True):
    # Ray would take half a minute to miss a node.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 0, "object_store_memory": STORE, "include_dashboard": False}
    with mock.patch.dict(os.environ, NO_PRESTART):
        cluster = Cluster(True, head_node_args={**head, "_system_config": quick})
        try:
            if connect:
                ray.init(cluster.address)
            yield Nodes(cluster)
        finally:
            ray.shutdown()
            cluster.shutdown()
