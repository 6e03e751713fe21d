"""The process of one run: `python -m benchmarks.sweep FOLDER`. `launch` starts and ends it."""

import json
import sys
import time
import traceback
from pathlib import Path

import tensorboardX  # noqa: F401 (Tune's logger would load it, and torch with it, out of the room)
from ray import tune

from benchmarks.policies import prepare_tuner
from benchmarks.run_folder import RunFolder, publish
from benchmarks.runs import Run
from benchmarks.scarce_ray import start_ray, start_scarce_ray
from benchmarks.workloads import WORKLOADS
from tune_headroom.units import MiB

_ORACLES_MARGIN = 128 * MiB
"""The driver and Ray's own processes grow in a sweep. Without this the oracle suffers kills."""


def sweep(folder: RunFolder) -> None:
    order = json.loads(folder.order.read_text())
    run = Run(**order["run"])
    workload = WORKLOADS[run.workload]
    arguments = prepare_tuner(run, storage=folder.path, log=folder.trial_log)

    room = workload.room_mib * MiB
    ballast = _fill_card_but_for(room) if order["real_card"] else None
    if workload.pool == "gpu":
        start_ray(num_cpus=workload.cpus, num_gpus=1)
    else:
        room = start_scarce_ray(
            room=room,
            ray_footprint=order["ray_footprint"],
            num_cpus=workload.cpus,
            _memory=room - _ORACLES_MARGIN if run.policy == "oracle" else None,
        )
    tuner = tune.Tuner(**arguments)

    publish(folder.started, {"room_mib": room / MiB})
    start = time.monotonic()
    try:
        results = tuner.fit()
    except Exception as error:
        seconds = time.monotonic() - start
        traceback.print_exc()
        outcome = {"ending": "aborted", "error": repr(error)[:300]}
    else:
        seconds = time.monotonic() - start
        errors = [repr(error)[:300] for error in results.errors]
        outcome = {"ending": "completed", "error": errors[0] if errors else None}
    publish(folder.outcome, {**outcome, "seconds": seconds})
    del ballast


def _fill_card_but_for(room: int) -> object:
    """What the driver holds is no part of a card's capacity, so trials meet a smaller card."""
    import torch

    free, _ = torch.cuda.mem_get_info()
    if free < room:
        raise SystemExit(f"This workload needs {room // MiB} MiB of a card, and has {free // MiB}.")
    return torch.empty(free - room, dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    sweep(RunFolder(Path(sys.argv[1])))
    sys.stdin.read()  # Stay, so that the launcher can find Ray's processes and end them at once.
