import time

from tests.journal.journals import Script
from tune_headroom.report import sweep_status
from tune_headroom.units import GiB


def test_it_tells_who_runs_who_waits_and_why(tmp_path):
    script = Script(time.time() - 10)
    script.queue(0, "b", "[red]b\x1b[2J\nrunning")
    script.queue(0, "a")
    script.decide(1, "admit", "a", "there is room")
    script.decide(1, "wait", "b", "it needs 7 GiB")
    script.sample(2, {"a": 2 * GiB}, [["postgres", 7, GiB]])
    facts = sweep_status.read(script.save(tmp_path))
    assert (facts["condition"], facts["counts"]) == ("running", {"running": 1, "waiting": 1})
    assert [trial["used"] for trial in facts["trials"]] == [{"host": 2 * GiB}, {}]
    assert facts["trials"][0]["for_s"] >= 9
    _, _, pool, outsider, _, running, waiting = sweep_status.describe(facts).splitlines()
    assert "2.00 GiB of 8.00 GiB, peak 2.00 GiB; limit set by host.limit" in pool
    assert "postgres" in outsider
    assert running.endswith("train_a  host 2.00 GiB")
    assert waiting.endswith("[red]b\\x1b[2J\\nrunning  it needs 7 GiB")


def test_a_long_queue_is_cut_short_for_people_only(tmp_path):
    script = Script()
    for number in range(50):
        script.queue(0, str(number))
    facts = sweep_status.read(script.save(tmp_path))
    assert len(facts["trials"]) == 50
    assert "and 30 more" in sweep_status.describe(facts)
