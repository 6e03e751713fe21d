"""Each rule of admission, seen in a small simulated sweep."""

import itertools

import pytest

from simulator import Hardware, Job, Outsider, Step
from tests.core.scene import Scene, worker
from tests.simulator.sweeps import ROOM, decided, job, jobs, run
from tune_headroom.core import events
from tune_headroom.core.knowledge import Lesson
from tune_headroom.estimate.growth import Curve
from tune_headroom.units import MiB

RISING = [step / 10 for step in range(1, 11)]


def most_at_once(driver):
    starts = driver.outcome.started_at
    ends = {trial.name: starts[trial.name] + trial.seconds for trial in driver.scenario.jobs}
    return max(sum(starts[name] <= at < ends[name] for name in starts) for at in starts.values())


def test_a_small_trial_passes_a_large_one_that_waits():
    driver = run(jobs([2200, 2200, 300], hinted=True))
    started = driver.outcome.started_at
    assert started["t2"] < started["t0"] + 1 < started["t1"]
    assert decided(driver, "wait")[0].trial == "t1"


def test_a_stream_of_small_trials_does_not_starve_a_large_one():
    sizes = [600] * 4 + [3200] + [600] * 20
    trials = [job(f"t{n}", mib, seconds=2 + n % 3 / 5, hinted=True) for n, mib in enumerate(sizes)]
    started = run(trials).outcome.started_at
    assert sorted(started, key=started.get).index("t4") < 10


def test_large_configs_get_their_share_of_a_time_budget():
    outcome = run(jobs([2000, 300, 300, 300] * 6, hinted=True)).outcome
    large = {f"t{index}" for index in range(0, 24, 4)}
    assert 2 <= len(large & set(outcome.finished[:12])) <= 4


def test_memory_for_later_growth_is_lent_on_a_host_but_not_on_a_card():
    host = run(jobs([1900] * 6, shares=RISING, hinted=True))
    on_card = jobs([2000] * 6, shares=RISING, hinted=True, pool="gpu")
    card = run(on_card, nodes=[Hardware(ROOM, cards=(ROOM,))], gpus=0.25)
    assert most_at_once(host) > most_at_once(card) == 1
    assert host.outcome.restarts == 0


def test_no_trial_starts_on_memory_that_an_ended_one_has_yet_to_give_back():
    late = {"shares": (0, 1, 1, 1), "hinted": True, "leftover": (3500 * MiB, 20.0)}
    driver = run(jobs([3500] * 2, **late))
    started = driver.outcome.started_at
    assert started["t1"] > started["t0"] + 8 + 20


def test_the_next_actor_starts_before_its_room_is_free():
    driver = run(jobs([2400] * 4, hinted=True))
    starts = sorted(driver.outcome.started_at.values())
    touching = 2400 * MiB / driver.scenario.lags.touch_rate
    assert max(b - a - 8 - touching for a, b in itertools.pairwise(starts)) < 1


def test_a_trial_does_not_stay_at_one_nodes_gate_while_another_node_is_empty():
    lengths = (1000, 50, 10, 10, 10)
    trials = [job(f"t{n}", 3000, seconds=s, hinted=True) for n, s in enumerate(lengths)]
    outcome = run(trials, nodes=[Hardware(ROOM)] * 2).outcome
    assert outcome.finished[-1] == "t0"


def test_a_cold_start_takes_one_trial_to_each_card():
    nodes = [Hardware(ROOM, cards=(ROOM, ROOM))]
    started = run(jobs([200] * 4, pool="gpu"), nodes=nodes, gpus=0.25).outcome.started_at
    assert sum(at < min(started.values()) + 2 for at in started.values()) == 2


def test_a_trial_waits_for_an_outsider_and_names_it():
    driver = run(jobs([2000], hinted=True), outsiders=[Outsider([(0, 3000 * MiB), (20, 0)])])
    assert driver.outcome.started_at["t0"] > 20
    assert "outsider" in decided(driver, "wait")[0].reason


