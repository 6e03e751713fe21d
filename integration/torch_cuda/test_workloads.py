"""The benchmarks' trials really train on the stand-in, at the sizes and times that are planned."""

import pytest

from benchmarks.workloads import WORKLOADS

TRIAL = """
import json, os, torch
from unittest import mock
from torch.optim.optimizer import register_optimizer_step_post_hook
from benchmarks.policies import _training
from benchmarks.workloads import WORKLOADS

workload, seen = WORKLOADS[os.environ["WORKLOAD"]], mock.Mock()
register_optimizer_step_post_hook(lambda *_: seen.step())
with mock.patch("integration.fakegpu.cuda.work"):
    _training(workload)(workload, workload.configs(0)[0] | {"batch": 32}, seen)
seconds = sum(call.args[0] for call in seen.worked.call_args_list)
peak = torch.cuda.max_memory_allocated() / 2**20
print(json.dumps([seen.step.call_count, seen.report.call_count, seconds, peak]))
"""


@pytest.mark.parametrize("card_sizes", [[12]])
@pytest.mark.parametrize(
    ("name", "expected_steps"), [("evaluation", 64), ("lightning", 32), ("trainer", 32)]
)
def test_a_trial_steps_reports_twice_and_is_as_large_as_planned(run_script, name, expected_steps):
    workload = WORKLOADS[name]
    config = workload.configs(0)[0] | {"batch": 32}
    steps, reports, seconds, peak = run_script(TRIAL, WORKLOAD=name)
    assert (steps, reports) == (expected_steps, 2)
    assert seconds >= 30
    assert workload.peak_mib(config) - workload.process_mib == pytest.approx(peak, rel=0.15)
