"""The search space and the training loop that the latency examples share.

It also serves the command line:

    nas-surrogate calibrate --models latency_digits:samples --input-shape 1x8x8
"""

from __future__ import annotations

from collections.abc import Iterator

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

SHAPE = (1, 8, 8)
N_TRAIN = 1200


def build_model(trial: optuna.trial.BaseTrial) -> nn.Module:
    """A small convolutional classifier."""
    width = trial.suggest_int("width", 4, 64, log=True)
    kernel = trial.suggest_categorical("kernel", [3, 5])
    layers: list[nn.Module] = []
    for index in range(trial.suggest_int("n_convs", 1, 3)):
        conv = nn.Conv2d(width if index else 1, width, kernel, padding="same")
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(width * 16, 10))


def samples(n_models: int = 30) -> list[nn.Module]:
    """Random models of the space, to calibrate on."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    return [build_model(study.ask()) for _ in range(n_models)]


def train(model: nn.Module, lr: float, n_epochs: int) -> Iterator[float]:
    """Train on scikit-learn's digits, and yield the validation accuracy after each epoch."""
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, *SHAPE)
    y = torch.tensor(labels)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(n_epochs):
        model.train()
        for batch in torch.randperm(N_TRAIN).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(x[N_TRAIN:]).argmax(1) == y[N_TRAIN:]).float().mean().item()
        yield accuracy
