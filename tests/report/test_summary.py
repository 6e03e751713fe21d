from tests.journal.journals import FORMAT_1, Script
from tune_headroom.journal.history import History
from tune_headroom.report import table
from tune_headroom.report.summary import summarise
from tune_headroom.units import GiB, MiB


def test_it_tells_what_the_sweep_came_to_and_what_a_cap_would_have_cost():
    script = Script()
    script.run("a", 0, 40, 4 * GiB)
    script.run("b", 0, 10, 3 * GiB, outcome="memory", unsaved=4)
    script.decide(10, "requeue", "b")
    script.run("b", 10, 50, 3 * GiB, worked=34, held=6)
    script.run("c", 40, 50, 2 * GiB, outcome="stopped")
    script.decide(50, "too_large", "d")
    script.add(50, "plan", trials=7, earlier=1, budget=None)
    script.add(50, "summary")
    assert summarise(script.history())[:4] == [
        "7 trials in 50 s: 2 complete, 1 stopped early, 1 too large, 1 ended before tune-headroom "
        "was added, 2 not started.",
        "1.9 ran at once on average, and 2 at most. Peak of host memory: 4.00 GiB of 8.00 GiB.",
        "None waited for memory; 1 held for 6 s (6.4%) in all; 1 ran again, which repeated up to "
        "4 s (4.3%) of work.",
        "Estimate: a fixed cap of 2 would have been safe, and would take about 51 s, without the "
        "trials that were too large.",
    ]


def test_a_restored_sweep_counts_the_trials_of_every_run_and_not_the_time_between():
    assert summarise(History.read(FORMAT_1))[0] == (
        "3 trials in 22 s over 2 runs: 2 complete, 1 too large."
    )


def test_an_earlier_sweep_of_the_same_name_is_not_counted(tmp_path):
    for began in (1000, 2000):
        script = Script(began, restored=False)
        script.run(f"t{began}", 0, 1)
        script.save(tmp_path)
    assert list(History.read(tmp_path).trials) == ["t2000"]


def test_the_peak_is_given_against_the_limit_that_the_user_set():
    script = Script(room=2 * GiB)
    script.sample(0, {})
    script.room -= 128 * MiB
    script.add_pool(script.pool, "host", "host memory")
    script.records[-1]["t"] += 0.5
    script.run("a", 1, 2)
    assert summarise(script.history())[1].endswith("1.12 GiB of 2.00 GiB.")


def test_a_trial_that_came_and_went_between_two_samples_counts_towards_the_peak():
    script = Script()
    script.sample(0, {"a": MiB})
    script.end(1, "a", host=GiB)
    assert summarise(script.history())[1].endswith("1.00 GiB of 8.00 GiB.")


def test_an_actor_that_was_lost_at_its_gate_is_no_rerun():
    script = Script()
    script.run("a", 0, 0, outcome="paused")
    script.decide(0, "requeue", "a")
    script.run("a", 1, 2)
    history = script.history()
    assert "no work was repeated" in summarise(history)[2]
    assert table.row(history.trials["a"], 0)["requeues"] == 0


def observed(*sizes):
    script = Script(mode="observe")
    for number, size in enumerate(sizes):
        script.run(str(number), 0, 10, size * GiB)
    script.sample(5, {str(number): size * GiB for number, size in enumerate(sizes)})
    return script


def test_observing_tells_when_the_limit_was_passed_and_what_enforcing_would_have_done():
    assert summarise(observed(3, 3, 3, 3, 3).history())[2] == (
        "Observing only. The limit on host memory was passed after 5 s. Enforcing would have made "
        "about 3 trials wait."
    )
    assert "stopped 1 trial as too large" in summarise(observed(1, 9).history())[2]
    assert "No limit was passed" in summarise(observed(3, 3).history())[2]

    script = observed(3)
    script.run("killed", 0, 7, outcome="error", out_of_memory=True)
    assert "A trial ran out of memory after 7 s" in summarise(script.history())[2]


def test_a_sweep_in_which_nothing_ran_has_one_line():
    assert summarise(Script().history()) == ["0 trials in 0 s."]


def on_a_card(size, useful=None):
    """Eight trials share it for 80 s."""
    script = Script()
    script.add_pool("n1/card", "gpu", "GPU 0")
    for trial in "abcdefgh":
        script.run(trial, 0, 80, MiB, gpu=size)
    script.sample(1, dict.fromkeys("abcdefgh", MiB), pool="n1/card")
    script.records[-1]["useful"] = useful
    script.add(80, "summary")
    return summarise(script.history())[3]


def test_trials_that_only_took_turns_on_a_card_are_not_timed_as_if_each_had_had_it_alone():
    assert "would take about 80 s" in on_a_card(MiB, useful=1)


def test_a_cap_on_a_card_is_not_called_safe_outright():
    assert "cap of 2 would have been safe but for GPU caches" in on_a_card(3 * GiB)
