import math

import pytest

from tune_headroom.estimate import Estimate


def test_quantiles_are_log_normal_by_default():
    estimate = Estimate(100, 0.5)
    assert estimate.upper(0.025) == pytest.approx(100 * math.exp(0.98), rel=1e-3)
    assert estimate.lower(0.025) == pytest.approx(100 * math.exp(-0.98), rel=1e-3)


@pytest.mark.parametrize("risk", [0, 1, math.nan])
def test_risk_must_be_a_probability(risk):
    with pytest.raises(ValueError, match="between 0 and 1"):
        Estimate(1, 1).upper(risk)


def test_a_bound_cuts_off_what_lies_below_it():
    estimate = Estimate(100, 0.5)
    assert estimate.at_least(100).upper(0.1) == pytest.approx(estimate.upper(0.05), rel=0.01)
    assert estimate.at_least(1).upper(0.1) == pytest.approx(estimate.upper(0.1), rel=0.01)


def test_a_bound_that_refutes_the_estimate_keeps_a_margin():
    estimate = Estimate(100, 0.05).at_least(1000)
    assert 1000 <= estimate.lower(0.01) < estimate.median < estimate.upper(0.1) < 1100


def test_only_wide_margins_are_compressed_past_the_knee():
    narrow, wide = (Estimate(100, spread, knee=100, give=0.2) for spread in (0.01, 1))
    assert narrow.upper(0.1) == pytest.approx(Estimate(100, 0.01).upper(0.1), rel=1e-3)
    assert 100 < wide.upper(0.1) < wide.upper(0.01) < 200
