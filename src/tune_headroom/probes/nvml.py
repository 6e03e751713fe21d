"""Readings of NVIDIA cards. The only module that touches NVML, which creates no CUDA context."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from tune_headroom.probes.visible import PhysicalCard, Slice, ask_cuda_order, select

# For a function that the driver lacks. It is no NVMLError, and older bindings do not have it.
_MISMATCH = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError_FunctionNotFound)
_ERRORS = (pynvml.NVMLError, _MISMATCH)
_NO_DRIVER = (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded)
_UNSUPPORTED = (
    pynvml.NVMLError_NotSupported,
    pynvml.NVMLError_NoPermission,
    pynvml.NVMLError_FunctionNotFound,
    _MISMATCH,
)
_READ_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class CardReading:
    uuid: str
    name: str
    ray_id: str
    """The id that `ray.get_gpu_ids()` and Ray's CUDA_VISIBLE_DEVICES give this card."""
    total: int
    """Usable bytes: without the driver's reserve."""
    free: int
    processes: dict[int, int | None]
    """Bytes by pid, None where unknown. In a container the pids may be the host's, or missing."""
    unified: bool = False
    """The card has no memory of its own, so `total` and `free` are 0: the host pool covers it."""
    mps_clients: frozenset[int] = frozenset()
    busy: bool = False
    """It has run a kernel within the last second or so."""


