import pytest

from tune_headroom.estimate.growth import GrowthModel, Trace
from tune_headroom.units import MiB

BASE = 100 * MiB


def traced(*mibs):
    trace = Trace(BASE)
    for index, mib in enumerate(mibs):
        trace.measure(index + 0.01, BASE + mib * MiB)
        trace.report(index + 1)
    return trace


def learned(*mibs):
    model = GrowthModel()
    model.learn(traced(*mibs).curve(len(mibs)))
    return model


def test_noise_does_not_count_as_growth():
    assert traced(500, 503).is_steady
    assert not traced(500, 600).is_steady


def test_a_long_trial_is_steady_well_into_the_step_after_its_last_rise():
    trace = Trace(BASE)
    trace.measure(1, 500 * MiB)
    trace.measure(600, 500 * MiB)
    trace.report(1)
    trace.measure(610, 500 * MiB)
    assert not trace.is_steady
    trace.measure(760, 500 * MiB)
    assert trace.is_steady


def test_brief_peaks_count_for_little_in_its_usual_use_and_in_its_curve():
    trace, worked = Trace(), 0.0
    rise = [(0.1, mib) for mib in range(10_000, 20_000, 100)]
    for seconds, mib in [*rise, (60, 20_000), (1, 10_000), (500, 10_000)] * 2:
        worked += seconds
        trace.measure(worked, max(trace.peak, mib * MiB))
        trace.note_use(worked, mib * MiB)
    assert trace.usual == pytest.approx(11_000 * MiB, rel=0.06)
    assert trace.curve(worked).usual[-1] == pytest.approx(0.5, abs=0.01)


def test_only_growth_is_scaled_and_only_as_of_the_latest_report():
    trace = traced(200)
    trace.measure(1.5, BASE + 300 * MiB)
    assert trace.scaled(2) == BASE + 600 * MiB
    assert trace.reported(2) == BASE + 400 * MiB


def test_growth_to_come_follows_the_trials_that_ended():
    model = learned(100, 200, 300, 400)
    assert [model.after_reports(reports).typical for reports in (1, 2, 4)] == pytest.approx(
        [4, 2, 1]
    )
    assert model.is_late
    assert not learned(400, 400, 400, 400).is_late


def test_nothing_is_lent_if_one_of_a_few_trials_took_all_at_once():
    model = learned(100, 200, 300, 400)
    assert model.peak[0] == 0.25
    model.learn(traced(400, 400).curve(2))
    assert model.peak[0] == 1


def test_a_trial_that_hardly_grew_has_no_shape():
    assert traced(1, 2).curve(2) is None


def test_a_long_trace_stays_small():
    trace = traced(*(int(100 * 1.03**step) for step in range(600)))
    assert len(trace.by_time) + len(trace.by_report) < 200
