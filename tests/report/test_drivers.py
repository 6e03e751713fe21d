import random

from tune_headroom.report.drivers import find_drivers


def draw_configs(count, seed=0):
    draw = random.Random(seed)
    return [
        {
            "width": (width := draw.choice([64, 128, 256, 512])),
            "twice_width": 2 * width,
            "model": draw.choice(["small", "large", None]),
            "lr": draw.random(),
            "shift": draw.uniform(-1, 1),
            "fixed": 7,
            "run": f"run {number}",
            "odd": draw.choice([float("nan"), 1, [1, 2]]),
        }
        for number in range(count)
    ]


def test_the_settings_that_matter_are_named_once_and_in_order():
    configs = draw_configs(40)
    peaks = [config["width"] * (2 if config["model"] == "large" else 1) for config in configs]
    first, second = find_drivers(configs, peaks)
    assert first.setting in ("width", "twice_width")
    assert second.setting == "model"
    assert first.share > second.share
    assert first.share + second.share > 0.99


def test_noise_is_seldom_blamed_on_a_setting():
    draw = random.Random(1)
    blamed = [
        find_drivers(draw_configs(20, seed), [draw.randint(100, 900) for _ in range(20)])
        for seed in range(40)
    ]
    assert sum(map(bool, blamed)) <= 4


def test_too_little_to_go_by_names_nothing():
    assert find_drivers([], []) == []
    assert find_drivers(draw_configs(2), [1, 2]) == []
    assert find_drivers(draw_configs(9), [5] * 9) == []


def test_two_factors_that_hide_each_other_are_found():
    configs = [{"rows": 2**i, "columns": 2 ** (6 - i + j)} for i in range(5) for j in (-1, 1)]
    peaks = [config["rows"] * config["columns"] for config in configs]
    assert {driver.setting for driver in find_drivers(configs, peaks)} == {"rows", "columns"}
