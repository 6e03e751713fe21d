"""Which cards a value of CUDA_VISIBLE_DEVICES selects, by CUDA's own rules."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Listing devices creates no context, but a process that has called cuInit can no longer fork
# children that use CUDA, and reads CUDA_VISIBLE_DEVICES only once.
_LIST_DEVICES = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    sys.exit(1)
for index in range(count.value):
    if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw, device):
        sys.exit(1)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


@dataclass(frozen=True, slots=True)
class Slice:
    """A MIG instance."""

    uuid: str
    gpu_instance: int
    compute_instance: int


@dataclass(frozen=True, slots=True)
class PhysicalCard:
    uuid: str
    slices: tuple[Slice, ...] = ()

    @property
    def default_uuid(self) -> str:
        """A process that asks for a partitioned card gets its first instance."""
        return self.slices[0].uuid if self.slices else self.uuid


def select(cuda_visible_devices: str | None, cards: Sequence[PhysicalCard]) -> dict[str, str]:
    """Map each entry that counts to the UUID it selects. `cards` are in CUDA's order."""
    if cuda_visible_devices is None:
        return {str(index): card.default_uuid for index, card in enumerate(cards)}
    selected: dict[str, str] = {}
    by_uuid = cuda_visible_devices.startswith(("GPU-", "MIG-"))  # The first entry decides.
    for entry in cuda_visible_devices.split(","):
        matches = _by_uuid(entry, cards) if by_uuid else _by_index(entry, cards)
        if len(matches) != 1:
            break
        if matches[0] in selected.values():
            return {}  # CUDA refuses to start when a card is named twice.
        selected[entry] = matches[0]
    return selected


def _by_index(entry: str, cards: Sequence[PhysicalCard]) -> list[str]:
    index = re.match(r"\s*\+?([0-9]+)", entry)
    return [card.default_uuid for card in cards[int(index[1]) :][:1]] if index else []


def _by_uuid(entry: str, cards: Sequence[PhysicalCard]) -> list[str]:
    if path := re.fullmatch(r"MIG-(GPU-[^/]+)/([0-9]+)/([0-9]+)", entry):
        return [
            part.uuid
            for card in cards
            for part in card.slices
            if _abbreviates(path[1], card.uuid)
            and (part.gpu_instance, part.compute_instance) == (int(path[2]), int(path[3]))
        ]
    return [card.default_uuid for card in cards if _abbreviates(entry, card.uuid)] + [
        part.uuid for card in cards for part in card.slices if _abbreviates(entry, part.uuid)
    ]


def _abbreviates(entry: str, uuid: str) -> bool:
    """CUDA takes either prefix for either kind, and stops reading after a whole UUID."""
    digits = entry[4 : len(uuid)].lower()
    return entry.startswith(("GPU-", "MIG-")) and digits != "" and uuid[4:].startswith(digits)


def ask_cuda_order(environ: Mapping[str, str]) -> list[str] | None:
    """Every card's UUID as CUDA numbers them under `environ`, or None if CUDA will not say."""
    try:
        listing = subprocess.run(
            [sys.executable, "-S", "-c", _LIST_DEVICES],
            env={name: value for name, value in environ.items() if name != "CUDA_VISIBLE_DEVICES"},
            capture_output=True,
            text=True,
            timeout=20,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.stdout.split()
