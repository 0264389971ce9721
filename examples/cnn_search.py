"""An Optuna search over small CNNs on scikit-learn's digits. The three added lines are marked."""

import sys

import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, explain, gate

EPOCHS = 10

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1)
x_train, x_valid, y_train, y_valid = train_test_split(
    (images - images.mean()) / images.std(), torch.tensor(digits.target), random_state=0
)


def build_model(trial: optuna.trial.BaseTrial) -> nn.Module:
    channels, side = 1, 8
    filters = trial.suggest_int("filters", 4, 32, log=True)
    batch_norm = trial.suggest_categorical("batch_norm", [False, True])
    layers = []
    for _ in range(trial.suggest_int("n_blocks", 1, 3)):
        layers.append(nn.Conv2d(channels, filters, 3, padding=1))
        layers += [nn.BatchNorm2d(filters)] if batch_norm else []
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        channels, filters, side = filters, 2 * filters, side // 2
    units = trial.suggest_int("units", 16, 256, log=True)
    layers += [nn.Flatten(), nn.Linear(channels * side * side, units), nn.ReLU()]
    layers += [nn.Dropout(trial.suggest_float("dropout", 0.0, 0.5)), nn.Linear(units, 10)]
    return nn.Sequential(*layers)


def objective(trial: optuna.trial.BaseTrial) -> float:
    model = build_model(trial)
    lr = trial.suggest_float("lr", 1e-4, 0.3, log=True)
    momentum = trial.suggest_float("momentum", 0.0, 0.95)
    batch_size = trial.suggest_int("batch_size", 16, 256, log=True)
    gate(trial, model, input_shape=(1, 8, 8))  # Added: tells the search the model's size.

    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    for epoch in range(EPOCHS):
        model.train()
        for batch in torch.randperm(len(y_train)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x_train[batch]), y_train[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model.eval()(x_valid).argmax(1) == y_valid).float().mean().item()
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return accuracy


if __name__ == "__main__":
    torch.manual_seed(0)
    sampler = SurrogateSampler(seed=0)  # Added: proposes trials.
    pruner = SurrogatePruner()  # Added: stops trials from their curves.
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=int(sys.argv[1]) if len(sys.argv) > 1 else 50)
    print(explain(study)[["number", "decision", "prediction", "value", "steps"]].to_string())
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
