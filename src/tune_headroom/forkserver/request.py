"""How the driver asks for an actor to be forked: by variables in the actor's environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

FORK_VARIABLE = "TUNE_HEADROOM_FORK"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""PyTorch chooses its allocator by these as it loads."""
_RUN_BEFORE_IMPORTS = ("worker_process_setup_hook",)
_WRAP_THE_PROCESS = ("container", "image_uri", "_nsight", "_rocprof_sys")
_SUBREAPER = "kill_child_processes_on_worker_exit_with_raylet_subreaper"


def hook_folder(environ: Mapping[str, str], system_config: Mapping[str, object]) -> str | None:
    """On this node, given its raylet's settings. None if actors cannot be forked here."""
    folder = str(Path(__file__).with_name("hook"))
    # Such a raylet kills the forks of a fork server that has died.
    subreaper = system_config.get(_SUBREAPER, environ.get(f"RAY_{_SUBREAPER}"))
    usable = sys.platform == "linux" and not {os.pathsep, "$"} & set(folder)
    return folder if usable and str(subreaper).lower() not in ("1", "true") else None


def has_other_accelerators(resources: Mapping[str, float]) -> bool:
    """Other than GPUs: the fork server cannot tell if a library has looked at these on import."""
    typed = any(name.startswith("accelerator_type:") for name in resources)
    return typed and "GPU" not in resources


def job_folders(from_ray: Sequence[str]) -> list[str]:
    """Where a trial may find a module before the installed one.

    Ray passes some folders on. The user's modules may add the others again, as they did here.
    """
    standard = str(Path(os.__file__).parent)
    own = (os.path.abspath(path) for path in sys.path)  # noqa: PTH100 (links stay as they are)
    added = (p for p in own if "-packages" not in p and not p.startswith(standard))
    return list(dict.fromkeys([*from_ray, *added]))


def variables(
    hook: str,
    node: str,
    cpus: float,
    libraries: Sequence[str],
    folders: Sequence[str],
    job: Mapping[str, Any],
) -> dict[str, str]:
    """`job` is the runtime environment that the actor inherits."""
    if any(job.get(field) for field in (*_RUN_BEFORE_IMPORTS, *_WRAP_THE_PROCESS)):
        return {}
    path = job.get("env_vars", {}).get("PYTHONPATH", "${PYTHONPATH}")
    # Whichever module has set one of these here will set it again in the trial.
    settings = [f"{name}={os.environ[name]}" for name in _ALLOCATOR_VARIABLES if name in os.environ]
    request = "/".join([node, str(max(int(cpus), 1)), *map(_words, (libraries, folders, settings))])
    return {FORK_VARIABLE: request, "PYTHONPATH": f"{hook}{os.pathsep}{path}"}


def _words(texts: Sequence[str]) -> str:
    return " ".join(quote(os.fsencode(text), safe="") for text in texts)
