import copy
import pickle

import pytest
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher

from tune_headroom import MemoryAwareLimiter


class Counting(Searcher):
    def __init__(self):
        super().__init__("loss", "min")
        self.completed = []

    def suggest(self, trial_id):
        return {"id": trial_id}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completed.append(trial_id)


def suggested(searcher, ids):
    return "".join(trial_id for trial_id in ids if searcher.suggest(trial_id))


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: MemoryAwareLimiter(Counting()), 6),
        (lambda: MemoryAwareLimiter(Counting(), 2), 2),
        (lambda: MemoryAwareLimiter(ConcurrencyLimiter(Counting(), 2)), 2),
        (lambda: MemoryAwareLimiter(ConcurrencyLimiter(Counting(), 4), 3), 3),
        (lambda: ConcurrencyLimiter(MemoryAwareLimiter(Counting()), 2), 2),
        (lambda: ConcurrencyLimiter(MemoryAwareLimiter(Counting(), 3), 4), 3),
    ],
)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_the_tightest_cap_holds_in_a_copy(make, most, clone):
    original = make()
    assert len(suggested(clone(original), "abcdef")) == most
    assert len(suggested(original, "abcdef")) == most


def test_a_batch_is_told_whole():
    limiter = MemoryAwareLimiter(Counting(), 2, batch=True)
    assert suggested(limiter, "abc") == "ab"
    limiter.on_trial_complete("a")
    assert (suggested(limiter, "c"), limiter.searcher.completed) == ("", [])
    limiter.on_trial_complete("b")
    assert (suggested(limiter, "c"), limiter.searcher.completed) == ("c", ["a", "b"])


def test_saved_state_leaves_the_config_to_the_restored_limiter():
    before = MemoryAwareLimiter(Counting(), 2, config={"host": {"limit": "1GiB"}})
    after = MemoryAwareLimiter(Counting(), 2, config={"host": {"limit": "2GiB"}})
    suggested(before, "a")
    after.set_state(before.get_state())
    assert after.config.host.limit.count == 2 * 2**30
    assert suggested(after, "bc") == "b"


@pytest.mark.parametrize("searcher", [None, BasicVariantGenerator(max_concurrent=5)])
def test_random_and_grid_search_stay_what_tune_takes_them_for(searcher):
    limiter = copy.deepcopy(MemoryAwareLimiter(searcher, 3))
    assert isinstance(limiter, BasicVariantGenerator)
    assert limiter.max_concurrent == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("optuna",), TypeError, "must be a Searcher"),
        ((Counting(), 0), ValueError, "positive int or None, not 0"),
        ((None, 2.5), ValueError, "positive int or None, not 2.5"),
        ((Counting(), None, True), ValueError, "batch=True needs max_concurrent"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        MemoryAwareLimiter(*arguments)
