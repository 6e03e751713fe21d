"""How far a local process has gone with a GPU, seen from outside it and without NVML."""

from contextlib import suppress
from pathlib import Path

import psutil


class CudaClients:
    """Reads /proc. Where we may not look, the answer is yes; of a dead process, no."""

    def opens_gpu(self, pid: int) -> bool:
        """True of any process that NVML could list, including those that only draw."""
        return _has_open(pid, ("nvidia", "dxg"))

    def started_cuda(self, pid: int) -> bool:
        """True from `torch.cuda.is_available()` on, and of forks from then.

        Under some drivers it is also true of a process that only has NVML open.
        """
        return _has_open(pid, ("nvidia-uvm", "dxg"))

    def has_context(self, pid: int) -> bool:
        """True once a context is complete, and never of forks. Takes milliseconds."""
        if not self.started_cuda(pid):
            return False
        try:
            mapped = Path(f"/proc/{pid}/maps").read_bytes()
        except OSError:
            return True
        # Without the control device among them, the mappings tell nothing (WSL2, sandboxes).
        return b"/nvidia-uvm" in mapped or b"/nvidiactl" not in mapped

    def name(self, pid: int) -> str | None:
        try:
            return "".join(filter(str.isprintable, psutil.Process(pid).name()))
        except psutil.Error:
            return None


def _has_open(pid: int, devices: tuple[str, ...]) -> bool:
    try:
        descriptors = list(Path(f"/proc/{pid}/fd").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return not psutil.LINUX and psutil.pid_exists(pid)
    except OSError:
        return True
    for descriptor in descriptors:
        with suppress(OSError):
            if descriptor.readlink().name.startswith(devices):
                return True
    return False
