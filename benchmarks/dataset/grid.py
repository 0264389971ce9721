"""The models and settings of the baseline-plus-offset corpus, and how one run is trained."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.dataset.variants import Split

SCORED_EPOCHS = (1, 2, 3, 5, 10, 20)
_GROUP_SIZE = 9
_BATCHES = (32, 64, 128)
_LR_RANGES = {"sgd": (1e-4, 0.3), "adam": (3e-5, 3e-2)}


class Settings(NamedTuple):
    """One run. The learning rate is constant, so each epoch also ends a shorter run."""

    style: str
    blocks: int
    filters: int
    units: int
    dropout: float
    optimizer: str
    lr: float
    momentum: float | None
    batch: int
    epochs: int


def draw_group(name: str, number: int, n_train: int) -> list[Settings]:
    """Three runs of each style on one variant. Every third group is long."""
    key = zlib.crc32(name.encode())
    rng = np.random.default_rng([key, number])
    batch, epochs = min(_BATCHES[(key + number) % len(_BATCHES)], n_train), 5 if number % 3 else 20
    # One learning rate from each ninth of the range, so that few runs cover it evenly.
    places = (rng.permutation(_GROUP_SIZE) + rng.random(_GROUP_SIZE)) / _GROUP_SIZE
    group = []
    for style, place in zip(["lenet", "vgg", "resnet"] * 3, places, strict=True):
        optimizer = str(rng.choice(list(_LR_RANGES)))
        low, high = _LR_RANGES[optimizer]
        momentum = float(rng.choice([0.0, 0.5, 0.8, 0.9, 0.9, 0.95]))
        group.append(
            Settings(
                style,
                blocks=int(rng.integers(1, 4)),
                filters=int(rng.choice([4, 8, 16], p=[0.4, 0.45, 0.15])),
                units=int(rng.choice([16, 32, 64, 128, 256, 512])),
                dropout=int(rng.integers(0, 7)) / 10,
                optimizer=optimizer,
                lr=float(f"{low * (high / low) ** place:.2g}"),
                momentum=momentum if optimizer == "sgd" else None,
                batch=batch,
                epochs=epochs,
            )
        )
    return group


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_normed(before, after, 3, 2), nn.ReLU(), *_normed(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*_normed(before, after, 1, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.skip(x))


def _normed(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(after)]


def build_model(settings: Settings, shape: tuple[int, ...], n_classes: int) -> nn.Module:
    """Each block halves the side and doubles the filters. Half of the VGGs are normalised."""
    channels, side, _ = shape
    layers: list[nn.Module] = []
    if settings.style == "resnet":
        layers += [*_normed(channels, settings.filters, 3, 1), nn.ReLU()]
        channels = settings.filters
    for block in range(settings.blocks):
        width = settings.filters * 2**block
        if settings.style == "resnet":
            layers.append(ResidualBlock(channels, width))
        elif settings.style == "lenet":
            layers += [nn.Conv2d(channels, width, 5, padding=2), nn.ReLU()]
        else:
            for before in (channels, width):
                plain = [nn.Conv2d(before, width, 3, padding=1)]
                layers += _normed(before, width, 3, 1) if settings.units in (16, 64, 256) else plain
                layers.append(nn.ReLU())
        if settings.style != "resnet":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        channels, side = width, math.ceil(side / 2)
    if settings.style == "resnet":
        layers.append(nn.AdaptiveAvgPool2d(1))
        side = 1
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channels * side**2, settings.units),
        nn.ReLU(),
        nn.Dropout(settings.dropout),
        nn.Linear(settings.units, n_classes),
    )


def to_tensors(split: Split) -> list[torch.Tensor]:
    """The split with channels first and standardised pixels."""
    x_train, y_train, x_valid, y_valid = map(torch.tensor, split)
    x_train, x_valid = (
        x.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        for x in (x_train, x_valid)
    )
    mean, spread = x_train.mean(), x_train.std()
    return [(x_train - mean) / spread, y_train, (x_valid - mean) / spread, y_valid]


def train(
    model: nn.Module, settings: Settings, tensors: list[torch.Tensor]
) -> Iterator[float | None]:
    """Yield None after each step, and the held-out accuracy after each scored epoch."""
    x, y, x_valid, y_valid = tensors
    # This is quicker, but torch corrupted its memory when the ResNets had it too.
    if settings.style != "resnet":
        model.to(memory_format=torch.channels_last)
    weights, lr = model.parameters(), settings.lr
    if settings.optimizer == "adam":
        optimizer = torch.optim.Adam(weights, lr, fused=True)
    else:
        optimizer = torch.optim.SGD(weights, lr, momentum=settings.momentum, fused=True)
    n_steps = len(y) // settings.batch
    for epoch in range(1, settings.epochs + 1):
        model.train()
        for batch in torch.randperm(len(y)).split(settings.batch)[:n_steps]:
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
            yield None
        if epoch in SCORED_EPOCHS:
            model.eval()
            with torch.no_grad():
                predicted = torch.cat([model(part).argmax(1) for part in x_valid.split(256)])
            yield (predicted == y_valid).float().mean().item()
