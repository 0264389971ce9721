"""Small search spaces that train in seconds on one core, on which figures are reported.

``cnn`` trains with SGD, ``mixed`` with one of three optimisers, and ``annealed`` under a cosine
schedule, so that its best runs often start slowly. Changing a space invalidates its files in
``recorded/``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.nn import functional as F

SIDE = 16
N_TRAIN = 1400
N_VALID = 1000

Params = Mapping[str, Any]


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


class Space(NamedTuple):
    """Its parameters; the model, optimiser and batch size that they give; and its length."""

    suggest: Callable[[BaseTrial], None]
    build: Callable[[Params, Sequence[int], int], nn.Module]
    recipe: Callable[[Params, nn.Module], tuple[torch.optim.Optimizer, int]]
    n_epochs: int
    is_annealed: bool = False


def suggest_cnn(trial: BaseTrial, widths: tuple[int, int] = (4, 24), min_batch: int = 16) -> None:
    trial.suggest_int("n_blocks", 1, 3)
    trial.suggest_int("width", *widths, log=True)
    trial.suggest_categorical("batch_norm", [False, True])
    trial.suggest_int("units", 16, 128, log=True)
    trial.suggest_float("dropout", 0.0, 0.6)
    trial.suggest_float("lr", 1e-4, 0.5, log=True)
    trial.suggest_float("momentum", 0.0, 0.95)
    trial.suggest_float("weight_decay", 1e-6, 1e-2, log=True)
    trial.suggest_int("batch_size", min_batch, 256, log=True)


def _build_cnn(params: Params, shape: Sequence[int], n_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    channels = shape[0]
    for block in range(params["n_blocks"]):
        layers.append(nn.Conv2d(channels, params["width"] * 2**block, 3, padding=1))
        channels = params["width"] * 2**block
        layers += [nn.BatchNorm2d(channels)] if params["batch_norm"] else []
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channels * (SIDE >> params["n_blocks"]) ** 2, params["units"]),
        nn.ReLU(),
        nn.Dropout(params["dropout"]),
        nn.Linear(params["units"], n_classes),
    )


def _cnn_recipe(params: Params, model: nn.Module) -> tuple[torch.optim.Optimizer, int]:
    settings = {name: params[name] for name in ("lr", "momentum", "weight_decay")}
    model.to(memory_format=torch.channels_last)
    return torch.optim.SGD(model.parameters(), **settings, fused=True), params["batch_size"]


def _suggest_mixed(trial: BaseTrial) -> None:
    if trial.suggest_categorical("stem", ["none", "conv"]) == "conv":
        trial.suggest_int("filters", 4, 16, log=True)
    trial.suggest_float("dropout", 0.0, 0.5)
    for index in range(trial.suggest_int("n_layers", 1, 3)):
        trial.suggest_int(f"n_units_{index}", 8, 128, log=True)
    trial.suggest_categorical("optimizer", ["Adam", "RMSprop", "SGD"])
    trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
    trial.suggest_categorical("bs", [32, 64, 128])


def _build_mixed(params: Params, shape: Sequence[int], n_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    size = math.prod(shape)
    if params["stem"] == "conv":
        layers += [nn.Conv2d(shape[0], params["filters"], 4, stride=2, padding=1), nn.ReLU()]
        size = params["filters"] * (SIDE // 2) ** 2
    layers.append(nn.Flatten())
    for index in range(params["n_layers"]):
        units = params[f"n_units_{index}"]
        layers += [nn.Linear(size, units), nn.ReLU(), nn.Dropout(params["dropout"])]
        size = units
    return nn.Sequential(*layers, nn.Linear(size, n_classes))


def _mixed_recipe(params: Params, model: nn.Module) -> tuple[torch.optim.Optimizer, int]:
    kind = getattr(torch.optim, params["optimizer"])
    return kind(model.parameters(), lr=params["learning_rate"]), params["bs"]


def _suggest_annealed(trial: BaseTrial) -> None:
    trial.suggest_int("channels", 4, 20, log=True)
    trial.suggest_categorical("activation", ["ReLU", "Tanh", "SiLU"])
    trial.suggest_int("n_convs", 0, 2)
    trial.suggest_float("p_drop", 0.0, 0.5)
    trial.suggest_float("lr", 1e-3, 1.0, log=True)
    trial.suggest_float("wd", 1e-5, 3e-2, log=True)
    trial.suggest_int("log2_batch", 5, 8)


def _build_annealed(params: Params, shape: Sequence[int], n_classes: int) -> nn.Module:
    channels, activation = params["channels"], getattr(nn, params["activation"])
    layers = [nn.Conv2d(shape[0], channels, 4, stride=4), activation()]
    for _ in range(params["n_convs"]):
        layers += [nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)]
        layers.append(activation())
    head = nn.Linear(channels * (SIDE // 4) ** 2, n_classes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(params["p_drop"]), head)


def _annealed_recipe(params: Params, model: nn.Module) -> tuple[torch.optim.Optimizer, int]:
    settings = {"lr": params["lr"], "momentum": 0.9, "weight_decay": params["wd"]}
    return torch.optim.SGD(model.parameters(), **settings, fused=True), 2 ** params["log2_batch"]


SPACES = {
    "cnn": Space(suggest_cnn, _build_cnn, _cnn_recipe, 15),
    "mixed": Space(_suggest_mixed, _build_mixed, _mixed_recipe, 10),
    "annealed": Space(_suggest_annealed, _build_annealed, _annealed_recipe, 25, is_annealed=True),
}


def train(space: Space, params: Params, model: nn.Module, images: Images) -> Iterator[float]:
    """Yield the validation accuracy after each epoch."""
    optimizer, batch_size = space.recipe(params, model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, space.n_epochs)
    for _ in range(space.n_epochs):
        model.train()
        for batch in torch.randperm(len(images.y_train)).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(model(images.x_train[batch]), images.y_train[batch]).backward()
            optimizer.step()
        if space.is_annealed:
            schedule.step()
        model.eval()
        with torch.no_grad():
            predicted = torch.cat([model(x).argmax(1) for x in images.x_valid.split(250)])
        yield (predicted == images.y_valid).sum().item() / len(predicted)
