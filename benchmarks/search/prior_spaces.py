"""Small search spaces whose recorded runs the prior is fitted on. No figure is reported on them.

Between them they cover transformers, recurrent and dense networks, five optimisers, warm-up and
decay, accuracies and losses, and searches over the architecture alone. Each is a generator that
takes a trial and yields first the model with an example input, then a value for each report.
Changing a space invalidates its file in ``recorded/``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.nn import functional as F

from benchmarks.search.cnn_spaces import SIDE, Images

_N_VALID = 600
_CONTEXT = 12
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "step": lambda done: 0.2 ** ((done > 0.5) + (done > 0.75)),
}


def _fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Images,
    *,
    n_epochs: int,
    batch_size: int,
    decay: str = "constant",
    warmup: float = 0.0,
    l1: float = 0.0,
    reports_loss: bool = False,
) -> Iterator[Any]:
    yield model, data.x_valid[:1]
    n_steps = n_epochs * math.ceil(len(data.y_train) / batch_size)

    def factor(step: int) -> float:
        done = (step + 0.5) / n_steps
        return done / warmup if done < warmup else _DECAYS[decay]((done - warmup) / (1 - warmup))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(n_epochs):
        model.train()
        for batch in torch.randperm(len(data.y_train)).split(batch_size):
            if len(batch) > 1:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(data.x_train[batch]), data.y_train[batch])
                if l1:
                    loss = loss + l1 * sum(p.abs().sum() for p in model.parameters())
                loss.backward()
                optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            logits, labels = model(data.x_valid[:_N_VALID]), data.y_valid[:_N_VALID]
        value = F.cross_entropy(logits, labels) if reports_loss else (logits.argmax(1) == labels)
        yield value.float().mean().item()


class _Transformer(nn.Module):
    def __init__(self, trial: BaseTrial, embed: Callable[[int], nn.Module], shape: tuple[int, int]):  # noqa: ANN204
        super().__init__()
        n_tokens, self.n_outputs = shape
        width = trial.suggest_categorical("d_model", [8, 16, 24, 32, 48])
        dropout = trial.suggest_float("dropout", 0.0, 0.4)
        self.embed = embed(width)
        self.position = nn.Parameter(0.1 * torch.randn(n_tokens, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
                for _ in range(trial.suggest_int("num_layers", 1, 2))
            )
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, self.n_outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.embed(x)
        tokens = tokens.flatten(2).mT if tokens.ndim == 4 else tokens
        return self.head(self.layers(tokens + self.position)[:, -1])


def vit(trial: BaseTrial, images: Images) -> Iterator[Any]:
    model = _Transformer(
        trial, lambda d: nn.Conv2d(images.shape[0], d, 8, 8), (4, images.n_classes)
    )
    lr = trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
    weight_decay = trial.suggest_float("weight_decay", 1e-4, 1.0, log=True)
    return _fit(
        model,
        torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True),
        images,
        n_epochs=16,
        batch_size=trial.suggest_categorical("batch_size", [64, 128, 256]),
        decay="cosine",
        warmup=trial.suggest_float("warmup_ratio", 0.0, 0.5),
    )


def letters(trial: BaseTrial, _: Images) -> Iterator[Any]:
    """Predicts the next letter of Python's own help texts."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).lower().split())
    codes = torch.tensor([ord(c) - 96 if "a" <= c <= "z" else 0 for c in text[:60_000]])
    windows = codes.unfold(0, _CONTEXT + 1, 13)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    train, valid = windows[:1600], windows[-_N_VALID:]
    data = Images(train[:, :-1], train[:, -1], valid[:, :-1], valid[:, -1], 27)
    model = _Transformer(trial, lambda d: nn.Embedding(27, d), (_CONTEXT, 27))
    lr = trial.suggest_float("lr", 1e-4, 3e-2, log=True)
    betas = (trial.suggest_float("beta1", 0.5, 0.99), 0.99)
    return _fit(
        model,
        torch.optim.AdamW(model.parameters(), lr, betas, fused=True),
        data,
        n_epochs=10,
        batch_size=100,
        decay="linear",
        warmup=trial.suggest_int("warmup_steps", 1, 100, log=True) / 160,
        reports_loss=True,
    )


