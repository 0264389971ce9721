"""Whether describing a dataset pays: its cost against that of training."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from nas_surrogate.dataset.baseline import BASELINE_EPOCHS
from nas_surrogate.dataset.description import MAX_SIDE, DatasetDescription

_BATCH, _FILTERS, _UNITS = 64, 16, 64
_WARM_UP_STEPS, _MIN_STEPS, _TIMING_S = 2, 3, 0.5


class Payoff(NamedTuple):
    """The seconds of Stage 1, of Stage 2 for one model, and of one training run."""

    stage1_s: float
    stage2_s: float
    training_s: float

    @property
    def break_even(self) -> float:
        """K: how many training runs Stage 1 costs."""
        return self.stage1_s / self.training_s

    def speed_up(self, n_candidates: int) -> float:
        """The time to train so many candidates over the time to predict them."""
        return n_candidates * self.training_s / (self.stage1_s + n_candidates * self.stage2_s)


def time_training(description: DatasetDescription, n_epochs: int = BASELINE_EPOCHS) -> float:
    """The seconds that a small LeNet would train for on this CPU, from a few of its steps.

    Larger images count as if shrunk to the size that is measured, so this errs on the short side.
    """
    import torch
    from torch import nn

    channels, *sides = description.shape
    height, width = (math.ceil(side * min(1, MAX_SIDE / max(sides))) for side in sides)
    with torch.random.fork_rng(devices=[]):
        model = nn.Sequential(
            *(nn.Conv2d(channels, _FILTERS, 5, padding=2), nn.ReLU()),
            nn.MaxPool2d(2, ceil_mode=True),
            *(nn.Conv2d(_FILTERS, 2 * _FILTERS, 5, padding=2), nn.ReLU()),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(2 * _FILTERS * math.ceil(height / 4) * math.ceil(width / 4), _UNITS),
            nn.ReLU(),
            nn.Linear(_UNITS, description.n_classes),
        )
        x = torch.rand(min(_BATCH, description.n_train), channels, height, width)
        y = torch.randint(description.n_classes, (len(x),))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    steps_s: list[float] = []
    while len(steps_s) < _WARM_UP_STEPS + _MIN_STEPS or sum(steps_s[_WARM_UP_STEPS:]) < _TIMING_S:
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        steps_s.append(time.perf_counter() - start)
    timed = steps_s[_WARM_UP_STEPS:]
    return sum(timed) / len(timed) * n_epochs * description.n_train / len(x)
