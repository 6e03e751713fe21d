"""What runs inside a trial's actor, as a base class put in front of the user's trainable."""

import gc
import itertools
import threading
import time
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.air.constants import TIME_THIS_ITER_S, TRAINING_ITERATION
from ray.train._internal.session import _TrainSession, get_session
from ray.tune import Trainable
from ray.tune.result import RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.trainable import FunctionTrainable

from tune_headroom._ray.failures import setup_failure
from tune_headroom._ray.tune import unwinding
from tune_headroom.core.oom import recognise
from tune_headroom.faults import describe
from tune_headroom.forkserver.folders import sweep_directory
from tune_headroom.probes import frameworks
from tune_headroom.probes.cpu_clock import CpuClock
from tune_headroom.trial.gate import Gatekeeper
from tune_headroom.trial.slot import slot_path

RESULT_KEY = "headroom"
_SECOND_KEY = "tune_headroom"
SAVE_ME = "headroom_wants_checkpoint"
UNGUARDED = "headroom_unguarded"


def figures_key(result: Mapping[str, Any]) -> str:
    """Where our figures are, or would go. The trainable may have a `headroom` of its own."""
    found = result.get(RESULT_KEY)
    is_ours = isinstance(found, dict) and "attempt" in found
    return (
        _SECOND_KEY
        if _SECOND_KEY in result or (RESULT_KEY in result and not is_ours)
        else RESULT_KEY
    )


@dataclass(frozen=True)
class Origin:
    """Sent with an attempt's first result."""

    loaded: bool
    """It has asked for the Tune checkpoint that it was handed."""
    numbers_itself: bool
    """It reports a `training_iteration` of its own."""
    savable: bool
    """It has a use for Tune checkpoints, though it may have had none to load."""


@dataclass(frozen=True)
class Pass:
    """What an actor is told of its lease."""

    sweep: str
    worker: int
    lease: int
    gpus: float
    attempt: int
    enforce: bool
    replays: bool
    """It is our doing that the trial runs again."""
    clean: bool
    """It is not to meet the files that an earlier attempt left in its working directory."""
    guard_card: bool


class _WatchedSession(_TrainSession):
    """Notes whether the user's function looks for a checkpoint to take up from."""

    looked = False

    @property
    def loaded_checkpoint(self) -> Any:
        self.looked = True
        return self.__dict__["loaded_checkpoint"]

    @loaded_checkpoint.setter
    def loaded_checkpoint(self, checkpoint: Any) -> None:
        self.__dict__["loaded_checkpoint"] = checkpoint


class _Attempt:
    def __init__(self, ticket: Pass, keeper: Gatekeeper | None) -> None:
        self.ticket = ticket
        self.keeper = keeper
        self.saved = False
        self.resumable = True
        self.asked_to_be_saved = False
        self._began = time.monotonic()
        self._process = psutil.Process()
        self._own_peak = 0
        if keeper is not None:
            keeper.begin(ticket.lease, wait=ticket.enforce)
        self._cpu = CpuClock()

    @property
    def suspended(self) -> float:
        """Seconds for which it was stopped between two reports."""
        slot = self.keeper.slot if self.keeper else None
        return float(slot.suspended_seconds + slot.card.waited) if slot else 0.0

    def figures(self) -> dict[str, Any]:
        if self.keeper is not None:
            self.keeper.at_report()
        # A trial can be over between two of the agent's looks.
        if psutil.LINUX:
            memory = self._process.memory_info()
            borrowed = self.keeper.slot.borrowed if self.keeper else 0
            self._own_peak = max(self._own_peak, memory.rss - memory.shared - borrowed)
        host, gpu, held, worked = self._own_peak, 0, 0.0, time.monotonic() - self._began
        if self.keeper is not None:
            slot = self.keeper.slot
            worked = slot.worked(time.monotonic())
            held = slot.gate_seconds + self.suspended
            if slot.gate_for == slot.lease and slot.peaks_epoch == slot.epoch:
                host, gpu = max(host, slot.host_peak), slot.gpu_peak
        return {
            "attempt": self.ticket.attempt,
            "host_peak": host,
            "gpu_peak": gpu,
            "worked_s": worked,
            "held_s": round(held, 3),
            "cpu_s": self._cpu.seconds(),
        }


