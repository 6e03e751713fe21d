import numpy as np
import pytest

from tune_headroom.diagnostics.choices import on_choices


@pytest.mark.parametrize(
    ("values", "searcher", "domain"),
    [
        (np.arange(0.1, 10, 0.001), "OptunaSearch", "tune.quniform(0.1, 9.999, 0.001)"),
        (np.arange(0.1, 10, 0.001), "NevergradSearch", "tune.uniform(0.1, 9.999)"),
        (np.linspace(0, 1, 1000), "OptunaSearch", "tune.uniform(0, 1)"),
        (range(1, 501), "OptunaSearch", "tune.randint(1, 501)"),
        (range(8, 1025, 8), "OptunaSearch", "tune.qrandint(8, 1024, 8)"),
        (np.logspace(-5, -1, 200), "OptunaSearch", "tune.loguniform(1e-05, 0.1)"),
    ],
)
def test_the_range_to_use(values, searcher, domain):
    assert on_choices({"x": list(values)}, searcher).endswith(f"values): {domain}")


@pytest.mark.parametrize(
    "values",
    [range(20), [n * n for n in range(200)], [1] * 200, ["a"] * 200, [*range(200), float("nan")]],
)
def test_other_lists_are_left_alone(values):
    assert on_choices({"x": list(values)}, "OptunaSearch") is None
