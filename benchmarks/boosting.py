"""The training of the `xgboost` workload."""

import numpy as np
import xgboost

from benchmarks.trainables import Progress
from benchmarks.workloads import Config, Workload

_ROWS = 10_000


def fit(workload: Workload, config: Config, progress: Progress) -> None:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((_ROWS, config["features"]), dtype=np.float32)
    labels = np.sin(features[:, :20]).sum(axis=1) + rng.standard_normal(_ROWS)
    data = xgboost.DMatrix(features, labels, nthread=1)
    settings = {"max_depth": config["max_depth"], "eta": config["eta"], "nthread": 1}
    booster = xgboost.Booster(settings, [data])
    for index in range(len(workload.steps(config))):
        booster.update(data, index)
        progress.report(float(np.mean((booster.predict(data) - labels) ** 2)))
