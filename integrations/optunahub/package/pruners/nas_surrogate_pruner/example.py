"""Load the package through OptunaHub, and search over a small classifier."""

from pathlib import Path

import optuna
import optunahub
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

EPOCHS = 10

module = optunahub.load_local_module(
    "pruners/nas_surrogate_pruner", registry_root=str(Path(__file__).parents[2])
)
x_train, x_valid, y_train, y_valid = train_test_split(*load_digits(return_X_y=True), random_state=0)


def objective(trial: optuna.Trial) -> float:
    model = MLPClassifier(
        hidden_layer_sizes=trial.suggest_int("units", 4, 128, log=True),
        learning_rate_init=trial.suggest_float("lr", 1e-5, 0.1, log=True),
        random_state=0,
    )
    for epoch in range(EPOCHS):
        accuracy = model.partial_fit(x_train, y_train, classes=range(10)).score(x_valid, y_valid)
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return accuracy


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=module.SurrogatePruner(max_steps=EPOCHS),
)
study.optimize(objective, n_trials=20)
print(module.explain(study)["decision"].value_counts())
print(f"Best accuracy {study.best_value:.3f}")
