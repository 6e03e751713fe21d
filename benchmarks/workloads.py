"""The workloads as data, with no Ray, so that real runs and the simulator share them."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from benchmarks.texts import EPOCHS, Texts, epoch_seconds

Config = dict[str, Any]

PROCESS_MIB = 110
"""Private memory of a trial's actor before the trainable allocates anything."""

START_SECONDS = 1.5
"""CPU time that starting an actor takes."""


class Step(NamedTuple):
    """A trial grows to `mib`, on top of its process, holds that for `seconds`, and reports."""

    seconds: float
    mib: float


class LogUniform(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    trials: int
    space: Mapping[str, Sequence[Any]]
    steps: Callable[[Config], list[Step]]
    room_mib: int = 2048
    cpus: int = 16
    pool: Literal["host", "gpu"] = "host"
    process_mib: int = PROCESS_MIB
    """What a trial's process takes from the pool by itself."""
    trainable: Literal["synthetic", "xgboost", "pytorch", "lightning", "trainer"] = "synthetic"
    texts: Texts | None = None
    """With these, a CUDA build of PyTorch trains on them, and `steps` only approximates that."""
    card_share: float = 0.0
    """How much of a card's compute a trial keeps busy."""
    scarce: bool = True
    config_explains_size: bool = True
    reuse_actors: bool = False
    rungs: tuple[int, ...] = ()
    """Steps after which ASHA stops the worse half. With any, Optuna is the searcher."""

    def configs(self, seed: int, count: int | None = None) -> list[Config]:
        rng = random.Random(seed)
        return [
            {name: _draw(domain, rng) for name, domain in self.space.items()}
            for _ in range(self.trials if count is None else count)
        ]

    def peak_mib(self, config: Config) -> float:
        return self.process_mib + max(step.mib for step in self.steps(config))

    @property
    def safe_cap(self) -> int:
        """The most trials at once that cannot overflow or slow each other, whatever is drawn."""
        fit = self.room_mib // max(self._peaks_of_space)
        return int(min(fit, 1 / self.card_share) if self.card_share else fit)

    @cached_property
    def _peaks_of_space(self) -> list[float]:
        return [self.peak_mib(config) for config in self.configs(seed=0, count=2000)]


def loss(config: Config, step: int) -> float:
    """What a synthetic trial reports. It depends on `lr` alone, so pruning ignores size."""
    return abs(math.log10(config["lr"]) + 3) + 1 / (step + 1)


def _draw(domain: Sequence[Any], rng: random.Random) -> Any:
    if isinstance(domain, LogUniform):
        return math.exp(rng.uniform(math.log(domain.low), math.log(domain.high)))
    return rng.choice(domain)


_LR = LogUniform(1e-5, 1e-1)
_MODEL = {"dim": (128, 256, 512), "layer": (5, 7, 10), "batch": (16, 32, 64, 128), "lr": _LR}
# For trials that reach their peak late: without it, starting actors would be the limit.
_LARGER_MODEL = {**_MODEL, "batch": (32, 64, 128)}


def _model_mib(config: Config, divisor: int) -> float:
    return float(config["dim"] * config["layer"] * config["batch"] / divisor)


def _heavy_tailed(config: Config) -> list[Step]:
    """Most trials are small. The few large ones also run longest."""
    mib = 40 + config["width"] ** 2 * config["depth"] / 5000
    return [Step(0.5 + mib / 3000, mib)] * 10


def _growing(config: Config) -> list[Step]:
    return [Step(0.6, _model_mib(config, 750) * done / 10) for done in range(1, 11)]


def _spike(config: Config) -> list[Step]:
    peak = _model_mib(config, 750)
    return [Step(0.6, peak / 3)] * 9 + [Step(0.6, peak)]


def _unrelated(config: Config) -> list[Step]:
    """`lr` only seeds the draw: every policy meets the same sizes, and no model can learn them."""
    return [Step(0.6, _draw(LogUniform(40, 860), random.Random(repr(config["lr"]))))] * 10


# Five rounds on one core, measured with XGBoost 3.2. Histograms take most of the memory.
_XGBOOST_ROUND = {
    (100, 6): Step(0.10, 97),
    (200, 6): Step(0.17, 143),
    (100, 8): Step(0.18, 196),
    (200, 8): Step(0.44, 342),
    (100, 10): Step(0.53, 491),
    (200, 10): Step(1.30, 934),
}


def _tagging(name: str, texts: Texts, space: Config, **options: Any) -> Workload:
    """A transformer on a card of 12 GiB, a tenth of which each trial asks for."""
    # For each token, dimension and layer. The others train in mixed precision.
    activation_bytes = 69 if options["trainable"] == "pytorch" else 44

    def steps(config: Config) -> list[Step]:
        """The live tensors at their peak, to within 15%. PyTorch's cache comes on top."""
        dim, layers, length = config["dim"], config["layers"], max(texts.lengths)
        state = 16 * dim * (12 * dim * layers + 9216 + texts.tags)
        per_token = activation_bytes * dim * (layers + 0.5) + 12 * texts.tags
        training = config["batch"] * length * per_token
        evaluation = 2 * 4 * texts.evaluated * length * texts.tags
        peaks = [training] * (EPOCHS - 1) + [max(training, evaluation)]
        return [Step(epoch_seconds(config), (state + peak) / 2**20) for peak in peaks]

    return Workload(
        name=name,
        trials=20,
        space={**space, "lr": LogUniform(1e-5, 1e-3)},
        steps=steps,
        texts=texts,
        room_mib=12288,
        cpus=10,
        pool="gpu",
        process_mib=_CONTEXT_MIB,
        **{"card_share": 0.1, **options},
    )


_CONTEXT_MIB = 300
_UNEVEN_TEXTS = Texts(median_length=64, spread=0.7)
_TAGGER = {"dim": (256, 384, 512), "layers": (2, 3, 4), "batch": (16, 24, 32)}
_LARGER_TAGGER = {**_TAGGER, "batch": (24, 32, 48)}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            name="mixed",
            trials=48,
            space=_MODEL,
            steps=lambda config: [Step(1.2, _model_mib(config, 400))] * 10,
            room_mib=4096,
        ),
        Workload(
            name="heavy-tailed",
            trials=20,
            space={"width": (64, 128, 256, 512, 1024), "depth": (1, 2, 3, 4), "lr": _LR},
            steps=_heavy_tailed,
        ),
        Workload(name="growing", trials=20, space=_LARGER_MODEL, steps=_growing),
        Workload(name="spike", trials=20, space=_LARGER_MODEL, steps=_spike),
        Workload(
            name="unrelated", trials=20, space=_MODEL, steps=_unrelated, config_explains_size=False
        ),
        Workload(
            name="short",
            trials=100,
            space=_MODEL,
            steps=lambda config: [Step(0.4, _model_mib(config, 750))] * 3,
            reuse_actors=True,
        ),
        Workload(
            name="asha",
            trials=22,
            space=_MODEL,
            steps=lambda config: [Step(0.8, _model_mib(config, 750))] * 12,
            rungs=(3, 6),
        ),
        Workload(
            name="xgboost",
            trials=12,
            space={"features": (100, 200), "max_depth": (6, 8, 10), "eta": LogUniform(0.05, 0.2)},
            steps=lambda config: [_XGBOOST_ROUND[config["features"], config["max_depth"]]] * 5,
            room_mib=1280,
            cpus=4,
            trainable="xgboost",
        ),
        Workload(
            name="plenty",
            trials=16,
            space=_MODEL,
            steps=lambda config: [Step(1 / 30, _model_mib(config, 6400))] * 240,
            room_mib=8192,
            cpus=8,
            scarce=False,
        ),
        Workload(
            name="rapid",
            trials=4,
            space=_MODEL,
            steps=lambda config: [Step(1e-4, _model_mib(config, 6400))] * 1500,
            room_mib=8192,
            cpus=4,
            scarce=False,
        ),
        Workload(
            name="gpu-mixed",
            trials=48,
            space=_MODEL,
            steps=lambda config: [Step(1.2, _model_mib(config, 200))] * 10,
            room_mib=8192,
            pool="gpu",
            process_mib=_CONTEXT_MIB,
        ),
        _tagging("padded", _UNEVEN_TEXTS, _TAGGER, trainable="pytorch"),
        _tagging(
            "evaluation",
            Texts(median_length=192, tags=8192, evaluated=256),
            _TAGGER,
            trainable="pytorch",
        ),
        _tagging(
            "saturating", Texts(median_length=64), _TAGGER, trainable="pytorch", card_share=0.25
        ),
        _tagging("lightning", _UNEVEN_TEXTS, _LARGER_TAGGER, trainable="lightning"),
        _tagging("trainer", _UNEVEN_TEXTS, _LARGER_TAGGER, trainable="trainer"),
    )
}
