from tune_headroom.core.guard import Guard
from tune_headroom.core.policy import Policy
from tune_headroom.core.pressure import Occupant, Pressure
from tune_headroom.core.readings import Order, WorkerReading
from tune_headroom.units import MiB

RESERVE = 200
SUSPENSION_S = Policy().suspension_s


def trial(
    lease,
    used,
    peak=None,
    work=10.0,
    *,
    started=True,
    usual=0,
    failures=0,
    protected=False,
    **more,
):
    peak = (peak or used) * MiB
    order = Order(lease, True, {}, peak, peak, usual * MiB, lease, failures, protected)
    worker = WorkerReading(lease, "running" if started else "gated", {}, unsaved=work, **more)
    return Occupant(lease, used * MiB, order, worker)


class Watch:
    """Looks ten seconds apart unless told, so that no fall in memory counts as fast."""

    def __init__(self):
        self.guard, self.now = Guard(Policy()), 0.0

    def look(self, free, *occupants, after=10.0, **more):
        self.now += after
        pressure = Pressure(free * MiB, RESERVE * MiB, **more)
        return [(r.action, r.lease) for r in self.guard.decide(self.now, pressure, occupants)]


def with_second_held():
    watch = Watch()
    watch.look(700, trial(1, 500, 1000), trial(2, 300, 1000))
    remedies = watch.look(550, trial(1, 500, 1000), trial(2, 450, 1000))
    assert remedies == [("hold", 2), ("suspend", 2)]
    return watch


def test_growth_with_room_for_all_is_left_alone():
    watch = Watch()
    watch.look(3000, trial(1, 500, 1000), trial(2, 300, 1000))
    assert watch.look(2600, trial(1, 700, 1000), trial(2, 500, 1000)) == []


def test_a_trial_that_does_not_grow_is_not_held():
    watch = Watch()
    watch.look(300, trial(1, 500, 1000), trial(2, 300, 1000))
    assert watch.look(300, trial(1, 500, 1000), trial(2, 300, 1000)) == []


def test_near_the_line_a_trial_that_is_due_to_grow_is_held_at_its_next_report():
    occupants = trial(1, 500), trial(2, 300), trial(3, 300, 1000)
    assert Watch().look(90, *occupants) == [("hold", 3)]


def test_held_trials_are_released_no_faster_than_the_room_allows():
    watch, occupants = Watch(), [trial(1, 500), *(trial(n, 100, 120) for n in range(2, 8))]
    assert len(watch.look(90, *occupants)) == 6
    assert watch.look(270, *occupants) == [("release", 2), ("release", 3)]


def test_a_trial_that_was_let_go_keeps_its_room_until_it_has_had_time_to_take_it():
    watch, occupants = Watch(), [trial(1, 50), trial(2, 100, 500), trial(3, 100, 500)]
    assert watch.look(90, *occupants) == [("hold", 2), ("hold", 3)]
    for occupant in occupants[1:]:
        occupant.order = occupant.order._replace(expected=0)
    assert watch.look(480, *occupants) == [("release", 2)]
    assert watch.look(480, *occupants, after=0.02) == []


def test_the_first_trial_can_always_finish():
    watch = with_second_held()
    assert watch.look(90, trial(1, 960, 1000), trial(2, 450, 1000), after=3) == []


def test_release_needs_more_room_than_the_hold_did_so_nothing_flaps():
    watch, both = with_second_held(), (trial(1, 500, 1000), trial(2, 450, 1000))
    for free in (610, 590, 800, 590):
        assert watch.look(free, *both, after=0.5) == []
    assert watch.look(840, *both, after=0.5) == [("release", 2)]


def test_a_steady_grower_in_room_that_trickles_back_is_held_a_few_times_only():
    watch, first = Watch(), trial(1, 500, 1000)
    used, free, held, holds = 100, 700, False, 0
    while used < 8000:
        gain = 0 if held else 50
        used, free = used + gain, free + 10 - gain
        for action, _ in watch.look(free, first, trial(2, used, 8000), after=1):
            held = {"hold": True, "release": False}.get(action, held)
            holds += action == "hold"
    assert 0 < holds <= 4


def test_a_suspension_expires_and_is_renewed_if_the_trial_grows_on():
    watch, first = with_second_held(), trial(1, 500, 1000)
    assert watch.look(550, first, trial(2, 450, 1000), after=SUSPENSION_S) == [("resume", 2)]
    assert watch.look(510, first, trial(2, 490, 1000), after=0.1) == [("suspend", 2)]


def test_a_held_trial_is_suspended_again_at_its_first_gain():
    watch, first = with_second_held(), trial(1, 500, 1000)
    watch.look(550, first, trial(2, 450, 1000), after=SUSPENSION_S)
    assert watch.look(545, first, trial(2, 455, 1000), after=0.1) == [("suspend", 2)]


def test_the_first_trial_is_evicted_only_if_the_others_would_lose_far_more():
    for work, victim in ((1, 1), (60, 2)):
        watch, older = Watch(), trial(2, 900, 2000, work=100)
        watch.look(500, trial(1, 500, 2000, work=work), older)
        assert watch.look(10, trial(1, 990, 2000, work=work), older)[-1] == ("evict", victim)


