"""How the driver asks for an actor to be forked: by variables in the actor's environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

FORK_VARIABLE = "TUNE_HEADROOM_FORK"
_RUN_BEFORE_IMPORTS = ("worker_process_setup_hook",)
_WRAP_THE_PROCESS = ("container", "image_uri", "_nsight", "_rocprof_sys")
_SUBREAPER = "kill_child_processes_on_worker_exit_with_raylet_subreaper"


def hook_folder(environ: Mapping[str, str], system_config: Mapping[str, object]) -> str | None:
    """On this node, given its raylet's settings. None if actors cannot be forked here."""
    folder = str(Path(__file__).with_name("hook"))
    # Such a raylet kills the forks of a template that has died.
    subreaper = system_config.get(_SUBREAPER, environ.get(f"RAY_{_SUBREAPER}"))
    usable = sys.platform == "linux" and not {os.pathsep, "$"} & set(folder)
    return folder if usable and str(subreaper).lower() not in ("1", "true") else None


def has_accelerators(resources: Mapping[str, float]) -> bool:
    """There a library might look at the devices on import, before Ray has given any out."""
    return any(name == "GPU" or name.startswith("accelerator_type:") for name in resources)


def variables(
    hook: str, node: str, cpus: float, libraries: Sequence[str], job: Mapping[str, Any]
) -> dict[str, str]:
    """`job` is the runtime environment that the actor inherits."""
    if any(job.get(field) for field in (*_RUN_BEFORE_IMPORTS, *_WRAP_THE_PROCESS)):
        return {}
    path = job.get("env_vars", {}).get("PYTHONPATH", "${PYTHONPATH}")
    request = f"{node}/{max(int(cpus), 1)}/{' '.join(libraries)}"
    return {FORK_VARIABLE: request, "PYTHONPATH": f"{hook}{os.pathsep}{path}"}
