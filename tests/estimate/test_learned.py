import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.estimate import families
from tests.estimate.families import product, sweep
from tune_headroom.estimate import LearnedEstimator, flatten


def ratios(sweeps, risk=0.5):
    """Each waiting trial's reservation over its true value."""
    return np.array(
        [
            estimate.upper(risk) / value
            for estimator, truth in sweeps
            for estimate, value in zip(estimator.predict_many(truth), truth.values(), strict=True)
        ]
    )


def typical_error(sweeps):
    return np.median(np.abs(np.log(ratios(sweeps))))


def predict(estimator, config):
    estimator.add("probe", config)
    return estimator.predict("probe")


@pytest.mark.parametrize(("observed", "margin"), [(6, 1.1), (12, 1.05)])
def test_mixed_is_learned_in_a_few_trials(observed, margin):
    reserved = ratios([sweep(families.mixed, seed, observed) for seed in range(10)], risk=0.1)
    assert np.median(reserved) < margin
    assert np.mean(reserved < 1) < 0.15


@pytest.mark.parametrize("family", families.EXPLAINED)
def test_what_the_config_explains_is_learned(family):
    assert typical_error([sweep(family, seed, 30, 20) for seed in range(2)]) < 0.04


@pytest.mark.parametrize("observed", [4, 12, 40])
def test_risks_are_calibrated_across_families(observed):
    every = families.EXPLAINED + families.UNEXPLAINED
    sweeps = [sweep(family, seed, observed, 20) for family in every for seed in range(2)]
    assert 0.04 < np.mean(ratios(sweeps, 0.1) < 1) < 0.14
    assert np.mean(ratios(sweeps, 0.02) < 1) < 0.04


@pytest.mark.parametrize(
    ("family", "ninetieth"),
    [(families.unrelated, 820), (families.heavy_tail, 316), (families.two_humps, 1005)],
)
def test_unexplained_values_come_to_their_own_distribution(family, ninetieth):
    estimator, truth = sweep(family, 0, 200)
    reserved = [estimate.upper(0.1) for estimate in estimator.predict_many(truth)]
    assert np.median(reserved) == pytest.approx(ninetieth, rel=0.15)
    assert estimator.drivers() == []


def test_drivers_are_the_settings_that_matter():
    drivers = sweep(families.many_irrelevant, 0, 20)[0].drivers()
    assert {name for name, _ in drivers} == {"dim", "layer", "batch"}
    assert drivers[-1][0] == "layer"


def test_units_do_not_matter():
    def in_bytes(rng):
        config, value = families.mixed(rng)
        return config, value * 2**20

    small, large = (ratios([sweep(family, 0, 8)], 0.1) for family in (families.mixed, in_bytes))
    assert small == pytest.approx(large)


def test_extrapolation_and_unseen_categories_widen_the_estimate():
    estimator, _ = sweep(families.categories, 0, 30)
    known = {"model": "m", "half": True, "batch": 16, "lr": 0.5}
    usual = predict(estimator, known).spread
    assert predict(estimator, known | {"batch": 1024}).spread > 3 * usual
    assert predict(estimator, known | {"model": "xl"}).spread > 3 * usual


def test_a_word_in_a_label_carries_over_to_a_new_label():
    estimator = LearnedEstimator()
    labels = [f"{name}-{size}" for name in ("bert", "gpt", "vit") for size in ("base", "large")]
    for index, label in enumerate(labels * 2):
        estimator.add(str(index), {"model": label})
        estimator.observe(str(index), 900 if "large" in label else 300, exact=True)
    assert predict(estimator, {"model": "t-large"}).median == pytest.approx(900, rel=0.1)


def test_without_evidence_there_is_only_the_guess():
    estimator = LearnedEstimator()
    estimator.add("plain", {"batch": 1})
    estimator.add("hinted", {"batch": 2}, guess=50)
    estimator.observe("plain", 10, exact=False)
    assert estimator.predict("plain") is None
    assert estimator.predict("hinted").median == 50
    assert estimator.evidence == 0


def test_a_guess_in_the_wrong_scale_is_corrected_by_one_trial():
    def guess(config):
        return 7 * (110 + product(config))

    assert typical_error([sweep(families.mixed, s, 1, guess=guess) for s in range(5)]) < 0.06


