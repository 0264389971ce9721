"""Three small search spaces that train in seconds on one core.

``cnn`` is the space that results are reported on. The pruner's constants may be tuned on ``mixed``
(three optimisers) and ``annealed`` (a cosine schedule, so the best runs often start slowly).
Changing a space invalidates its files in ``recorded/``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.nn import functional as F

SIDE = 16
N_TRAIN = 1400
N_VALID = 1000


@dataclass(frozen=True)
class Images:
    x_train: torch.Tensor
    y_train: torch.Tensor
    x_valid: torch.Tensor
    y_valid: torch.Tensor
    n_classes: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x_train.shape[1:])


def load_images(data: Path, name: str) -> Images:
    """A fixed split of one shared image set, standardised and scaled to 16 pixels."""
    with np.load(data / "images" / f"{name}.npz") as arrays:
        order = np.random.default_rng(0).permutation(len(arrays["y"]))[: N_TRAIN + N_VALID]
        x = torch.from_numpy(arrays["x"][order]).permute(0, 3, 1, 2).float()
        y = torch.from_numpy(arrays["y"][order]).long()
    x = F.interpolate(x, size=SIDE, mode="area")
    x = (x - x[:N_TRAIN].mean()) / x[:N_TRAIN].std()
    return Images(x[:N_TRAIN], y[:N_TRAIN], x[N_TRAIN:], y[N_TRAIN:], int(y.max()) + 1)


@dataclass(frozen=True)
class Setup:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch_size: int
    schedule: torch.optim.lr_scheduler.LRScheduler | None = None


def cnn(trial: BaseTrial, images: Images) -> Setup:
    n_blocks = trial.suggest_int("n_blocks", 1, 3)
    width = trial.suggest_int("width", 4, 24, log=True)
    batch_norm = trial.suggest_categorical("batch_norm", [False, True])
    units = trial.suggest_int("units", 16, 128, log=True)
    layers: list[nn.Module] = []
    channels = images.shape[0]
    for block in range(n_blocks):
        layers.append(nn.Conv2d(channels, width * 2**block, 3, padding=1))
        channels = width * 2**block
        layers += [nn.BatchNorm2d(channels)] if batch_norm else []
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    model = nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channels * (SIDE >> n_blocks) ** 2, units),
        nn.ReLU(),
        nn.Dropout(trial.suggest_float("dropout", 0.0, 0.6)),
        nn.Linear(units, images.n_classes),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-4, 0.5, log=True),
        momentum=trial.suggest_float("momentum", 0.0, 0.95),
        weight_decay=trial.suggest_float("weight_decay", 1e-6, 1e-2, log=True),
        fused=True,
    )
    return Setup(model, optimizer, trial.suggest_int("batch_size", 16, 256, log=True))


def mixed(trial: BaseTrial, images: Images) -> Setup:
    layers: list[nn.Module] = []
    size = int(np.prod(images.shape))
    if trial.suggest_categorical("stem", ["none", "conv"]) == "conv":
        filters = trial.suggest_int("filters", 4, 16, log=True)
        layers += [nn.Conv2d(images.shape[0], filters, 4, stride=2, padding=1), nn.ReLU()]
        size = filters * (SIDE // 2) ** 2
    layers.append(nn.Flatten())
    dropout = trial.suggest_float("dropout", 0.0, 0.5)
    for index in range(trial.suggest_int("n_layers", 1, 3)):
        units = trial.suggest_int(f"n_units_{index}", 8, 128, log=True)
        layers += [nn.Linear(size, units), nn.ReLU(), nn.Dropout(dropout)]
        size = units
    model = nn.Sequential(*layers, nn.Linear(size, images.n_classes))
    name = trial.suggest_categorical("optimizer", ["Adam", "RMSprop", "SGD"])
    lr = trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=lr)
    return Setup(model, optimizer, trial.suggest_categorical("bs", [32, 64, 128]))


def annealed(trial: BaseTrial, images: Images) -> Setup:
    channels = trial.suggest_int("channels", 4, 20, log=True)
    activation = getattr(nn, trial.suggest_categorical("activation", ["ReLU", "Tanh", "SiLU"]))
    layers = [nn.Conv2d(images.shape[0], channels, 4, stride=4), activation()]
    for _ in range(trial.suggest_int("n_convs", 0, 2)):
        layers += [nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)]
        layers.append(activation())
    model = nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Dropout(trial.suggest_float("p_drop", 0.0, 0.5)),
        nn.Linear(channels * (SIDE // 4) ** 2, images.n_classes),
    )
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-3, 1.0, log=True),
        momentum=0.9,
        weight_decay=trial.suggest_float("wd", 1e-5, 3e-2, log=True),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, SPACES["annealed"][1])
    return Setup(model, optimizer, 2 ** trial.suggest_int("log2_batch", 5, 8), schedule)


SPACES: dict[str, tuple[Callable[[BaseTrial, Images], Setup], int]] = {
    "cnn": (cnn, 15),
    "mixed": (mixed, 10),
    "annealed": (annealed, 25),
}


def train(setup: Setup, images: Images, n_epochs: int) -> Iterator[float]:
    """Yield the validation accuracy after each epoch."""
    for _ in range(n_epochs):
        setup.model.train()
        for batch in torch.randperm(len(images.y_train)).split(setup.batch_size):
            setup.optimizer.zero_grad()
            F.cross_entropy(setup.model(images.x_train[batch]), images.y_train[batch]).backward()
            setup.optimizer.step()
        if setup.schedule is not None:
            setup.schedule.step()
        setup.model.eval()
        with torch.no_grad():
            predicted = torch.cat([setup.model(x).argmax(1) for x in images.x_valid.split(250)])
        yield (predicted == images.y_valid).sum().item() / len(predicted)
