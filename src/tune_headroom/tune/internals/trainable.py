"""What runs inside a trial's actor, as a base class put in front of the user's trainable."""

import gc
import time
import types
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.air.constants import TIME_THIS_ITER_S
from ray.train._internal.session import _TrainSession, get_session
from ray.tune import Trainable
from ray.tune.result import RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.trainable import FunctionTrainable

from tune_headroom.core.oom import recognise
from tune_headroom.node.gatekeeper import Gatekeeper
from tune_headroom.node.slot import slot_path, sweep_directory
from tune_headroom.tune.failures import setup_failure

RESULT_KEY = "headroom"
SAVE_ME = "headroom_wants_checkpoint"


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

    @property
    def suspended(self) -> float:
        return float(self.keeper.slot.suspended_seconds) if self.keeper else 0.0

    def figures(self) -> dict[str, float]:
        if self.keeper is not None:
            self.keeper.at_report()
        # A trial can be over between two of the agent's looks.
        if psutil.LINUX:
            memory = self._process.memory_info()
            borrowed = self.keeper.slot.borrowed if self.keeper else 0
            self._own_peak = max(self._own_peak, memory.rss - memory.shared - borrowed)
        host, gpu, worked = self._own_peak, 0, time.monotonic() - self._began
        if self.keeper is not None:
            slot = self.keeper.slot
            worked = slot.worked(time.monotonic())
            if slot.gate_for == slot.lease and slot.peaks_epoch == slot.epoch:
                host, gpu = max(host, slot.host_peak), slot.gpu_peak
        return {
            "attempt": self.ticket.attempt,
            "host_peak": host,
            "gpu_peak": gpu,
            "worked_s": worked,
        }


class Gated(Trainable):
    _headroom_savable: bool

    def __init__(self, *args: Any, headroom: Pass, **kwargs: Any) -> None:
        keeper = None
        # Without a slot the trial runs unguarded, which is better than not at all.
        with suppress(OSError):
            directory = sweep_directory(headroom.sweep, ray.get_runtime_context().get_node_id())
            keeper = Gatekeeper(slot_path(directory, headroom.worker), gpus=headroom.gpus)
        self._headroom = _Attempt(headroom, keeper)
        try:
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
        session = get_session() if isinstance(self, FunctionTrainable) else None
        if session is not None:
            session.stop_event.set()
            session.continue_lock.release()

    def train(self) -> dict[str, Any]:
        attempt = self._headroom
        if attempt.keeper is not None:
            savable = self._headroom_savable
            unsaved = self._iterations_since_restore and not attempt.saved
            if savable and unsaved and not attempt.asked_to_be_saved and attempt.keeper.is_held:
                attempt.asked_to_be_saved = True
                return {SAVE_ME: True, SHOULD_CHECKPOINT: True}
            attempt.keeper.pass_gate(saved=attempt.saved and attempt.resumable, savable=savable)
        attempt.saved = attempt.asked_to_be_saved = False
        result: dict[str, Any] = super().train()
        return result

    def step(self) -> dict[str, Any]:
        attempt = self._headroom
        first = isinstance(self, FunctionTrainable) and not self._iterations_since_restore
        session: Any = get_session() if first else None
        if session is not None:
            session.__class__, session.looked = _WatchedSession, False
        began, suspended = time.time(), attempt.suspended
        result = super().step()
        if not isinstance(result, dict):
            return result
        if session is not None:
            attempt.resumable = session.looked
            if attempt.ticket.replays and not session.looked:
                # It was handed a checkpoint, perhaps, but has begun again from nothing.
                self._iteration, self._time_total = 0, 0.0
        result = {**result, RESULT_KEY: attempt.figures()}
        if attempt.suspended > suspended and RESULT_DUPLICATE not in result:
            worked = time.time() - began - (attempt.suspended - suspended)
            result.setdefault(TIME_THIS_ITER_S, max(worked, 0.0))
        return result

    def save(self, *args: Any, **kwargs: Any) -> Any:
        saved = super().save(*args, **kwargs)
        self._headroom.saved = getattr(saved, "checkpoint", None) is not None
        return saved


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
