from types import SimpleNamespace

import pytest

from tune_headroom.core.knowledge import Knowledge
from tune_headroom.core.ledger import Demand, Lease, Ticket
from tune_headroom.core.policy import Policy
from tune_headroom.core.sizing import Sizer
from tune_headroom.estimate.growth import STAGES, Curve, Trace
from tune_headroom.units import MiB

USABLE = 10_000 * MiB
SPIKE_AT_THE_END = Curve([0.5] * (STAGES - 1) + [1.0], [(1, 0.5), (10, 1.0)])


def ticket(sizer, name, width=1, hint=None):
    hints = {sizer.kind: hint * MiB} if hint else {}
    sizer.add(name, {"width": width}, hints.get(sizer.kind))
    return Ticket(name, Demand(), 0, 0.0, hints=hints)


def running(sizer, name, *peaks):
    """A lease that has reported once at each of `peaks`."""
    lease = Lease(1, ticket(sizer, name), None, 1, (), 0.0)
    lease.granted[sizer.kind] = sizer.claim(lease.ticket, USABLE)
    trace = lease.traces[sizer.kind] = Trace()
    for peak in peaks:
        lease.worked, lease.reports = lease.worked + 1, lease.reports + 1
        trace.measure(lease.worked, peak * MiB)
        trace.report(lease.reports)
    return lease


def teach(sizer, sizes, hint=None):
    for index, (width, mib) in enumerate(sizes):
        sizer.recall(ticket(sizer, f"past{index}", width, hint).trial, mib * MiB, True)


def test_an_unknown_trial_gets_a_share_of_a_host_but_all_of_a_card():
    host, card = Sizer("host", Policy()), Sizer("gpu", Policy())
    assert host.claim(ticket(host, "a"), USABLE) < USABLE / 4
    assert card.claim(ticket(card, "a"), USABLE) == USABLE


def test_a_hint_is_the_first_guess_and_measurement_overrides_it():
    sizer = Sizer("host", Policy())
    hinted = ticket(sizer, "a", hint=4000)
    assert sizer.claim(hinted, USABLE) == pytest.approx(4000 * MiB, rel=0.03)
    teach(sizer, [(1, 500)] * 3, hint=4000)
    assert sizer.claim(hinted, USABLE) == pytest.approx(500 * MiB, rel=0.1)


def test_one_small_result_does_not_make_the_next_trial_run_alone_on_a_card():
    sizer = Sizer("gpu", Policy())
    teach(sizer, [(1, 400)])
    assert 400 * MiB < sizer.claim(ticket(sizer, "a", width=8), USABLE) < USABLE / 2


def test_the_quickest_trial_is_not_trusted_while_the_rest_of_its_wave_has_yet_to_report():
    sizer = Sizer("host", Policy())
    slow = running(sizer, "slow", 80)
    slow.reports = 0
    sizer.review(slow, USABLE)
    teach(sizer, [(1, 100)])
    waiting = ticket(sizer, "waiting", width=2)
    wary = sizer.claim(waiting, USABLE)
    slow.reports = 1
    sizer.review(slow, USABLE)
    assert wary > 1.5 * sizer.claim(waiting, USABLE)


def test_a_retry_gets_at_least_what_its_failure_called_for():
    sizer = Sizer("host", Policy())
    retried = ticket(sizer, "a", hint=100)
    retried.record.retry_claims["host"] = 3000 * MiB
    assert sizer.claim(retried, USABLE) == 3000 * MiB


def test_a_growing_trial_is_no_evidence_but_a_steady_one_is():
    sizer = Sizer("host", Policy())
    sizer.review(running(sizer, "growing", 100, 200, 300), USABLE)
    assert sizer.estimator.evidence == 0
    sizer.review(running(sizer, "steady", 300, 300), USABLE)
    assert sizer.estimator.evidence == 1


def test_a_tiny_trial_is_no_evidence_while_a_larger_one_keeps_growing():
    sizer = Sizer("host", Policy())
    large = running(sizer, "large", 100)
    large.traces["host"].measure(1.5, 200 * MiB)
    sizer.review(large, USABLE)
    sizer.review(running(sizer, "tiny", 10, 12, 14), USABLE)
    assert not sizer.estimator.evidence


def test_a_steady_trial_may_still_double_until_one_has_been_seen_to_end():
    sizer = Sizer("host", Policy())
    lease = running(sizer, "a", 1000, 1000)
    sizer.review(lease, USABLE)
    assert lease.claims["host"] + lease.doubts["host"] == 2000 * MiB
    sizer.growth.learn(Curve([1.0] * STAGES, [(1, 1.0)]))
    sizer.review(lease, USABLE)
    assert lease.doubts["host"] == 0


def test_a_spike_under_way_is_not_counted_twice():
    sizer = Sizer("host", Policy())
    sizer.growth.learn(SPIKE_AT_THE_END)
    lease = running(sizer, "a", 1000, 1000)
    lease.traces["host"].measure(3.0, 1800 * MiB)
    sizer.review(lease, USABLE)
    assert lease.claims["host"] == pytest.approx(2000 * MiB, rel=0.03)


def test_long_trials_that_peak_late_get_a_wider_margin_than_short_ones():
    sizer = Sizer("host", Policy())
    sizer.growth.learn(SPIKE_AT_THE_END)
    teach(sizer, [(1, mib) for mib in (300, 900, 500, 2000, 700, 400, 1500, 600)])
    waiting = ticket(sizer, "a")
    sizer.weigh_risk(10)
    short = sizer.claim(waiting, USABLE)
    sizer.weigh_risk(4 * 3600)
    assert sizer.claim(waiting, USABLE) > 1.2 * short


def test_margins_widen_while_evictions_have_cost_more_than_is_tolerated():
    knowledge = Knowledge(Policy())
    sizer = knowledge.sizers["host"]
    node = SimpleNamespace(host=SimpleNamespace(kind="host", capacity=USABLE))
    for index, (worked, evicted, wary) in enumerate(
        [(100, None, False), (5, "the limit was reached", True), (200, None, False)]
    ):
        knowledge.add(f"t{index}", {}, {})
        lease = Lease(1, Ticket(f"t{index}", Demand(), 0, 0.0), node, 1, (), 0.0, evicted=evicted)
        lease.worked = worked
        knowledge.conclude(lease, complete=not evicted, failed=bool(evicted))
        assert sizer.wary is wary
