import random

import pytest

from tune_headroom.core.replay import standing


def epochs(numbers, seed=0, name="epoch"):
    rng = random.Random(seed)
    return [{name: number, "loss": rng.random()} for number in numbers]


@pytest.mark.parametrize("name", ["epoch", "train/step", "training_iteration", "trees"])
@pytest.mark.parametrize("origin", [0, 1])
def test_a_count_shows_where_a_trial_takes_up(name, origin):
    earlier = epochs(range(origin, origin + 6), name=name)
    for kept in range(7):
        [first] = epochs([origin + kept], seed=1, name=name)
        assert standing(earlier, first, None) == kept


def test_a_file_of_its_own_outranks_the_checkpoint_that_it_looked_at():
    assert standing(epochs(range(1, 7)), {"epoch": 7, "loss": 0.5}, saved=2) == 6


def test_without_a_count_a_loaded_checkpoint_decides():
    assert standing([{"loss": 0.9}, {"loss": 0.7}, {"loss": 0.6}], {"loss": 0.65}, saved=2) == 2


def test_the_same_first_figures_prove_a_fresh_start():
    assert standing([{"loss": 0.9}, {"loss": 0.7}], {"loss": 0.9}, None) == 0


@pytest.mark.parametrize(
    ("earlier", "first"),
    [
        ([{"loss": 0.9}, {"loss": 0.7}], {"loss": 0.8}),
        ([{"accuracy": 0.5}] * 3, {"accuracy": 0.5}),
        ([{}, {}], {}),
        ([{"epoch": 1, "loss": 0.9}, {"epoch": 1, "loss": 0.8}], {"epoch": 1, "loss": 0.7}),
        ([{"steps_per_epoch": 9, "loss": 0.9}], {"steps_per_epoch": 9, "loss": 0.7}),
    ],
)
def test_anything_less_leaves_it_in_doubt(earlier, first):
    assert standing(earlier, first, None) is None


@pytest.mark.parametrize("seed", range(30))
def test_no_report_is_dropped_when_a_trial_goes_on_where_it_was(seed):
    rng = random.Random(seed)
    batches = rng.randint(1, 5)
    reports = [
        {
            "epoch": n // batches,
            "batch": n % batches,
            "loss": rng.random(),
            "hits": rng.randint(0, 9),
        }
        for n in range(rng.randint(2, 30))
    ]
    for name in rng.sample(["epoch", "batch", "hits"], rng.randint(0, 2)):
        reports = [{k: v for k, v in report.items() if k != name} for report in reports]
    if "epoch" not in reports[0] and len(reports) == batches + 1:
        reports.pop()  # A first round that has just ended cannot be told from a fresh start.
    assert standing(reports[:-1], reports[-1], None) in (None, len(reports) - 1)
