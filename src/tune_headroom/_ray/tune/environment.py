"""The variables with which a trial's actor starts."""

import os
from collections.abc import Sequence

import ray

from tune_headroom._ray import cluster, support
from tune_headroom._ray.fleet import Post
from tune_headroom.config import HeadroomConfig
from tune_headroom.core.state import Attempt
from tune_headroom.forkserver import request as forks
from tune_headroom.forkserver.folders import WORKER_VARIABLE
from tune_headroom.probes.frameworks import sharing_environment


class Environment:
    def __init__(self, sweep: str, config: HeadroomConfig) -> None:
        self._sweep = sweep
        self._enforce = config.mode == "enforce"
        self._forks = self._enforce and config.fork and support.ray_forks()
        self._job = dict(ray.get_runtime_context().runtime_env)
        self._folders = forks.job_folders(cluster.job_path()) if self._forks else []

    def for_actor(
        self, attempt: Attempt, post: Post | None, cpus: float, libraries: Sequence[str]
    ) -> dict[str, str]:
        """`cpus` are those of the trial's own actor."""
        variables = {WORKER_VARIABLE: f"{self._sweep}/{attempt.worker}"}
        if self._enforce:
            # What is set in the driver's shell does not reach other nodes by itself.
            names = sharing_environment(self._job.get("env_vars", {}))
            variables |= {name: os.environ[name] for name in names if name in os.environ}
        if self._forks and post and (hook := post.setup.fork_hook):
            libraries = () if forks.has_other_accelerators(post.resources) else libraries
            variables |= forks.variables(hook, post.node, cpus, libraries, self._folders, self._job)
        return variables

    def for_sharing(self, gpus: float, post: Post | None) -> dict[str, str]:
        """What keeps a framework from taking a whole card."""
        if not self._enforce or not 0 < gpus < 1 or post is None:
            return {}
        return sharing_environment(
            {**os.environ, **dict.fromkeys(post.setup.allocator_variables, "")}
        )
