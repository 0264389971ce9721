"""Ray Tune runs the trials, our sampler proposes them and our pruner stops them.

pip install "ray[tune]"
python ray_tune.py
"""

import argparse
import os
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search.optuna import OptunaSearch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, report


class PrunedSearch(OptunaSearch):
    """By itself, OptunaSearch has no pruner, and records a stopped trial as a complete one."""

    def __init__(self, pruner: optuna.pruners.BasePruner, **options: Any) -> None:
        self._pruner, self._stopped = pruner, set()
        super().__init__(**options)

    @property
    def study(self) -> optuna.Study:
        return self._ot_study

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        self.study.pruner = self._pruner
        return super().suggest(trial_id)

    def should_stop(self, trial_id: str, result: dict[str, Any]) -> bool:
        super().on_trial_result(trial_id, result)
        if self._ot_trials[trial_id].should_prune():
            self._stopped.add(trial_id)
        return trial_id in self._stopped

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """should_stop has reported it already."""

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        # A trial without a result is told as pruned.
        super().on_trial_complete(trial_id, None if trial_id in self._stopped else result, error)


class PruningScheduler(FIFOScheduler):
    def __init__(self, search: PrunedSearch) -> None:
        super().__init__()
        self._search = search

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return self.STOP if self._search.should_stop(trial.trial_id, result) else self.CONTINUE


def train(config: dict[str, Any]) -> None:
    pixels, labels = load_digits(return_X_y=True)
    x, x_valid, y, y_valid = train_test_split(pixels / 16, labels, random_state=0)
    model = MLPClassifier(config["units"], learning_rate_init=config["lr"], random_state=0)
    for _ in range(10):
        model.partial_fit(x, y, classes=range(10))
        tune.report({"accuracy": model.score(x_valid, y_valid)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search over small classifiers with Ray Tune.")
    parser.add_argument("--trials", type=int, default=30)
    args = parser.parse_args()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False)  # RAY_ADDRESS names your cluster.

    search = PrunedSearch(
        SurrogatePruner(),
        sampler=SurrogateSampler(seed=0),
        storage=optuna.storages.RDBStorage("sqlite:///ray.db"),
    )
    config = tune.TuneConfig(
        metric="accuracy",
        mode="max",
        search_alg=search,
        scheduler=PruningScheduler(search),
        num_samples=args.trials,
        max_concurrent_trials=2,  # Or Ray asks for proposals long before it can run them.
        reuse_actors=True,
    )
    space = {"units": tune.lograndint(4, 129), "lr": tune.loguniform(1e-5, 0.3)}
    results = tune.Tuner(train, param_space=space, tune_config=config).fit()
    report(search.study, "ray.html")
    print(f"Ray trained {sum(one.metrics['training_iteration'] for one in results)} epochs")
    print(f"Best accuracy {search.study.best_value:.3f} with {search.study.best_params}")