def test_trials_that_began_beside_an_outsider_do_not_wait_at_the_line_for_it_to_leave():
    standing = Outsider([(0, 2000 * MiB), (1000, 0)])
    driver = run(jobs([1500] * 2), outsiders=[standing])
    assert not any("until others let go" in hold.reason for hold in decided(driver, "hold"))
    assert driver.outcome.seconds < 30


def test_a_trial_too_large_for_the_node_is_reported_and_the_rest_finish():
    outcome = run(jobs([300, 5000, 300])).outcome
    assert (outcome.too_large, sorted(outcome.finished)) == (["t1"], ["t0", "t2"])


def test_short_trials_reuse_their_actors():
    starts = decided(run(jobs([300, 900] * 12, seconds=0.3), reuse=True), "start")
    assert sum("reused" in start.reason for start in starts) >= 14


def test_small_trials_fill_the_gap_when_the_one_ahead_of_a_large_trial_runs_late():
    large = [
        job(name, 2000, seconds=seconds, shares=[1] * 8, hinted=True)
        for name, seconds in {"first": 1.0, "late": 5.0, "large": 1.0}.items()
    ]
    trials = large + jobs([300] * 24, seconds=1.0, shares=[1] * 8, hinted=True)
    started = run(trials, nodes=[Hardware(ROOM, 5, 8)]).outcome.started_at
    assert sum(started["late"] + 16 < at < started["large"] for at in started.values()) >= 3


def test_brief_peaks_share_their_room_and_are_taken_in_turn():
    epoch = [Step(27, 600 * MiB, reports=False), Step(3, 1300 * MiB)]
    hints = {"host": 1410 * MiB}
    driver = run([Job(f"t{n}", {}, epoch * 8, hints=hints) for n in range(6)])
    assert most_at_once(driver) * 1410 * MiB > ROOM
    assert (driver.outcome.kills, driver.outcome.restarts) == (0, 0)


def test_a_first_wave_that_triples_at_its_last_step_loses_no_work():
    sizes = [100, 600, 250, 80, 200, 1700, 400, 600, 250, 200, 250, 200, 850, 600, 200, 200]
    outcome = run(jobs(sizes, shares=[1 / 3] * 9 + [1], seconds=0.6)).outcome
    assert (len(outcome.finished), outcome.kills, outcome.restarts) == (16, 0, 0)


def with_slow_starts(**options):
    """Two trials fit. Each takes 2 s, and its actor twice as long to start."""
    scene, shares = Scene(**options), [0.0] * 4 + [1.0] * 16
    lesson = Lesson({"host": (3000 * MiB, True)}, {"host": Curve(shares, [], shares)}, 2.0)
    for past in "abcdef":
        scene.tell(events.Recalled(past, {}, lesson))
    scene.ledger.knowledge.durations.started(4.0, 30 * MiB)
    return scene


def test_trials_whose_actors_are_slow_to_start_are_not_all_lent_the_same_memory():
    scene = with_slow_starts()
    for trial in "wxyz":
        scene.tell(events.Queued(trial, {}))
        scene.read()
        scene.plan()
    assert len(scene.ledger.nodes["n"].admitted) == 2


@pytest.mark.parametrize("reuse", [False, True])
def test_no_actor_is_started_for_the_room_of_one_that_will_be_reused(reuse):
    scene, running = with_slow_starts(reuse=reuse), {}
    for trial in "xy":
        scene.tell(events.Queued(trial, {}))
    scene.read()
    scene.plan()
    for attempt in scene.ledger.attempts():
        running |= worker(attempt, 3000 * MiB, worked=1.9)
    scene.tell(events.Queued("z", {}))
    scene.read(running)
    actions = {decision.action for decision in scene.plan() if decision.trial == "z"}
    assert ("start" in actions, "wait" in actions) == (not reuse, reuse)
