import pytest

from tests.journal.journals import Script
from tune_headroom.report.next_time import advise, line
from tune_headroom.units import GiB, MiB


def ten_trials(*, cores=8, **facts):
    script = Script()
    script.add_pool("n1/host", "host", "host memory", cores=cores, resources={"CPU": 8, "GPU": 1})
    for number in range(10):
        script.run(str(number), 10 * number, 10 * number + 10, **facts)
    for record in script.records:
        record |= {"overhead": 2 * GiB} if record["event"] == "sample" else {}
    return script


def test_the_memory_runs_every_slot_beside_ray_and_the_driver():
    history = ten_trials(asks={"CPU": 2, "memory": GiB * 0.0}).history()
    assert line(history) == (
        'tune.with_resources(trainable, {"cpu": 2}); Slurm --mem=7G; pod memory: 7Gi'
    )
    least, full = advise(history, "host")
    assert least.startswith("1.10 GiB per node runs every trial")
    assert full.startswith("4.40 GiB per node runs 4 at once")


def test_no_memory_is_advised_for_trials_that_the_real_cores_cannot_run():
    assert "runs 8 at once" in list(advise(ten_trials(cores=2).history(), "host"))[-1]
    assert "runs 2 at once" in list(advise(ten_trials(cores=2, cpu=10).history(), "host"))[-1]


def test_a_trial_that_was_too_large_raises_the_request():
    script = ten_trials()
    script.decide(200, "too_large", "big", size=18 * GiB)
    assert "more than 18.00 GiB on one node" in next(advise(script.history(), "host"))
    assert "--mem=22G" in line(script.history())


def test_a_trial_of_several_bundles_is_not_told_to_ask_for_one():
    script = ten_trials()
    for record in script.records:
        record["bundles"] = 3
    assert line(script.history()).startswith("Slurm")


@pytest.mark.parametrize(
    ("asked", "at_once", "facts", "advised"),
    [
        (1, 1, {}, 0.5),
        (1, 1, {"gpu": 5 * GiB}, 1),
        (0.25, 4, {}, 0.125),
        (0.25, 2, {}, 0.25),
        (0.1, 10, {}, 0.1),
        (0.25, 4, {"cores": 2, "cpu": 10}, 0.5),
        (0.25, 4, {"useful": 3}, 0.333),
    ],
)
def test_a_card_is_shared_no_further_than_it_and_the_cores_can_run(asked, at_once, facts, advised):
    script = ten_trials(asks={"CPU": 0.25, "GPU": asked}, **{"gpu": 300 * MiB, **facts})
    script.add_pool("n1/card", "gpu", "GPU 0")
    script.sample(1, dict.fromkeys(map(str, range(at_once)), 300 * MiB), pool="n1/card")
    script.records[-1]["useful"] = facts.get("useful")
    assert f'{{"cpu": 0.25, "gpu": {advised}}}' in line(script.history())


def test_a_trial_whose_workers_ask_for_the_cards_is_not_told_to_take_one():
    script = ten_trials(gpu=GiB)
    script.add_pool("n1/card", "gpu", "GPU 0")
    script.sample(1, {"0": GiB}, pool="n1/card")
    assert '{"cpu": 1})' in line(script.history())
    script.add(1, "note", code="cards-unasked", message="")
    assert '{"cpu": 1, "gpu": 0.5})' in line(script.history())
