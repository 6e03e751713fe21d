import pytest

from tune_headroom.node.progress import Progress
from tune_headroom.probes.processes import Effort
from tune_headroom.units import MiB


def follow(seconds, *, cpu=0.01, io=0, growth=0, reports=()):
    """Rates are by the second."""
    progress = Progress()
    for tenth in range(10 * seconds):
        now = tenth / 10
        reported_at = max((at for at in reports if at <= now), default=-1.0)
        effort = Effort(cpu * now, int(io * now))
        progress.note(now, reported_at, int(growth * now), lambda effort=effort: effort)
    return progress


def test_a_trial_that_only_polls_has_stalled():
    assert not follow(4).stalled
    assert follow(10).stalled


@pytest.mark.parametrize(
    "sign", [{"cpu": 0.5}, {"io": MiB}, {"growth": 2 * MiB}, {"reports": range(0, 60, 3)}]
)
def test_any_sign_of_work_is_progress(sign):
    assert not follow(60, **sign).stalled


def test_a_trial_that_has_rested_before_may_rest_twice_as_long():
    assert not follow(55, reports=[20]).stalled
    assert follow(65, reports=[20]).stalled


def test_a_busy_trial_is_overdue_only_well_after_its_usual_gap():
    assert not follow(45, cpu=1, reports=[10, 20]).overdue
    assert follow(80, cpu=1, reports=[10, 20]).overdue > 25
