"""Ray's autoscaler over its fake provider, which launches nodes on this machine.

`AutoscalingCluster` is not used: it ends every Ray on the machine, and reads a file that Ray's
wheel lacks.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import ray
from ray import cluster_utils
from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

from integration.clusters import NO_PRESTART

STORE = 80 * 2**20


class Provider(FakeMultiNodeProvider):
    """Lets a node type declare its memory."""

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        resources = {**resources, "object_store_memory": STORE}
        params = partial(RayParams, memory=resources.pop("memory"))
        with mock.patch("ray._private.parameter.RayParams", params):
            super()._create_node_with_resources_and_labels(
                node_config, tags, count, resources, labels
            )


@contextmanager
def autoscaling(folder, version=2, **worker_types):
    """A head with no CPUs, and this process connected to it."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    head = {"resources": {"CPU": 0}, "max_workers": 0}
    config = {
        "cluster_name": "fake",
        "max_workers": 4,
        "upscaling_speed": 1.0,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        **{f"{node}setup_commands": [] for node in ("", "head_", "worker_")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
        "idle_timeout_minutes": 0.1,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            name: {"node_config": {}, **entry}
            for name, entry in {FAKE_HEAD_NODE_TYPE: head, **worker_types}.items()
        },
        "provider": {
            "type": "external",
            "module": "integration.fake_cloud.Provider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
    }
    (folder / "cluster.json").write_text(json.dumps(config))
    # The cluster's token goes into the tests' temporary home folder. An older Ray has none.
    auth = getattr(cluster_utils, "_TestClusterAuthMode", mock.Mock())(enable_token_auth=True)
    auth.apply(None)
    # Or `ray start` leaves its address where every later `ray.init()` finds it.
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    environment = {
        **os.environ,
        "RAY_TMPDIR": scratch.name,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        **NO_PRESTART,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    command = [
        *(sys.executable, "-um", "ray.scripts.scripts", "start", "--head", "--block"),
        *(f"--port={port}", "--num-cpus=0", f"--object-store-memory={STORE}"),
        *("--include-dashboard=false", f"--autoscaling-config={folder / 'cluster.json'}"),
        "--node-ip-address=127.0.0.1",
    ]
    log = folder / "head.log"
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        ray.init(f"127.0.0.1:{port}")
        yield
    finally:
        ray.shutdown()
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
        auth.restore()
        scratch.cleanup()
