"""An environment in which an embedded Ray talks to nothing but 127.0.0.1."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RAY_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` sends one report even with usage stats off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Read on Linux too. In cluster mode Ray finds its own address by connecting to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """Yield the whole environment for a process that will import and start Ray.

    Even with usage stats off, Ray asks the cloud metadata addresses at every start unless
    ``~/ray_bootstrap_config.yaml`` exists. So the process gets a temporary home folder with that
    file, which is removed on exit: anything to keep needs a path outside ``~``.

    This is no firewall. The process's own code can still reach the network, and on a machine
    with TPUs Ray still asks the metadata server about them.
    """
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with tempfile.TemporaryDirectory(prefix="headroom-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield {
            **_folders_of_real_home(),
            **inherited,
            **_RAY_ON_LOOPBACK,
            "HOME": home,
            "USERPROFILE": home,
        }


def _folders_of_real_home() -> dict[str, str]:
    """Where Python, pyenv and Hugging Face would have looked, had home not moved."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "PYENV_ROOT": str(Path.home() / ".pyenv"),
        "HF_HOME": str(cache / "huggingface"),
    }
