import threading
from types import SimpleNamespace

import pytest

from tune_headroom.probes import surveyor as module
from tune_headroom.probes.surveyor import CpuBudget, Surveyor


@pytest.fixture
def cpu(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=lambda: clock.seconds))
    return clock


class Costly:
    needs_survey, surveyed_at, surveys = True, -1e9, 0

    def __init__(self, work):
        self.survey = work

    def correct(self, survey):
        self.surveys += 1


def costing(cpu, seconds):
    return Costly(lambda: setattr(cpu, "seconds", cpu.seconds + seconds))


def run(surveyor, footprints, since, until):
    for tick in range(10 * since, 10 * until):
        surveyor.work(footprints, now=tick / 10)
        for thread in threading.enumerate():
            if thread.name == "headroom-survey":
                thread.join()


def test_an_overdrawn_budget_is_paid_off_at_its_share(cpu):
    budget = CpuBudget(share=0.01, burst=0.1)
    with budget.spending(0, at_most=1):
        cpu.seconds += 0.3
    with budget.spending(19, at_most=1):
        assert not budget.left
    with budget.spending(21, at_most=1):
        assert budget.left


def test_surveys_take_turns_and_keep_to_their_budget(cpu):
    footprints = [costing(cpu, 0.05), costing(cpu, 0.05)]
    run(Surveyor(share=0.01, hurried_share=0.5), footprints, 0, 100)
    assert cpu.seconds == pytest.approx(1.1, abs=0.06)
    assert all(costly.surveys >= 10 for costly in footprints)


def test_the_caller_does_not_wait_for_a_survey():
    done, surveyor = threading.Event(), Surveyor(share=0.01)
    slow = Costly(lambda: done.wait(20))
    for now in range(3):
        surveyor.work([slow], now)
    assert not slow.surveys
    done.set()
    run(surveyor, [slow], 3, 4)
    assert slow.surveys


def test_a_huge_trial_is_surveyed_again_within_seconds_once_room_is_lost(cpu):
    huge, surveyor = costing(cpu, 1.0), Surveyor(share=0.003, hurried_share=0.5)
    run(surveyor, [huge], 0, 30)
    assert huge.surveys == 1
    surveyor.hurry(30)
    run(surveyor, [huge], 30, 31)
    assert huge.surveys == 2
    run(surveyor, [huge], 31, 60)
    assert huge.surveys == 2
