"""Stop a trial after its first folds, if they show that it will not win."""

import statistics

import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler

x, y = load_digits(return_X_y=True)
x, y = x[:800] / 16, y[:800]
folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))  # The same for all.


def objective(trial: optuna.Trial) -> float:
    model = SVC(
        C=trial.suggest_float("C", 1e-2, 1e3, log=True),
        gamma=trial.suggest_float("gamma", 1e-4, 10, log=True),
    )
    scores = []
    for step, (train, valid) in enumerate(folds):
        scores.append(model.fit(x[train], y[train]).score(x[valid], y[valid]))
        trial.report(statistics.mean(scores), step)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return statistics.mean(scores)


if __name__ == "__main__":
    study = optuna.create_study(
        direction="maximize",
        sampler=SurrogateSampler(seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(objective, n_trials=20)
    n_fits = sum(len(trial.intermediate_values) for trial in study.trials)
    print(f"Fitted {n_fits} of {len(study.trials) * len(folds)} folds")
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
