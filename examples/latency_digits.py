"""The search space and the training loop that the latency examples share.

It also serves the command line:

    nas-surrogate calibrate --models latency_digits:samples --input-shape 1x8x8
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

SHAPE = (1, 8, 8)
N_TRAIN = 1200

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
labels = torch.tensor(digits.target)


def suggest(trial: optuna.Trial) -> dict[str, Any]:
    """The parameters of a model."""
    return {
        "width": trial.suggest_int("width", 4, 64, log=True),
        "kernel": trial.suggest_categorical("kernel", [3, 5]),
        "n_convs": trial.suggest_int("n_convs", 1, 3),
    }


def build_model(params: dict[str, Any]) -> nn.Module:
    """A small convolutional classifier."""
    width, kernel = params["width"], params["kernel"]
    layers: list[nn.Module] = []
    for index in range(params["n_convs"]):
        conv = nn.Conv2d(width if index else 1, width, kernel, padding="same")
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(width * 16, 10))


def samples(n_models: int = 30) -> list[nn.Module]:
    """Random models of the space, to calibrate on."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    return [build_model(suggest(study.ask())) for _ in range(n_models)]


def train(model: nn.Module, lr: float, n_epochs: int) -> Iterator[float]:
    """Train on scikit-learn's digits, and yield the validation accuracy after each epoch."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(n_epochs):
        model.train()
        for batch in torch.randperm(N_TRAIN).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            is_right = model(images[N_TRAIN:]).argmax(1) == labels[N_TRAIN:]
        yield is_right.float().mean().item()
