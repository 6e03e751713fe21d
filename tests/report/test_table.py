import pytest

import tune_headroom
from tests.journal.journals import Script
from tune_headroom.units import GiB


@pytest.fixture
def folder(tmp_path):
    script = Script()
    script.queue(0, "a", "twin", width=3, layers=[1, 2])
    script.queue(0, "b", "twin", state="\x1b[2J\nforged")
    script.queue(0, "c")
    script.decide(1, "wait", "a", "it needs 1 GiB")
    script.decide(4, "admit", "a", "there is room", expected=GiB)
    script.end(5, "a", host=2 * GiB)
    return script.save(tmp_path)


def test_the_table_has_a_row_for_each_trial(folder):
    table = tune_headroom.trial_table(folder)
    assert list(table.index) == ["a", "b", "c"]
    a = table.loc["a"]
    assert (a["host_peak"], a["host_expected"], a["config/width"]) == (2 * GiB, GiB, 3)
    assert (a["waited_s"], a["memory_wait_s"], a["ran_s"]) == (4, 3, 1)
    assert table["host_peak"].isna().tolist() == [False, True, True]
    assert table.loc["b", "state"] == "waiting"


def test_a_sweep_with_no_trials_has_the_same_columns(folder, tmp_path_factory):
    empty = tune_headroom.trial_table(Script().save(tmp_path_factory.mktemp("empty")))
    columns = tune_headroom.trial_table(folder).columns
    assert empty.empty
    assert list(empty.columns) == [name for name in columns if not name.startswith("config/")]


def test_a_story_tells_each_event_with_its_reason(folder):
    assert tune_headroom.trial_story(folder, "a").splitlines() == [
        "twin: complete",
        "config: width=3, layers=[1, 2]",
        "     0.0 s  queued",
        "     1.0 s  waits: it needs 1 GiB",
        "     4.0 s  admitted: there is room",
        "     5.0 s  completed after 1 s of work, host peak 2.00 GiB",
    ]


def test_a_story_cannot_drive_a_terminal(folder):
    assert "config: state=\\x1b[2J\\nforged\n" in tune_headroom.trial_story(folder, "b")


def test_a_trial_is_found_by_a_name_that_is_its_alone(folder):
    assert tune_headroom.trial_story(folder, "train_c").startswith("train_c: waiting")
    with pytest.raises(ValueError, match=r"several trials called 'twin'\. Give an id: a, b"):
        tune_headroom.trial_story(folder, "twin")
    with pytest.raises(ValueError, match="no trial called 'd'"):
        tune_headroom.trial_story(folder, "d")
