from tests.journal.journals import Script
from tune_headroom.journal.history import History
from tune_headroom.report.next_time import advise
from tune_headroom.units import GiB


def ten_trials():
    script = Script()
    script.add_pool("n1/card", "gpu", "GPU 0")
    for trial in "0123456789":
        script.queue(0, trial)
        script.end(1, trial, host=GiB, gpu=2 * GiB)
    script.sample(1, {"0": GiB, "1": GiB})
    script.sample(1, {"0": 2 * GiB}, pool="n1/card")
    return script


def test_a_sweep_that_never_waited_can_ask_for_less():
    least, same = advise(History(ten_trials().records), "host")
    assert least.startswith("1.10 GiB per node runs every trial")
    assert "2.20 GiB per node would have held the same sweep, which had 8.00 GiB" in same


def test_a_sweep_that_waited_is_told_what_fills_its_slots_and_what_was_too_large():
    script = ten_trials()
    script.decide(2, "wait", "big")
    script.decide(3, "too_large", "big", size=9 * GiB)
    too_large, _, full = advise(History(script.records), "host")
    assert "more than 9.00 GiB on one node" in too_large
    assert full.startswith("About 8.80 GiB per node runs 8 at once")


def test_a_card_gets_a_fraction():
    assert '{"gpu": 0.25}' in list(advise(History(ten_trials().records), "gpu"))[-1]