def test_the_wait_for_an_outsider_ends_before_held_trials_moments_would_cross_the_line():
    watch, both = Watch(), (trial(1, 600, 2000), trial(2, 600, 2000))
    watch.look(400, trial(1, 400, 2000), trial(2, 400, 2000), crowded=True)
    assert ("suspend", 1) in watch.look(20, *both, crowded=True)
    assert watch.look(20, *both, after=7, crowded=True) == []
    assert watch.look(20, *both, after=0.5, crowded=True) == [("release", 1)]


def test_a_brief_peak_waits_until_all_of_it_fits():
    for free, remedies in ((700, [("hold", 2), ("suspend", 2)]), (1200, [])):
        watch, raised = Watch(), trial(1, 1000, usual=500)
        watch.look(5000, raised, trial(2, 2000, usual=1000))
        watch.look(free + 100, raised, trial(2, 1000, 2000, usual=1000))
        assert watch.look(free, raised, trial(2, 1100, 2000, usual=1000)) == remedies


def test_the_victim_loses_least_work_per_byte():
    occupants = trial(1, 1000, work=100), trial(2, 100, work=20), trial(3, 900, work=45)
    assert Watch().look(-10, *occupants) == [("evict", 3)]


def test_a_trial_that_was_evicted_before_is_dearer():
    occupants = trial(1, 1000, work=100), trial(2, 900, work=45, failures=1)
    assert Watch().look(-10, *occupants) == [("evict", 1)]


def test_a_saved_trial_is_paused_before_any_is_evicted():
    occupants = trial(1, 1000, work=1), trial(2, 300, work=0, between_reports=True)
    assert Watch().look(-10, *occupants) == [("pause", 2)]


def test_nobody_is_evicted_for_memory_that_is_on_its_way_back():
    back = {"returning": 500 * MiB, "dying": 500 * MiB}
    assert Watch().look(-10, trial(1, 1000), trial(2, 900), **back) == []


def test_waiting_actors_give_way_to_a_held_trial_one_at_a_time():
    watch, both = with_second_held(), (trial(1, 500, 1000), trial(2, 450, 1000))
    third, fourth = (trial(lease, 20, started=False) for lease in (3, 4))
    assert watch.look(510, *both, third, fourth, after=1) == []
    assert watch.look(510, *both, third, fourth, after=4) == [("pause", 4)]
    assert watch.look(530, *both, third, after=1) == []


def test_a_held_trial_that_can_be_saved_reaches_its_report_while_the_first_waits():
    watch = Watch()
    watch.look(700, trial(1, 500, 1000), trial(2, 300, 1000, pausable=True))
    second = trial(2, 450, 1000, pausable=True)
    assert watch.look(550, trial(1, 500, 1000), second) == [("hold", 2)]
    assert watch.look(150, trial(1, 900, 1000), second) == [("hold", 1), ("suspend", 1)]
    saved = trial(2, 450, 1000, work=0.0, pausable=True, between_reports=True)
    assert watch.look(150, trial(1, 900, 1000), saved, after=1) == [("release", 1)]


def test_the_order_turns_when_those_ahead_stand_still():
    watch, second = with_second_held(), trial(2, 450, 1000)
    stalled = trial(1, 500, 1000, stalled=True)
    assert watch.look(550, stalled, second, after=1) == [("turn", 1), ("release", 2)]
    assert watch.look(300, stalled, trial(2, 700, 1000), after=1) == []


def test_the_order_turns_behind_one_that_spins_without_reporting():
    watch, second = with_second_held(), trial(2, 450, 1000, work=1)
    assert ("release", 2) not in watch.look(550, trial(1, 500, 1000, overdue=30), second, after=30)
    assert ("release", 2) in watch.look(550, trial(1, 500, 1000, overdue=70), second, after=40)


def test_one_that_was_passed_is_evicted_if_the_new_first_cannot_finish():
    watch, stalled = with_second_held(), trial(1, 500, 1000, stalled=True)
    watch.look(550, stalled, trial(2, 450, 1000), after=1)
    assert watch.look(10, stalled, trial(2, 990, 1000))[-1] == ("evict", 1)


def test_nothing_is_held_beside_an_undisturbed_run_and_it_is_the_last_to_be_evicted():
    watch, protected = with_second_held(), trial(3, 100, work=1, protected=True)
    first = trial(1, 500, 1000)
    assert watch.look(450, first, trial(2, 450, 1000), protected) == [("release", 2)]
    assert watch.look(200, first, trial(2, 700, 1000), protected) == []
    assert watch.look(60, first, trial(2, 840, 1000), protected) == [("evict", 1)]


def test_a_victim_that_can_be_saved_is_saved_first():
    watch, victim = Watch(), trial(2, 900, 2000, pausable=True)
    watch.look(500, trial(1, 500, 2000, work=100), victim)
    remedies = watch.look(10, trial(1, 990, 2000, work=100), victim)
    assert remedies == [("hold", 2)], "it is neither suspended nor evicted"
    assert watch.look(5, trial(1, 995, 2000, work=100), victim, after=0.1) == [("hold", 1)]
    saved = trial(2, 900, 2000, work=0.0, pausable=True, between_reports=True)
    assert watch.look(5, trial(1, 995, 2000, work=100), saved, after=1) == [("pause", 2)]
