"""Synthetic sweeps whose true sizes are known. Each draws one config and its value."""

import numpy as np

from tune_headroom.estimate import LearnedEstimator, flatten


def pick(rng, *options):
    return options[rng.integers(len(options))]


def jitter(rng, noise=0.02):
    return float(np.exp(rng.normal(0, noise)))


def network(rng):
    return {
        "dim": pick(rng, 128, 256, 512),
        "layer": pick(rng, 5, 7, 10),
        "batch": pick(rng, 16, 32, 64, 128),
        "lr": 10 ** rng.uniform(-5, -1),
    }


def product(config):
    return config["dim"] * config["layer"] * config["batch"] / 400


def mixed(rng):
    config = network(rng)
    return config, (110 + product(config)) * jitter(rng)


def no_offset(rng):
    config = network(rng)
    return config, config["dim"] ** 2 * config["layer"] * 1e-9 * jitter(rng)


def large_offset(rng):
    config = network(rng)
    return config, (3000 + product(config)) * 2**20 * jitter(rng)


def odd_powers(rng):
    config = network(rng)
    return config, (20 + config["dim"] ** 1.4 / config["batch"] ** 0.7) * jitter(rng)


def two_products(rng):
    config = network(rng)
    weights = config["dim"] ** 2 * config["layer"] / 2000
    return config, (200 + weights + config["batch"] * config["dim"] / 60) * jitter(rng)


def many_irrelevant(rng):
    config, value = mixed(rng)
    for index in range(50):
        options = rng.uniform(), int(rng.integers(1, 9)), pick(rng, "a", "b"), rng.normal()
        config[f"other{index}"] = options[index % 4]
    return config, value


def categories(rng):
    model, half, batch = pick(rng, "s", "m", "l"), pick(rng, True, False), pick(rng, 8, 16, 32, 64)
    weights, activations = {"s": (100, 20), "m": (600, 8), "l": (1500, 30)}[model]
    value = 300 + weights + activations * batch * (0.5 if half else 1)
    return {"model": model, "half": half, "batch": batch, "lr": rng.uniform()}, value * jitter(rng)


def conditional(rng):
    if rng.uniform() < 0.5:
        trees = int(rng.integers(50, 500))
        return {"model": {"kind": "forest", "trees": trees}}, (100 + trees) * jitter(rng)
    width = pick(rng, 64, 128, 256, 512)
    return {"model": {"kind": "net", "width": width}}, (100 + width**2 / 200) * jitter(rng)


def widths(rng):
    layers = [pick(rng, 64, 128, 256, 512) for _ in range(rng.integers(2, 6))]
    return {"layers": layers}, (100 + np.dot(layers[1:], layers[:-1]) / 500) * jitter(rng)


def zero_and_negative(rng):
    workers, shift = int(rng.integers(0, 9)), rng.uniform(-2, 2)
    value = (200 + 150 * workers) * 1.5**shift
    return {"workers": workers, "shift": shift}, value * jitter(rng)


def tree_depth(rng):
    depth = int(rng.integers(3, 13))
    return {"depth": depth, "eta": rng.uniform()}, (300 + 2**depth) * jitter(rng)


def valley(rng):
    config = network(rng)
    return config, {128: 900, 256: 300, 512: 900}[config["dim"]] * jitter(rng)


def constant(rng):
    return network(rng), 500 * jitter(rng)


def unrelated(rng):
    return network(rng), rng.uniform(100, 900)


def heavy_tail(rng):
    return network(rng), 100 * (1 + rng.pareto(2))


def two_humps(rng):
    return network(rng), (1000 if rng.uniform() < 0.25 else 200) * jitter(rng)


EXPLAINED = [
    mixed,
    no_offset,
    large_offset,
    odd_powers,
    two_products,
    many_irrelevant,
    categories,
    conditional,
    widths,
    zero_and_negative,
    tree_depth,
    valley,
    constant,
]
UNEXPLAINED = [unrelated, heavy_tail, two_humps]


def sweep(family, seed, observed, waiting=40, guess=None):
    """An estimator that has seen `observed` trials, and the true values of those that wait."""
    rng = np.random.default_rng(seed)
    estimator, truth = LearnedEstimator(), {}
    for index in range(observed + waiting):
        config, value = family(rng)
        estimator.add(str(index), flatten(config), guess=guess(config) if guess else None)
        if index < observed:
            estimator.observe(str(index), value, exact=True)
        else:
            truth[str(index)] = value
    return estimator, truth
