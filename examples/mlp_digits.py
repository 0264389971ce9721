"""An ordinary objective, which knows nothing of nas-surrogate. Several recipes use it as yours."""

from collections.abc import Sequence

import numpy as np
import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

EPOCHS = 10

pixels, labels = load_digits(return_X_y=True)


def objective(trial: optuna.Trial, digits: Sequence[int] = range(10)) -> float:
    """Train a small network to tell these digits apart."""
    wanted = np.isin(labels, digits)
    x, x_valid, y, y_valid = train_test_split(pixels[wanted] / 16, labels[wanted], random_state=0)
    model = MLPClassifier(
        hidden_layer_sizes=trial.suggest_int("units", 4, 128, log=True),
        learning_rate_init=trial.suggest_float("lr", 1e-5, 0.3, log=True),
        alpha=trial.suggest_float("weight_decay", 1e-6, 1, log=True),
        random_state=0,
    )
    for epoch in range(EPOCHS):
        accuracy = model.partial_fit(x, y, classes=digits).score(x_valid, y_valid)
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return accuracy
