"""One trial: a small CNN on scikit-learn's digits. The tuner imports build_model from here."""

from __future__ import annotations

from typing import Any

import nni
import torch
from sklearn.datasets import load_digits
from torch import nn

from nas_surrogate.nni import report

SHAPE = (1, 8, 8)
N_EPOCHS = 8
N_TRAIN = 1200


def build_model(parameters: dict[str, Any]) -> nn.Module:
    width = parameters["width"]
    layers: list[nn.Module] = []
    for index in range(parameters["n_convs"]):
        conv = nn.Conv2d(width if index else 1, width, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(width * 16, 10))


def main() -> None:
    parameters = nni.get_next_parameter()
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, *SHAPE)
    y = torch.tensor(labels)
    model = build_model(parameters)
    optimizer = torch.optim.SGD(model.parameters(), lr=parameters["lr"], momentum=0.9)
    for _ in range(N_EPOCHS):
        model.train()
        for batch in torch.randperm(N_TRAIN).split(parameters["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(x[N_TRAIN:]).argmax(1) == y[N_TRAIN:]).float().mean()
        report(accuracy, model, SHAPE)
    report(accuracy, model, SHAPE, final=True)


if __name__ == "__main__":
    main()
