"""Pools of recorded runs that are no task's own files: LEMUR's, and ours with all features."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from optuna.distributions import BaseDistribution

from benchmarks.lemur import read_curves
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import Direction
from nas_surrogate.replay.pool import Pool, distributions_of

RECORDED = Path(__file__).parents[1] / "recorded"

_LEMUR_PARAMS = ["lr", "batch", "momentum", "dropout"]
_LEMUR_FEATURES = [
    *("nn_total_params", "nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention"),
    *("nn_has_residual", "nn_dropout_count", "true_macs", "leaf_layers", "conv_count"),
    *("depthwise_conv_count", "linear_count", "norm_count", "activation_elements"),
    *("channels", "height", "width"),
]


def run_of(
    params: Mapping[str, Any],
    values: Iterable[float | None],
    seconds: float | None = None,
    features: Mapping[str, float] | None = None,
) -> LoggedTrial:
    """A run that reported these values at the steps from 1."""
    return LoggedTrial(
        name="",
        state="complete",
        params=params,
        curve=dict(enumerate(np.array(values, float).tolist(), start=1)),
        seconds=None if pd.isna(seconds) else seconds,
        features=features or {},
    )


def pool_of(
    name: str,
    direction: Direction,
    runs: Sequence[LoggedTrial],
    ranges: Mapping[str, BaseDistribution] | None = None,
) -> Pool:
    ranges = ranges or distributions_of(runs)
    return Pool(name=name, objectives={"value": direction}, runs=runs, distributions=ranges)


def lemur_pool(data: Path, name: str) -> Pool:
    """``name`` has a number of epochs and a dataset, as in ``lemur50/svhn``."""
    length, dataset = name.removeprefix("lemur").split("/")
    rows = read_curves(data).dropna(subset="true_macs").sort_values(["run_id", "epoch"])
    rows = rows[(rows["dataset"] == dataset) & (rows["run_epochs"] == int(length))]
    curves = rows["accuracy"].to_numpy(float).reshape(-1, int(length))
    lasts = rows[int(length) - 1 :: int(length)][_LEMUR_PARAMS + _LEMUR_FEATURES].astype(float)
    # Its runs were timed on mixed hardware, so epochs are their cost.
    runs = [
        run_of(
            {name: row[name] for name in _LEMUR_PARAMS if not math.isnan(row[name])},
            curve,
            features={name: row[name] for name in _LEMUR_FEATURES},
        )
        for row, curve in zip(lasts.to_dict("records"), curves, strict=True)
    ]
    return pool_of(name, "maximize", runs)


def load_pool(data: Path, name: str) -> Pool:
    """Our runs of a space on a dataset, as in ``cnn/cifar10``, with their models' features."""
    # These import torch, which the other pools do without.
    from benchmarks.search.cnn_spaces import SPACES, load_images
    from nas_surrogate import extract_features

    space, dataset = name.split("/")
    images, runs = load_images(data, dataset), []
    for line in (RECORDED / f"{space}-{dataset}.jsonl").read_text().splitlines():
        record = json.loads(line)
        model = SPACES[space].build(record["params"], images.shape, images.n_classes)
        features = extract_features(model, images.shape).columns()
        runs.append(run_of(record["params"], record["curve"], record["cpu_s"], features))
    return pool_of(name, "maximize", runs)