class Gated(Trainable):
    _headroom_savable: bool

    def __init__(self, *args: Any, headroom: Pass, **kwargs: Any) -> None:
        self._headroom_busy = threading.Lock()
        self._headroom_evicted = False
        self._headroom_unguarded = keeper = None
        try:
            directory = sweep_directory(headroom.sweep, ray.get_runtime_context().get_node_id())
            path = slot_path(directory, headroom.worker)
            keeper = Gatekeeper(
                path,
                gpus=headroom.gpus,
                cards=ray.get_gpu_ids(),
                guard_card=headroom.guard_card,
                unwind=self._headroom_unwind,
            )
        except OSError as error:
            # Without a slot the trial runs unguarded, which is better than not at all.
            self._headroom_unguarded = describe(error)
        self._headroom = _Attempt(headroom, keeper)
        if headroom.clean:
            _set_aside(Path(kwargs["storage"].trial_working_directory))
        try:
            with _interruptible(self):
                super().__init__(*args, **kwargs)
        except Exception as error:
            # Only the text of an error in a constructor reaches the driver.
            if failure := recognise(error, used_gpu=headroom.gpus > 0):
                raise setup_failure(failure) from error
            raise

    def reset(self, new_config: dict[str, Any], *args: Any, **kwargs: Any) -> bool:
        ticket, keeper = kwargs.pop("headroom"), self._headroom.keeper
        if isinstance(self, FunctionTrainable):
            # This ends the last trial's function, so its memory is back before the gate.
            if not super().reset(new_config, *args, **kwargs):
                return False
            if keeper is not None and keeper.slot.gpu_held > 0:
                gc.collect()
            self._headroom = _Attempt(ticket, keeper)
            return True
        self._headroom = _Attempt(ticket, keeper)
        success: bool = super().reset(new_config, *args, **kwargs)
        if keeper is not None:
            keeper.forget_peaks()
        return success

    def headroom_rest(self) -> None:
        """A function that was stopped early keeps its memory until it is told to return."""
        if isinstance(self, FunctionTrainable):
            unwinding.wake_function()
        # What it holds after this is taken to outlive its trial.
        if (keeper := self._headroom.keeper) is not None and keeper.slot.gpu_held > 0:
            gc.collect()
            frameworks.release_cache()

    def _headroom_unwind(self) -> None:
        """On the gate's thread, once the trial has been evicted."""
        self._headroom_evicted = True
        if isinstance(self, FunctionTrainable):
            unwinding.unwind_function()
            return
        if self._headroom_busy.locked():
            unwinding.interrupt(threading.main_thread())
        with self._headroom_busy:
            self.cleanup()

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        facts: dict[str, Any] = super().get_auto_filled_metrics(*args, **kwargs)
        if kwargs.get("debug_metrics_only") and self._headroom_unguarded:
            facts[UNGUARDED] = self._headroom_unguarded
        return facts

    def train(self) -> dict[str, Any]:
        attempt = self._headroom
        with _interruptible(self):
            if attempt.keeper is not None:
                savable = self._headroom_savable
                unsaved = savable and self._iterations_since_restore and not attempt.saved
                if unsaved and not attempt.asked_to_be_saved and attempt.keeper.is_at_risk:
                    attempt.asked_to_be_saved = True
                    return {SAVE_ME: True, SHOULD_CHECKPOINT: True}
                attempt.keeper.pass_gate(saved=attempt.saved and attempt.resumable, savable=savable)
            attempt.saved = attempt.asked_to_be_saved = False
            result: dict[str, Any] = super().train()
            return result

    def step(self) -> dict[str, Any]:
        attempt, first = self._headroom, not self._iterations_since_restore
        session: Any = get_session() if first and isinstance(self, FunctionTrainable) else None
        if session is not None:
            session.__class__, session.looked = _WatchedSession, False
        began, suspended = time.time(), attempt.suspended
        result = super().step()
        if not isinstance(result, dict):
            return result
        if session is not None:
            attempt.resumable = session.looked
            if attempt.ticket.replays and not session.looked:
                # Should it have begun again from nothing, a stopper must not cut it short.
                self._iteration, self._time_total = 0, 0.0
        figures = attempt.figures()
        if first:
            savable = self._headroom_savable or (session is not None and session.looked)
            loaded = self._restored and attempt.resumable
            origin = Origin(loaded, TRAINING_ITERATION in result, savable)
            figures["origin"] = asdict(origin)
        result = {**result, _SECOND_KEY if RESULT_KEY in result else RESULT_KEY: figures}
        if attempt.suspended > suspended and RESULT_DUPLICATE not in result:
            worked = time.time() - began - (attempt.suspended - suspended)
            result.setdefault(TIME_THIS_ITER_S, max(worked, 0.0))
        return result

    def save(self, *args: Any, **kwargs: Any) -> Any:
        with _interruptible(self):
            saved = super().save(*args, **kwargs)
        self._headroom.saved = getattr(saved, "checkpoint", None) is not None
        return saved


@contextmanager
def _interruptible(actor: Gated) -> Iterator[None]:
    """Nothing that a trial returns or raises after its eviction may reach the driver."""
    sound = False
    try:
        with actor._headroom_busy:
            if not actor._headroom_evicted:
                yield
                # A function's later reports are dropped, so this one was made in time.
                sound = isinstance(actor, FunctionTrainable)
    finally:
        while actor._headroom_evicted and not sound:
            with suppress(unwinding.Evicted):
                time.sleep(1)


def _set_aside(folder: Path) -> None:
    if folder.exists():
        names = (folder.with_name(f"{folder.name}.abandoned-{n}") for n in itertools.count(1))
        folder.rename(next(name for name in names if not name.exists()))


def _can_be_saved(trainable: type[Trainable]) -> bool:
    """Whether it can be made to save at any step. A function cannot."""
    return not issubclass(trainable, FunctionTrainable) and all(
        getattr(trainable, name) is not getattr(Trainable, name)
        for name in ("save_checkpoint", "load_checkpoint")
    )


def gated(trainable: type[Trainable]) -> type[Trainable]:
    def fill(namespace: dict[str, Any]) -> None:
        namespace["__module__"] = trainable.__module__
        # Not to be asked of the actor's class, in which Ray has wrapped every method.
        namespace["_headroom_savable"] = _can_be_saved(trainable)

    return types.new_class(trainable.__name__, (Gated, trainable), exec_body=fill)