class CardProbe:
    """The cards visible to a job whose raylet has the environment `environ`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._faults: dict[str, str] = {}
        self._faults_told = 0
        self._devices: dict[str, tuple[Any, str]] = {}
        self._started = False
        self._physical: list[PhysicalCard] = []
        try:
            pynvml.nvmlInit()
            self._started = True
            self._physical = self._in_cuda_order(self._find_cards(), environ)
        except _NO_DRIVER:
            pass
        except pynvml.NVMLError_LibRmVersionMismatch:
            self._faults["driver"] = (
                "GPU memory cannot be read: the NVIDIA driver and its NVML library are different "
                "versions. This usually follows a driver update, and a reboot cures it."
            )
        except _ERRORS as error:
            self._faults["driver"] = f"GPU memory cannot be read: NVML did not start ({error})."
        self._visible = select(environ.get("CUDA_VISIBLE_DEVICES"), self._physical)
        entries = (*select(None, self._physical).items(), *self._visible.items())
        self._ids = {uuid: entry for entry, uuid in entries}

    @property
    def visible(self) -> list[str]:
        """The job's cards, in Ray's order."""
        return list(self._visible.values())

    @property
    def reachable(self) -> list[str]:
        """Also those that a trial would see if it set CUDA_VISIBLE_DEVICES itself."""
        return list(dict.fromkeys([*self.visible, *self._ids]))

    def read(self, uuids: Iterable[str] | None = None) -> list[CardReading]:
        """These cards or the job's, less any that cannot be read."""
        readings = []
        for uuid in self.visible if uuids is None else uuids:
            if uuid not in self._devices:
                continue
            try:
                readings.append(self._read_card(self._ids[uuid], uuid))
            except _ERRORS as error:
                if uuid in self.visible:
                    label = f"{self._ids[uuid]} ({self._devices[uuid][1]})"
                    self._note_unreadable(uuid, label, error)
        return readings

    def free(self, uuids: Iterable[str]) -> list[int]:
        """Each card's free bytes, at a fraction of the cost of `read`."""
        with suppress(*_ERRORS):
            return [_read_memory(self._devices[u][0])[1] for u in uuids if u in self._devices]
        return []

    def resolve(self, cuda_visible_devices: str | None) -> list[str]:
        """The UUIDs of the cards that a process with this value uses, its first card first."""
        return list(select(cuda_visible_devices, self._physical).values())

    def faults(self) -> list[str]:
        """One message for each fault met since the last call."""
        news = list(self._faults.values())[self._faults_told :]
        self._faults_told += len(news)
        return news

    def close(self) -> None:
        self._devices.clear()
        if self._started:
            self._started = False
            with suppress(*_ERRORS):
                pynvml.nvmlShutdown()

    def _find_cards(self) -> list[PhysicalCard]:
        cards = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                cards.append(PhysicalCard(self._register(handle), self._find_slices(handle)))
            except pynvml.NVMLError_NoPermission:
                continue  # Fenced off by a device cgroup, so CUDA does not number it either.
            except _ERRORS as error:
                cards.append(PhysicalCard(f"unreadable-{index}"))  # Later cards keep their numbers.
                self._note_unreadable(cards[-1].uuid, str(index), error)
        return cards

    def _find_slices(self, card: Any) -> tuple[Slice, ...]:
        try:
            mode, _pending = pynvml.nvmlDeviceGetMigMode(card)
        except _UNSUPPORTED:
            return ()
        if mode != pynvml.NVML_DEVICE_MIG_ENABLE:
            return ()
        slices = []
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
                slices.append(
                    Slice(
                        self._register(handle),
                        pynvml.nvmlDeviceGetGpuInstanceId(handle),
                        pynvml.nvmlDeviceGetComputeInstanceId(handle),
                    )
                )
        return tuple(slices)

    def _register(self, handle: Any) -> str:
        uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self._devices[uuid] = handle, pynvml.nvmlDeviceGetName(handle)
        return uuid

    def _in_cuda_order(
        self, cards: list[PhysicalCard], environ: Mapping[str, str]
    ) -> list[PhysicalCard]:
        """NVML goes by bus; CUDA by default puts the fastest first, and goes by bus on a tie."""
        models = {self._devices[card.uuid][1] for card in cards if card.uuid in self._devices}
        if len(models) < 2 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return cards
        order = ask_cuda_order({**os.environ, **environ, "CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
        if order is None:
            self._faults["order"] = (
                "This node has different GPU models and CUDA would not say how it numbers them, "
                "so cards may be mixed up. Set CUDA_DEVICE_ORDER=PCI_BUS_ID before starting Ray."
            )
            return cards
        rank = {uuid: index for index, uuid in enumerate(order)}
        return sorted(cards, key=lambda card: rank.get(card.uuid, len(rank)))

    def _read_card(self, ray_id: str, uuid: str) -> CardReading:
        handle, name = self._devices[uuid]
        memory = _read_memory(handle)
        # An allocation between the two calls would look like a stranger's, so read until still.
        for _ in range(_READ_ATTEMPTS):
            processes, mps_clients = self._read_processes(handle)
            before, memory = memory, _read_memory(handle)
            if memory == before:
                break
        total, free = memory
        busy = False
        with suppress(*_UNSUPPORTED):
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu > 0
        return CardReading(
            uuid, name, ray_id, total, free, processes, total == 0, mps_clients, busy
        )

    def _read_processes(self, handle: Any) -> tuple[dict[int, int | None], frozenset[int]]:
        """All of them, and the clients of MPS among them."""
        processes: dict[int, int | None] = {}
        with suppress(*_UNSUPPORTED):
            processes |= _by_pid(pynvml.nvmlDeviceGetMPSComputeRunningProcesses(handle))
        mps_clients = frozenset(processes)
        # One that both draws and computes is in two lists, with all its bytes in each.
        with suppress(*_UNSUPPORTED):
            processes |= _by_pid(pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
        try:
            processes |= _by_pid(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        except _UNSUPPORTED:
            self._faults.setdefault(
                "processes",
                "This NVIDIA driver does not list a card's processes, so each trial's GPU memory "
                "is worked out from its framework's counters and changes in the card's total.",
            )
        return processes, mps_clients

    def _note_unreadable(self, uuid: str, label: str, error: Exception) -> None:
        lost = isinstance(error, pynvml.NVMLError_GpuIsLost)
        state = "is lost: it has dropped off the bus" if lost else f"cannot be read ({error})"
        self._faults.setdefault(uuid, f"GPU {label} {state}. Check it with nvidia-smi.")


def read_cards(environ: Mapping[str, str] = os.environ) -> list[CardReading]:
    """One reading of the cards visible to this process."""
    with closing(CardProbe(environ)) as probe:
        return probe.read()


def _read_memory(handle: Any) -> tuple[int, int]:
    """Usable and free bytes; both 0 for a card that shares the host's memory."""
    with suppress(*_UNSUPPORTED):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        return memory.total - memory.reserved, memory.free
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)  # Old drivers count the reserve as used.
    except pynvml.NVMLError_NotSupported:
        return 0, 0
    return memory.total, memory.free


def _by_pid(entries: list[Any]) -> dict[int, int | None]:
    """Some sandboxes give every process the same pid, and then whose bytes they are is unknown."""
    sizes: dict[int, int | None] = {}
    for entry in entries:
        sizes[entry.pid] = None if entry.pid in sizes else entry.usedGpuMemory
    return sizes
