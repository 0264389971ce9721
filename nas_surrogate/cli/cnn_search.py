"""The demo's search: small CNNs, really trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import optuna
import torch
from torch import nn
from torch.nn import functional as F

from nas_surrogate.dataset.images import Images
from nas_surrogate.optuna import SurrogateSampler, gate

_VALID_SHARE = 0.25
_EVAL_BATCH = 256


class Split(NamedTuple):
    """Standardised images and their labels, for training and for validation."""

    x_train: torch.Tensor
    y_train: torch.Tensor
    x_valid: torch.Tensor
    y_valid: torch.Tensor
    n_classes: int


def split(images: Images) -> Split:
    """Hold out a quarter of the images, which are already shuffled."""
    x, y = torch.from_numpy(images.x), torch.from_numpy(images.y)
    n_valid = max(1, int(len(y) * _VALID_SHARE))
    x = (x - x[n_valid:].mean()) / x[n_valid:].std().clamp(min=1e-6)
    return Split(x[n_valid:], y[n_valid:], x[:n_valid], y[:n_valid], len(images.classes))


def build_model(params: Mapping[str, Any], shape: Sequence[int], n_classes: int) -> nn.Module:
    """One to three blocks of convolution and pooling, and a dense head."""
    channels, height, width = shape
    filters, units = params["filters"], params["units"]
    layers: list[nn.Module] = []
    for _ in range(params["n_blocks"]):
        layers.append(nn.Conv2d(channels, filters, 3, padding=1))
        layers += [nn.BatchNorm2d(filters)] if params["batch_norm"] else []
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, filters = filters, 2 * filters
        height, width = (height + 1) // 2, (width + 1) // 2
    layers += [nn.Flatten(), nn.Linear(channels * height * width, units), nn.ReLU()]
    layers += [nn.Dropout(params["dropout"]), nn.Linear(units, n_classes)]
    return nn.Sequential(*layers)


def objective(trial: optuna.Trial, data: Split, n_epochs: int, seed: int) -> float:
    """Train one candidate for as long as the pruner lets it, and return its accuracy."""
    torch.manual_seed(seed + trial.number)
    shape = data.x_train.shape[1:]
    trial.suggest_int("filters", 4, 16, log=True)
    trial.suggest_categorical("batch_norm", [False, True])
    trial.suggest_int("n_blocks", 1, 3)
    trial.suggest_int("units", 16, 128, log=True)
    trial.suggest_float("dropout", 0.0, 0.5)
    model = build_model(trial.params, shape, data.n_classes)
    lr = trial.suggest_float("lr", 1e-4, 1.0, log=True)
    momentum = trial.suggest_float("momentum", 0.0, 0.95)
    batch_size = trial.suggest_int("batch_size", 64, 256, log=True)
    if isinstance(trial.study.sampler, SurrogateSampler):  # The search to compare with is plain.
        gate(trial, model)

    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    for epoch in range(1, n_epochs + 1):
        model.train()
        for batch in torch.randperm(len(data.y_train)).split(batch_size):
            if len(batch) > 1:  # Batch normalisation cannot train on one value per channel.
                optimizer.zero_grad()
                F.cross_entropy(model(data.x_train[batch]), data.y_train[batch]).backward()
                optimizer.step()
        model.eval()
        with torch.no_grad():
            labels = torch.cat([model(x).argmax(1) for x in data.x_valid.split(_EVAL_BATCH)])
        accuracy = (labels == data.y_valid).sum().item() / len(labels)
        trial.report(accuracy, epoch)
        if epoch < n_epochs and trial.should_prune():
            raise optuna.TrialPruned()
    return float(accuracy)
