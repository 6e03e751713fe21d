"""Reads what Tune's loggers wrote for a trial."""

import json
import struct
from pathlib import Path

import pandas as pd
from ray import tune
from tensorboardX.proto.event_pb2 import Event


def in_json(result, name, file="result.json"):
    lines = Path(result.path, file).read_text().splitlines()
    return [json.loads(line).get(name) for line in lines]


def in_csv(result, name):
    table = pd.read_csv(Path(result.path, "progress.csv"), float_precision="round_trip")
    return list(table[name])


def in_tensorboard(result, name):
    """As step and value."""
    points = []
    for path in sorted(Path(result.path).glob("events.out.tfevents.*")):
        data = path.read_bytes()
        while data:
            [length] = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            values = (value for value in event.summary.value if value.tag == f"ray/tune/{name}")
            points += [(event.step, value.simple_value) for value in values]
    return points


class Heard(tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(result)
