"""XGBoost on shared data, searched by Optuna in actors that are reused.

Usage: python xgboost_optuna.py [HOST_LIMIT [TRIALS]]
"""

import sys

import xgboost
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from sklearn.datasets import make_classification

from tune_headroom import MemoryAwareLimiter


class Report(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        tune.report({"loss": evals_log["test"]["logloss"][-1]})
        return False


def train(config, features, labels):
    training = xgboost.DMatrix(features[5000:], labels[5000:])
    test = xgboost.DMatrix(features[:5000], labels[:5000])
    settings = {"objective": "binary:logistic", "nthread": 1, **config}
    xgboost.train(
        settings, training, 8, evals=[(test, "test")], callbacks=[Report()], verbose_eval=False
    )


def main(limit=None, trials=16):
    features, labels = make_classification(40_000, 40, n_informative=20, random_state=0)
    tuner = tune.Tuner(
        tune.with_parameters(train, features=features, labels=labels),
        param_space={"max_depth": tune.randint(2, 10), "eta": tune.loguniform(0.03, 0.5)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=int(trials),
            reuse_actors=True,
            search_alg=MemoryAwareLimiter(OptunaSearch(), 8, config={"host": {"limit": limit}}),
        ),
    )
    print("Best config:", tuner.fit().get_best_result().config)


if __name__ == "__main__":
    main(*sys.argv[1:])