def test_a_useless_guess_is_overridden():
    sweeps = [sweep(families.mixed, s, 8, guess=lambda config: config["lr"]) for s in range(5)]
    assert typical_error(sweeps) < 0.04


def test_low_bounds_of_growing_trials_change_nothing():
    estimator, truth = sweep(families.mixed, 0, 12)
    watched, *running = truth
    before, version = estimator.predict(watched), estimator.version
    for key in running:
        estimator.observe(key, truth[key] / 2, exact=False)
    assert (estimator.predict(watched), estimator.version) == (before, version)


def test_high_bounds_raise_similar_trials():
    estimator = LearnedEstimator()
    for index, batch in enumerate([1, 2, 3, 4] * 2):
        estimator.add(str(index), {"batch": batch})
        estimator.observe(str(index), 100, exact=True)
    assert predict(estimator, {"batch": 16}).median < 120
    for key in "ab":
        estimator.add(key, {"batch": 16})
        estimator.observe(key, 400, exact=False)
    assert estimator.predict("probe").median > 300


@pytest.mark.parametrize("exact", [True, False])
def test_a_trial_is_never_predicted_below_its_own_observation(exact):
    estimator, truth = sweep(families.mixed, 0, 40)
    key = next(iter(truth))
    estimator.observe(key, 50_000, exact=exact)
    assert estimator.predict(key).lower(0.01) >= 50_000


def test_new_settings_leave_the_old_observation_as_evidence():
    estimator, _ = sweep(families.mixed, 0, 12)
    estimator.add("0", {"dim": 128, "layer": 5, "batch": 16, "lr": 0.1})
    assert estimator.predict("0").median == pytest.approx(135.6, rel=0.05)
    assert estimator.evidence == 12


def test_zeros_are_values_too():
    estimator = LearnedEstimator()
    estimator.add("idle", {"device": "cpu"})
    estimator.observe("idle", 0, exact=True)
    assert predict(estimator, {"device": "cpu"}).upper(0.1) == 0


def test_state_and_refits_stop_growing():
    rng, estimator, marks = np.random.default_rng(0), LearnedEstimator(), []
    for index in range(3000):
        config, value = families.mixed(rng)
        estimator.add(str(index), config)
        estimator.observe(str(index), value, exact=True)
        estimator.retire(str(index))
        if index % 50 == 0:
            predict(estimator, config)
        if index in (1500, 2999):
            marks.append((len(pickle.dumps(estimator)), estimator.version))
    assert marks[1][0] < 1.2 * marks[0][0]
    assert marks[1][1] - marks[0][1] < 300


def test_a_pickled_estimator_predicts_the_same():
    estimator, truth = sweep(families.categories, 0, 12)
    copy = pickle.loads(pickle.dumps(estimator))
    assert copy.predict_many(truth) == estimator.predict_many(truth)


def test_bad_input_is_named():
    estimator = LearnedEstimator()
    estimator.add("a", {})
    with pytest.raises(ValueError, match="value must be finite and not negative, got nan"):
        estimator.observe("a", math.nan, exact=True)
    with pytest.raises(ValueError, match="guess must be"):
        estimator.add("b", {}, guess=-1)
    estimator.retire("a")
    with pytest.raises(KeyError, match="retired"):
        estimator.predict("a")


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a-b", "a", ""])
)
configs = st.dictionaries(st.sampled_from("xyz"), scalars | st.lists(scalars, max_size=3))
values = st.just(0.0) | st.floats(1e-6, 1e13)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.tuples(configs, values, st.booleans()), min_size=12, max_size=16))
def test_any_history_gives_finite_ordered_estimates(history):
    estimator = LearnedEstimator()
    for index, (config, value, exact) in enumerate(history):
        estimator.add(str(index), flatten(config))
        if index >= 2:
            estimator.observe(str(index), value, exact=exact or index > 5)
    for estimate in estimator.predict_many(map(str, range(len(history)))):
        assert 0 <= estimate.lower(0.1) <= estimate.upper(0.1) <= estimate.upper(0.02) < math.inf
