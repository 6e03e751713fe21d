import pytest

from tests.core.scene import Scene, worker
from tune_headroom.core import events, forecast
from tune_headroom.core.knowledge import Lesson
from tune_headroom.core.state import Record
from tune_headroom.estimate.growth import STAGES, Curve
from tune_headroom.units import MiB

USABLE = 10_000 * MiB
FLAT = Curve([1.0] * STAGES, [(1, 1.0)])
SPIKE_AT_THE_END = Curve([0.5] * (STAGES - 1) + [1.0], [(1, 0.5), (10, 1.0)])


def taught(sizes=(), curve=None, kind="host"):
    scene = Scene()
    for index, (width, mib) in enumerate(sizes):
        scene.tell(
            events.Recalled(f"past{index}", {"width": width}, Lesson({kind: (mib * MiB, True)}))
        )
    if curve:
        scene.tell(events.Recalled("shape", {}, Lesson(curves={kind: curve})))
    return scene


def of_waiting(scene, kind="host", width=1, **queued):
    scene.tell(events.Queued("waiting", {"width": width}, **queued))
    return forecast.before_start(
        scene.ledger.tickets["waiting"], kind, USABLE, scene.ledger.knowledge
    )


def of_running(scene, *uses, reports=True, seconds=1):
    """After a second at each of `uses`."""
    scene.tell(events.Queued("running", {"width": 1}))
    scene.read()
    scene.plan()
    attempt, peak = scene.ledger.attempt("running"), 0
    for step, mib in enumerate(uses):
        peak = max(peak, mib * MiB)
        for worked in (step * seconds, (step + 1) * seconds):
            [reading] = worker(attempt, mib * MiB, worked=worked).values()
            scene.read({attempt.worker: reading._replace(peak={"n/host": peak})})
        if reports:
            scene.tell(events.Reported("running", worked, {"host": peak}))
    scene.read(attempt.node.workers)
    return attempt.forecasts["host"]


def evidence(scene):
    return scene.ledger.knowledge.sizes["host"].estimator.evidence


def about(mib):
    return pytest.approx(mib * MiB, rel=0.04)


def test_an_unknown_trial_gets_a_share_of_a_host_but_all_of_a_card():
    assert of_waiting(taught()).expected < USABLE / 4
    assert of_waiting(taught(), "gpu").expected == USABLE


def test_a_hint_is_the_first_guess_and_measurement_overrides_it():
    hints = {"host": 4000 * MiB}
    assert of_waiting(taught(), hints=hints).expected == about(4000)
    assert of_waiting(taught([(1, 500)] * 3), hints=hints).expected < 1000 * MiB


def test_the_margin_narrows_with_evidence():
    few, many = (of_waiting(taught([(1, 500)] * count)) for count in (1, 8))
    assert few.upper > many.upper == about(510)


def test_one_small_result_does_not_make_the_next_trial_run_alone_on_a_card():
    assert (
        400 * MiB < of_waiting(taught([(1, 400)], kind="gpu"), "gpu", width=8).expected < USABLE / 2
    )


def test_a_card_takes_a_wider_margin_where_trials_peak_late():
    sizes = [(1, mib) for mib in (300, 900, 500, 2000, 700, 400, 1500, 600)]
    early, late = (of_waiting(taught(sizes, c, "gpu"), "gpu") for c in (FLAT, SPIKE_AT_THE_END))
    assert late.expected > 1.2 * early.expected


def test_a_retry_gets_at_least_what_its_failure_called_for():
    record = Record(retry_claims={"host": 3000 * MiB})
    assert of_waiting(taught([(1, 100)]), record=record).expected == 3000 * MiB


@pytest.mark.parametrize(("uses", "counts"), [((100, 200, 300), 0), ((300, 300), 1)])
def test_a_growing_trial_is_no_evidence_but_a_steady_one_is(uses, counts):
    of_running(scene := taught(), *uses)
    assert evidence(scene) == counts


@pytest.mark.parametrize(("minutes", "counts"), [(10, 0), (60, 1)])
def test_a_trial_that_never_reports_is_evidence_once_it_has_long_been_level(minutes, counts):
    of_running(scene := taught(), 300, reports=False, seconds=60 * minutes)
    assert evidence(scene) == counts


def test_a_steady_trial_may_still_grow_until_one_has_been_seen_to_end():
    growth = taught().ledger.policy.unseen_growth
    assert of_running(taught(), 1000, 1000).upper == about(1000 * growth)
    assert of_running(taught(curve=FLAT), 1000, 1000).upper == about(1000)


def test_a_late_spike_is_foreseen_from_earlier_trials():
    need = of_running(taught(curve=SPIKE_AT_THE_END), 1000, 1000)
    assert (need.usual, need.expected) == (about(1000), about(2000))


def test_a_trial_that_peaks_now_and_then_is_usually_well_below_its_peak():
    need = of_running(taught(), *[1000, *[400] * 9] * 3)
    assert (need.held, need.usual, need.expected) == (400 * MiB, about(460), about(1000))


def test_a_silent_trial_on_its_second_plateau_has_less_to_come_than_on_its_first():
    first = of_running(taught(), 50, 50, 50, 50, 50, reports=False)
    second = of_running(taught(), 20, 50, 50, 50, 50, reports=False)
    assert (first.expected, second.expected) == (about(16 * 50), about(4 * 50))
