"""``nas-surrogate dataset``: how hard an image set is, and what finding that out cost."""

from __future__ import annotations

import argparse
import math
import os
import time
import timeit
import warnings
from typing import Any

from nas_surrogate._internal.imports import import_and_call, importable
from nas_surrogate.cli.output import Result, check_outputs, format_table
from nas_surrogate.dataset.baseline import BASELINE_EPOCHS
from nas_surrogate.dataset.description import (
    MAX_SIDE,
    DatasetDescription,
    UnfamiliarDataWarning,
    describe_dataset,
)
from nas_surrogate.dataset.surrogate import dataset_surrogate

_BATCH, _FILTERS, _UNITS = 64, 16, 64
_WARM_UP_STEPS, _MIN_STEPS, _TIMING_S = 2, 3, 0.5
_STEP_NAMES = {"reading": "reading the sample", "probe": "probe classifier"}


def run(args: argparse.Namespace) -> Result:
    """Describe the dataset, and weigh the cost of that against training."""
    check_outputs([args.out], [args.data])
    with importable(os.getcwd()), warnings.catch_warnings():
        warnings.simplefilter("ignore", UnfamiliarDataWarning)  # The notes say the same.
        try:
            description = describe_dataset(
                _data(args.data), n_train=args.n_train, seed=args.seed, cache=not args.no_cache
            )
        except TypeError as error:  # What the user's code gave is no dataset.
            raise ValueError(f"{args.data}: {error}") from error
    surrogate = dataset_surrogate(description)
    if args.out:
        surrogate.save(args.out)
    row = {name: low for name, (low, _) in surrogate.card.ranges.items()}
    stage1_s = sum(description.seconds.values())
    stage2_s = min(timeit.repeat(lambda: surrogate.predict(row), number=1, repeat=20))
    training_s = args.train_seconds or _time_training(description)
    facts = {
        "data": args.data,
        "summary": str(description),
        **vars(description),
        "is_familiar": description.is_familiar,
        "cost": {
            "stage1_s": stage1_s,
            "stage2_s": stage2_s,
            "training_s": training_s,
            "is_training_measured": not args.train_seconds,
            "break_even_k": stage1_s / training_s,
        },
        "out": args.out,
    }
    values = {name: f"{value:.4g}" for name, value in description.measures.items()}
    rows = [
        [_STEP_NAMES.get(name, name), values.get(name, ""), f"{seconds:.3f}"]
        for name, seconds in description.seconds.items()
    ]
    when = " when first run (the measures came from the cache)" if description.is_cached else ""
    whose = "as given" if args.train_seconds else "a small CNN's 20 epochs on this CPU"
    cost = (
        f"Stage 1 cost {stage1_s:.2f} s{when}. Stage 2 costs {1000 * stage2_s:.2f} ms per model.\n"
        f"One training run takes {training_s:,.1f} s ({whose}), "
        f"so Stage 1 cost {100 * stage1_s / training_s:.3g}% of one."
    )
    table = format_table([["Measure", "Value", "Seconds"], *rows], right=(1, 2))
    saved = args.out and f"Saved the surrogate as {args.out}."
    return Result(facts, [f"{args.data}: {description}", table, cost, saved])


def _data(text: str) -> Any:
    """The text itself, unless it names something in the user's code."""
    if os.path.exists(os.path.expanduser(text)) or ":" not in os.path.splitdrive(text)[1]:
        return text
    return import_and_call(text)


def _time_training(description: DatasetDescription) -> float:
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
    return sum(timed) / len(timed) * BASELINE_EPOCHS * description.n_train / len(x)
