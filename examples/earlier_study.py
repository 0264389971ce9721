"""Start a search from last month's study, which had half of the classes."""

import optuna
from mlp_digits import objective

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler

if __name__ == "__main__":
    # This stands for the study that you have, made with any sampler and pruner.
    old = optuna.create_study(
        storage="sqlite:///last_month.db",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
    )
    old.optimize(lambda trial: objective(trial, digits=range(5)), n_trials=20)

    study = optuna.create_study(
        direction="maximize",
        sampler=SurrogateSampler(history="last_month.db", seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(objective, n_trials=10)
    print(f"The first trial scored {study.trials[0].value:.3f}")
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
