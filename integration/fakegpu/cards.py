"""The test's side of the stand-in cards: set them up, flip their switches, read the truth."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from integration.fakegpu import library
from tune_headroom.units import GiB, MiB

MAX_CARDS = 8
SWITCHES = {
    "foreign_pids": "processes are listed under another namespace's pids, as in Docker",
    "no_sizes": "processes are listed without sizes, as on WSL2 and Windows",
    "no_process_list": "no process is listed",
    "old_driver": "the calls for process lists and the driver's reserve do not exist",
    "mig": "each card is two MIG instances, and the card itself may not be read",
    "mps": "processes are listed only as MPS clients",
    "unified": "cards report no memory of their own",
    "driver_mismatch": "NVML does not start",
    "fastest_last": "cards are different models, which CUDA numbers in reverse",
    "hung": "a call for a card's memory does not return",
    "cuda_broken": "libcuda does not start",
    **{f"lost_{index}": "that card has dropped off the bus" for index in range(MAX_CARDS)},
}
_REPOSITORY = Path(__file__).parents[2]


class FakeCards:
    """Cards with `sizes` usable bytes each, for the processes started with `env`.

    A process pays `context` bytes on each card it touches. What it holds is released
    `release_lag` seconds after its death is first noticed. With `pytorch`, the CUDA build of
    PyTorch that this interpreter has runs on them: see `runtime.c`.
    """

    def __init__(
        self,
        directory: str | Path,
        sizes: Sequence[int] = (8 * GiB,),
        *,
        context: int = 300 * MiB,
        release_lag: float = 0.0,
        pytorch: bool = False,
        **switches: bool,
    ) -> None:
        if not 1 <= len(sizes) <= MAX_CARDS:
            raise ValueError(f"There must be 1 to {MAX_CARDS} cards, not {len(sizes)}.")
        self.directory = Path(directory).resolve()
        self.sizes = tuple(sizes)
        self.context = context
        self._pytorch = pytorch
        self.directory.mkdir(parents=True, exist_ok=True)
        for name in (library.NVML, library.CUDA):
            (self.directory / name).unlink(missing_ok=True)
            (self.directory / name).symlink_to(library.build(pytorch))
        for device_file in ("nvidiactl", "nvidia-uvm"):
            (self.directory / device_file).write_bytes(b"\0")
        self._library = library.load(self.directory)
        self._path = os.fsencode(self.directory)
        self._library.fake_create(
            self._path,
            len(sizes),
            (ctypes.c_uint64 * len(sizes))(*map(int, sizes)),
            ctypes.c_uint64(context),
            ctypes.c_double(release_lag),
        )
        for switch, state in (dict.fromkeys(SWITCHES, False) | switches).items():
            self.set(switch, state)

    @property
    def env(self) -> dict[str, str]:
        """Variables to add to the environment of a process that is to see these cards."""

        def prepended(name: str, path: Path) -> dict[str, str]:
            return {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))}

        return {
            "FAKEGPU_DIR": str(self.directory),
            **prepended("LD_LIBRARY_PATH", self.directory),
            **prepended("PYTHONPATH", _REPOSITORY),
            **(prepended("LD_PRELOAD", self.directory / library.CUDA) if self._pytorch else {}),
        }

    @property
    def failures(self) -> int:
        """Allocations refused on all cards, also those that PyTorch survived by its retry."""
        return self._library.fake_failures(self._path)

    def used(self, card: int = 0) -> int:
        return self._library.fake_used(self._path, range(len(self.sizes))[card])

    def peak(self, card: int = 0) -> int:
        return self._library.fake_peak(self._path, range(len(self.sizes))[card])

    def uuid(self, card: int = 0, mig_instance: int | None = None) -> str:
        device = 0x10 + card if mig_instance is None else 0x20 + 0x10 * mig_instance + card
        text = ctypes.create_string_buffer(64)
        self._library.nvmlDeviceGetUUID(ctypes.c_void_p(device), text, len(text))
        return text.value.decode()

    def set(self, switch: str, on: bool = True) -> None:
        """Takes effect at once, in every process."""
        if switch not in SWITCHES:
            raise ValueError(f"No switch is called {switch!r}. Choose from {', '.join(SWITCHES)}.")
        if on:
            (self.directory / switch).touch()
        else:
            (self.directory / switch).unlink(missing_ok=True)