def dense(trial: BaseTrial, images: Images) -> Iterator[Any]:
    size, width = math.prod(images.shape), trial.suggest_int("hidden_size", 8, 128, log=True)
    has_norm = trial.suggest_categorical("use_batchnorm", [False, True])
    dropout = trial.suggest_float("dropout_rate", 0.0, 0.7)
    layers: list[nn.Module] = [nn.Flatten()]
    for _ in range(trial.suggest_int("depth", 1, 3)):
        layers += [nn.Linear(size, size := width), *[nn.BatchNorm1d(width)] * has_norm]
        layers += [nn.ReLU(), nn.Dropout(dropout)]
    model = nn.Sequential(*layers, nn.Linear(size, images.n_classes))
    name = trial.suggest_categorical("optimizer", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"])
    options = {
        "lr": trial.suggest_float("lr", 1e-5, 1.0, log=True),
        "weight_decay": trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True),
    }
    if name == "SGD":
        options["momentum"] = trial.suggest_float("momentum", 0.0, 0.99)
    return _fit(
        model,
        getattr(torch.optim, name)(model.parameters(), **options),
        images,
        n_epochs=20,
        batch_size=trial.suggest_int("batch_size", 48, 384, log=True),
        decay=trial.suggest_categorical("scheduler", ["constant", "cosine", "step"]),
    )


def adam(trial: BaseTrial, images: Images) -> Iterator[Any]:
    """One model, under far wider ranges of Adam's settings than are of any use."""
    size = math.prod(images.shape)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(size, 24), nn.Tanh(), nn.Linear(24, images.n_classes)
    )
    optimizer = torch.optim.Adam(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-6, 1.0, log=True),
        betas=(trial.suggest_float("b1", 0.1, 0.999), trial.suggest_float("b2", 0.5, 0.9999)),
        eps=trial.suggest_float("eps", 1e-9, 1.0, log=True),
        weight_decay=trial.suggest_float("wd", 1e-7, 1.0, log=True),
        fused=True,
    )
    l1 = trial.suggest_float("l1_penalty", 1e-7, 1e-1, log=True)
    return _fit(model, optimizer, images, n_epochs=30, batch_size=175, l1=l1, reports_loss=True)


def blocks(trial: BaseTrial, images: Images) -> Iterator[Any]:
    """The architecture alone, trained by one recipe."""
    channels = trial.suggest_categorical("stem_channels", [4, 8, 12, 16])
    layers: list[nn.Module] = [nn.Conv2d(images.shape[0], channels, 4, 4), nn.ReLU()]
    for index in range(3):
        kind = trial.suggest_categorical(f"block_{index}", ["skip", "pool", "conv1", "conv3"])
        if kind == "pool":
            layers.append(nn.AvgPool2d(3, 1, 1))
        elif kind != "skip":
            width = trial.suggest_int(f"width_{index}", 4, 32, log=True)
            layers.append(nn.Conv2d(channels, channels := width, int(kind[-1]), padding="same"))
            layers += [nn.BatchNorm2d(channels), nn.ReLU()]
    side = trial.suggest_categorical("head_grid", [1, 2, 4])
    layers += [nn.AvgPool2d(SIDE // 4 // side), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(channels * side**2, images.n_classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True)
    return _fit(model, optimizer, images, n_epochs=20, batch_size=140, decay="cosine")


class _Recurrent(nn.Module):
    def __init__(self, trial: BaseTrial, images: Images) -> None:
        super().__init__()
        width = trial.suggest_int("hidden_dim", 4, 64, log=True)
        cell = getattr(nn, trial.suggest_categorical("cell", ["RNN", "GRU", "LSTM"]))
        n_layers = trial.suggest_int("n_layers", 1, 3)
        self.cell = cell(math.prod(images.shape) // 4, width, n_layers, batch_first=True)
        self.head = nn.Linear(width, images.n_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(x.reshape(len(x), 4, -1))[0][:, -1])


def recurrent(trial: BaseTrial, images: Images) -> Iterator[Any]:
    """The architecture alone, reading an image in four strips."""
    model = _Recurrent(trial, images)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    return _fit(model, optimizer, images, n_epochs=20, batch_size=175, reports_loss=True)


SPACES = {space.__name__: space for space in (vit, letters, dense, adam, blocks, recurrent)}
