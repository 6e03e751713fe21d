"""What a sweep's journal is good for: an estimate of a capped run, and the next sweep's start."""

from dataclasses import replace

import pytest

from simulator import FixedCap, Hardware, Scenario
from tests.simulator.faulty import scenario
from tests.simulator.journalled import Journalled
from tests.simulator.sweeps import ROOM, decided, job
from tune_headroom.report import replay
from tune_headroom.report.summary import summarise

SIZES = [300, 900, 500, 200, 1300, 400, 700, 250, 600, 350]


def sweep(data=1.0, *, cores=0.0, seconds=60, **options):
    """Its configs are the same whatever the size of its `data`."""
    jobs = [
        replace(
            job(f"t{n}", mib * data, seconds=seconds, cores=cores, **options), settings={"w": mib}
        )
        for n, mib in enumerate(SIZES)
    ]
    on_card = options.get("pool") == "gpu"
    nodes = [Hardware(ROOM, slots=8, cores=3, cards=(ROOM,) * on_card)]
    return Scenario(jobs=jobs, nodes=nodes, gpus=0.125 * on_card)


def ran(plan, after=None):
    guesses = after and ran(after).guesses()
    jobs = [replace(j, hints=guesses.hints(j.settings)) for j in plan.jobs] if after else plan.jobs
    driver = Journalled(replace(plan, jobs=jobs))
    for course in guesses.courses() if after else ():
        driver.runtime.handle(course)
    assert len(driver.run().finished) == len(jobs)
    return driver


@pytest.mark.parametrize("options", [{}, {"cores": 1.0}, {"cores": 0.5}, {"pool": "gpu"}])
def test_the_cap_is_safe_and_its_time_is_foreseen(options):
    plan = sweep(1.3, **options)
    history = ran(plan).history()
    capped = FixedCap(plan, cap := replay.safe_cap(history)).run()
    assert (cap, capped.kills) == (3 if "pool" in options else 2, 0)
    assert replay.seconds_under(history, cap) == pytest.approx(capped.seconds, rel=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_a_summary_counts_what_happened(seed):
    driver = Journalled(scenario(seed, mishaps=False))
    outcome = driver.run()
    lines, trials = summarise(history := driver.history()), history.trials.values()
    assert len(lines) == 5
    assert lines[0].endswith(": 6 complete.")
    assert history.seconds == pytest.approx(outcome.seconds)
    assert sum(trial.reruns for trial in trials) == outcome.restarts
    repeated = sum(trial.repeated for trial in trials)
    assert repeated >= outcome.wasted - 0.01 and bool(repeated) <= outcome.restarts
    for trial in trials:
        assert sorted(trial.events, key=lambda event: event.time) == trial.events


@pytest.mark.parametrize("pool", ["host", "gpu"])
def test_a_warm_sweep_fills_the_pool_at_once(pool):
    plan = sweep(0.5, pool=pool)
    cold, warm = ran(plan).outcome, ran(plan, after=plan).outcome
    at_once = [sum(at < 20 for at in outcome.started_at.values()) for outcome in (cold, warm)]
    assert at_once[0] < at_once[1] == 8
    assert not warm.restarts


@pytest.mark.parametrize("pool", ["host", "gpu"])
def test_one_measurement_overrides_guesses_from_half_the_data(pool):
    driver = ran(sweep(2, pool=pool), after=sweep(pool=pool))
    assert driver.outcome.seconds < 1.2 * ran(sweep(2, pool=pool)).outcome.seconds
    admits = [admit for admit in decided(driver, "admit") if pool in admit.reason.lower()]
    [reserved] = (admit.bytes for admit in admits if admit.trial == "t8")
    assert reserved == pytest.approx(driver.scenario.jobs[8].peak(pool), rel=0.1)
    assert pool == "gpu" or not driver.outcome.kills


def test_no_config_is_declined_on_an_earlier_sweeps_word():
    larger = replace(sweep(10), nodes=[Hardware(10 * ROOM)])
    assert not decided(ran(sweep(), after=larger), "decline")
