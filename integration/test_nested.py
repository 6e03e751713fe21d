"""Memory that a trial holds outside its own process."""

import numpy as np
import psutil
import pytest
from ray import tune

from integration.contract_trainables import LIMIT, with_actor, with_data, with_task
from tune_headroom import MemoryAwareScheduler
from tune_headroom.units import MiB


def peaks(results):
    return [result.metrics["headroom"]["host_peak"] / MiB for result in results]


@pytest.mark.parametrize("trainable", [with_actor, pytest.param(with_task, marks=pytest.mark.slow)])
def test_a_trial_is_charged_for_its_helper_and_evicting_it_frees_that(cluster, lab, trainable):
    results = lab.fit(
        trainable,
        {
            "mib": tune.grid_search([600, 150]),
            "seconds": tune.sample_from(lambda c: c["mib"] / 100),
        },
        scheduler=MemoryAwareScheduler(config=LIMIT),
        max_concurrent_trials=1,
    )
    large, small = results
    assert large.metrics["headroom"]["too_large"]
    assert small.metrics["headroom"]["attempt"] == 1
    assert 150 + 60 < peaks([small])[0] < 480
    assert len(lab.events("step")) == 1
    assert not psutil.pid_exists(lab.events("helper")[0]["pid"])


@pytest.mark.slow
def test_shared_data_counts_once_and_a_copy_for_each_trial(cluster, lab):
    data = np.ones(150 * MiB // 8)
    results = lab.fit(
        tune.with_parameters(with_data, data=data),
        {"copy": tune.grid_search([False, False, True])},
        scheduler=MemoryAwareScheduler(),
    )
    reader, other_reader, copier = peaks(results)
    assert abs(reader - other_reader) < 30
    assert copier - reader == pytest.approx(150, abs=30)
    assert reader < 150
