"""The simulated machine, under the rivals: they add nothing of their own."""

import pytest

from simulator import FixedCap, Hardware, Headroom, Lags, Oracle, Scenario
from tests.simulator.sweeps import ROOM, job, jobs
from tune_headroom.units import GiB

EXACT = Lags(jitter=0, touch_rate=GiB)


def sweep(trials, **options):
    return Scenario(jobs=trials, lags=EXACT, **{"nodes": [Hardware(ROOM)], **options})


def test_a_trial_takes_its_start_up_its_pages_and_its_steps():
    outcome = FixedCap(sweep(jobs([2048])), 1).run()
    assert outcome.seconds == pytest.approx(EXACT.launch + EXACT.startup_cpu + 2 + 8, abs=0.01)


def test_actors_that_start_together_share_the_cores():
    started = FixedCap(sweep(jobs([0] * 6)), 6).run().started_at
    assert min(started.values()) == pytest.approx(EXACT.launch + 3 * EXACT.startup_cpu, abs=0.01)


@pytest.mark.parametrize("pool", ["host", "gpu"])
def test_a_cap_that_is_too_high_kills_and_the_oracle_does_not(pool):
    nodes = [Hardware(ROOM, cards=(ROOM,))]
    scenario = sweep(jobs([1500] * 3, pool=pool), nodes=nodes, gpus=0.25 * (pool == "gpu"))
    assert FixedCap(scenario, 3).run().kills > 0
    assert FixedCap(scenario, 2).run().kills == Oracle(scenario).run().kills == 0


def test_a_checkpoint_keeps_the_work_of_a_killed_trial():
    trials = jobs([2200] * 2, shares=(0.1, 0.1, 1))
    assert FixedCap(sweep(trials), 2).run().wasted > 3.9
    assert FixedCap(sweep(trials, checkpoints=True), 2).run().wasted < 2


def test_the_worse_trials_are_stopped_at_a_rung():
    trials = [job(f"t{loss}", 100, loss=loss) for loss in range(3)]
    assert FixedCap(sweep(trials, rungs=(1,)), 1).run().useful == 8 + 2 + 2


def events_in(scenario):
    driver, events = Headroom(scenario), []
    step = driver.clock.step
    driver.clock.step = lambda: events.append(None) or step()
    assert not driver.run().stalled
    return len(events)


def test_trials_a_thousand_times_as_long_take_about_as_many_events():
    short, long = (events_in(sweep(jobs([500] * 8, seconds=seconds))) for seconds in (3, 3600))
    assert long < 3 * short
