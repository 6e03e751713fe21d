import pytest

from tests.journal.journals import Script
from tune_headroom.journal.files import JournalError
from tune_headroom.journal.history import History
from tune_headroom.units import GiB


def spans(history, trial):
    timeline = history.trials[trial].timeline(history.last)
    return [
        (span.state, span.start - history.began, span.end - history.began)
        for span in timeline
        if span.end > span.start
    ]


def test_a_trial_waits_starts_is_held_is_evicted_and_runs_again():
    script = Script()
    script.queue(0, "a")
    script.decide(1, "wait", "a")
    script.decide(2, "launch", "a")
    script.decide(3, "admit", "a", expected=GiB)
    script.decide(6, "hold", "a")
    script.decide(8, "evict", "a")
    script.end(8, "a", "memory", host=2 * GiB)
    script.decide(8, "requeue", "a")
    script.decide(9, "admit", "a", size=4 * GiB, expected=3 * GiB)
    script.end(10, "a", host=3 * GiB)
    history = History(script.records)
    assert spans(history, "a") == [
        ("queued", 0, 1),
        ("waiting", 1, 3),
        ("starting", 3, 5),
        ("running", 5, 6),
        ("held", 6, 8),
        ("queued", 8, 9),
        ("running", 9, 10),
    ]
    trial = history.trials["a"]
    assert (trial.state, trial.peaks, trial.reserved) == (
        "complete",
        {"host": 3 * GiB},
        {"host": 4 * GiB},
    )
    assert trial.expected == {"host": GiB}, "only the first attempt's estimate is a prediction"


def test_the_queue_waits_with_the_first_in_line():
    script = Script()
    for trial in "abc":
        script.queue(0, trial)
    script.decide(1, "admit", "a")
    script.decide(1, "wait", "b", "no room")
    trials = History(script.records).trials.values()
    assert [trial.state for trial in trials] == ["running", "waiting", "waiting"]
    assert [trial.reason for trial in trials][1:] == ["no room", "it is in line behind b"]


def test_a_trial_runs_without_admission_when_only_observing():
    script = Script()
    script.queue(0, "a")
    script.decide(1, "launch", "a", pool=None)
    script.sample(2, {"a": GiB})
    trial = History(script.records).trials["a"]
    assert (trial.state, trial.peaks) == ("running", {"host": GiB})


def test_a_restore_interrupts_what_ran_and_continues_the_machines_pool():
    first, second = Script(1000, host="box (n1)"), Script(2000, node="n2", host="box (n2)")
    for script in first, second:
        script.queue(0, "a")
        script.decide(0, "admit", "a")
        script.sample(5, {"a": GiB})
    history = History(first.records + second.records)
    assert spans(history, "a") == [("running", 0, 5), ("running", 1000, 1005)]
    (pool,) = history.pools
    assert [sample.ours for sample in pool.samples] == [GiB, 0, GiB]


def test_two_nodes_on_one_machine_stay_apart():
    script = Script(host="box (n1)")
    script.add_pool("n2/host", "host", "host memory", "box (n2)")
    script.sample(1, {})
    script.sample(1, {}, pool="n2/host")
    assert len(History(script.records).pools) == 2


def test_a_sweep_is_running_then_silent_unless_it_has_ended():
    script = Script(1000)
    assert History(script.records).condition(1060) == "running"
    assert History(script.records).condition(1600) == "silent"
    script.add(1, "summary")
    assert History(script.records).condition(1600) == "ended"


def test_new_kinds_of_record_are_passed_over_and_damaged_ones_refused():
    script = Script()
    script.add(1, "from_the_future", trial="a")
    assert not History(script.records).trials
    script.add(2, "end", trial="a")
    with pytest.raises(JournalError, match="damaged record"):
        History(script.records)


def test_a_spike_between_samples_is_the_peak():
    script = Script()
    script.sample(1, {"a": 2 * GiB})
    script.sample(2, {"a": GiB})
    script.records[-1]["peak"] = 3 * GiB
    assert History(script.records).pools[0].fullest().peak == 3 * GiB


def test_a_hold_that_is_heard_of_late_is_told_before_the_end():
    script = Script()
    script.run("a", 0, 5)
    script.decide(6, "hold", "a")
    script.decide(6, "release", "a")
    events = script.history().trials["a"].events
    assert [event.action for event in events] == ["queue", "admit", "hold", "release", "end"]
    assert sorted(event.time for event in events) == [event.time for event in events]
