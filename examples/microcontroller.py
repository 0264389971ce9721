"""The most accurate CNN that fits a microcontroller's flash and RAM in INT8."""

import argparse
from typing import Any

import optuna
import torch
from latency_digits import SHAPE, train
from torch import nn

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate, report

# The runtime's own state takes RAM too, and it does not pack activations perfectly.
limit = ns.MemoryConstraint(
    max_file_bytes=16_000,
    max_ram_bytes=8_000,
    precision="int8",
    ram_factor=1.35,
    extra_ram_bytes=4_000,
)


def build_model(params: dict[str, Any]) -> nn.Module:
    width, layers = params["width"], []
    for index in range(params["n_convs"]):
        conv = nn.Conv2d(width if index else 1, width, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(width * 16, 10))


def objective(trial: optuna.Trial, n_epochs: int) -> float:
    trial.suggest_int("width", 2, 64, log=True)
    trial.suggest_int("n_convs", 1, 3)
    lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
    model = build_model(trial.params)
    gate(trial, model, SHAPE, constraints=[limit])
    for epoch, accuracy in enumerate(train(model, lr, n_epochs)):
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    torch.manual_seed(0)

    study = optuna.create_study(
        study_name="Digits on a microcontroller",
        direction="maximize",
        sampler=SurrogateSampler(build_model, SHAPE, constraints=[limit], seed=0),
        pruner=SurrogatePruner(max_steps=args.epochs),
    )
    study.optimize(lambda trial: objective(trial, args.epochs), n_trials=args.trials)
    winner = best_trial(study, [limit], build_model=build_model, input_shape=SHAPE)
    report(study, "microcontroller.html")
    print(f"Best accuracy {winner.value:.3f} with {winner.params}")
    print(winner.user_attrs["ns_decision"])
