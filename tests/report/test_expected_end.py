import pytest

from tests.journal.journals import Script
from tune_headroom.report.expected_end import describe, expected_end


def two_at_a_time(trials, budget=None):
    """After two hours: four trials of an hour have ended, and two have just begun."""
    script = Script(0.0)
    script.add(0, "plan", trials=trials, earlier=0, budget=budget)
    for number in range(4):
        script.run(str(number), 3600 * (number // 2), 3600 * (number // 2 + 1))
    for trial in "45":
        script.queue(7200, trial)
        script.decide(7200, "admit", trial)
    return script


@pytest.mark.parametrize(
    ("trials", "budget", "hours"), [(10, None, 5), (6, None, 3), (10, 9000, 2.5), (None, 9000, 2.5)]
)
def test_the_rest_goes_at_the_pace_so_far(trials, budget, hours):
    assert expected_end(two_at_a_time(trials, budget).history(), 7200) == hours * 3600


def test_it_is_told_only_of_a_running_sweep_that_has_an_end():
    assert "expected to end in about 3.0 h" in describe(two_at_a_time(10).history(), 7200)
    assert expected_end(two_at_a_time(None).history(), 7200) is None
    assert expected_end(two_at_a_time(10).history(), 9999) is None
    assert expected_end(Script(0.0).history(), 1) is None
