"""The pools that pruners are compared on, by name."""

from __future__ import annotations

import json
import math
from functools import cache
from pathlib import Path

import pandas as pd

from benchmarks.lemur import read_curves
from benchmarks.search.tasks import RECORDED
from nas_surrogate.replay.pool import Pool, Run, infer_distributions

_DATASETS = ["celeba-gender", "cifar-10", "cifar-100", "imagenette", "mnist", "places365", "svhn"]
_TASKS = ["patch128_LSTM128_avg_bs64", "patch32_GRU64_avg_bs128", "patch32_LSTM128_bs128"]

GROUPS = {
    "lemur5": [f"lemur5/{name}" for name in _DATASETS],
    "lemur50": [f"lemur50/{name}" for name in _DATASETS if name != "places365"],
    "cnn": ["cnn/fashion_mnist", "cnn/cifar10"],
    "taskset": [f"taskset/{name}" for name in _TASKS],
}

_LEMUR_PARAMS = ["lr", "batch", "momentum", "dropout"]
_LEMUR_FEATURES = [
    *("nn_total_params", "nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention"),
    *("nn_has_residual", "nn_dropout_count", "true_macs", "leaf_layers", "conv_count"),
    *("depthwise_conv_count", "linear_count", "norm_count", "activation_elements"),
    *("channels", "height", "width"),
]


def load_pool(data: Path, name: str) -> Pool:
    """``name`` is a group and a dataset, as in ``lemur50/svhn`` or ``cnn/cifar10``."""
    group, dataset = name.split("/")
    if group.startswith("lemur"):
        runs = _lemur_runs(data, dataset, int(group.removeprefix("lemur")))
    elif group == "taskset":
        runs = _taskset_runs(data, dataset)
    else:
        runs = _recorded_runs(data, group, dataset)
    return Pool(
        name=name,
        direction="minimize" if group == "taskset" else "maximize",
        runs=runs,
        distributions=infer_distributions(runs),
    )


@cache
def _lemur(data: Path) -> pd.DataFrame:
    return read_curves(data).sort_values(["run_id", "epoch"])


def _lemur_runs(data: Path, dataset: str, length: int) -> list[Run]:
    rows = _lemur(data)
    rows = rows[(rows["dataset"] == dataset) & (rows["run_epochs"] == length)]
    curves, seconds = (
        rows[name].to_numpy(float).reshape(-1, length).tolist()
        for name in ("accuracy", "duration_s")
    )
    firsts = rows[::length][_LEMUR_PARAMS + _LEMUR_FEATURES].astype(float).to_dict("records")
    return [
        Run(
            params={name: row[name] for name in _LEMUR_PARAMS if not math.isnan(row[name])},
            steps=range(1, length + 1),
            values=curve,
            features=None
            if math.isnan(row["true_macs"])
            else {name: row[name] for name in _LEMUR_FEATURES},
            seconds=times,
        )
        for row, curve, times in zip(firsts, curves, seconds, strict=True)
    ]


def _taskset_runs(data: Path, task: str) -> list[Run]:
    rows = pd.read_parquet(data / "taskset_curves.parquet")
    rows = rows[rows["task"] == task].drop(columns=["task", "config"])
    # The first point is the loss before any training, which no epoch reports.
    curves = [curve[1:].astype(float).tolist() for curve in rows.pop("valid_loss")]
    return [
        Run(params=params, steps=range(1, len(curve) + 1), values=curve)
        for params, curve in zip(rows.to_dict("records"), curves, strict=True)
    ]


def _recorded_runs(data: Path, space: str, dataset: str) -> list[Run]:
    # These import torch, which the other pools do without.
    from benchmarks.search.cnn_spaces import SPACES, load_images
    from nas_surrogate import extract_features

    build, length = SPACES[space].build, SPACES[space].n_epochs
    images = load_images(data, dataset)
    steps = range(1, length + 1)
    runs = []
    for line in (RECORDED / f"{space}-{dataset}.jsonl").read_text().splitlines():
        record = json.loads(line)
        model = build(record["params"], images.shape, images.n_classes)
        runs.append(
            Run(
                params=record["params"],
                steps=steps,
                values=record["curve"],
                features=extract_features(model, images.shape).columns(),
                seconds=[record["cpu_s"] * step / length for step in steps],
            )
        )
    return runs
