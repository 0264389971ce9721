"""Ranks NAS-Bench-201 on each of its 27 devices from 20 timings.

    python -m benchmarks.latency.nasbench DATA_FOLDER [--development]

One profile is fitted on the networks' features, and one on a table that counts each cell's
operations. Design choices looked at the ``DEVELOPMENT`` devices only.
"""

from __future__ import annotations

import argparse
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

import nas_surrogate as ns
from nas_surrogate.latency.fitting import as_table
from nas_surrogate.latency.probes import Apply
from nas_surrogate.refitting.baselines import predict_latency_baselines

DEVELOPMENT = ("1080ti_1", "1080ti_256", "gold_6226", "pixel2", "fpga", "raspi4")
OPERATIONS = ("nor_conv_3x3", "nor_conv_1x1", "avg_pool_3x3", "skip_connect", "none")
N_ARCHITECTURES, N_TIMINGS, N_DRAWS = 1000, 20, 10
CACHE = Path("build/latency/nasbench.pickle")


def _conv(n_in: int, n_out: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(n_in, n_out, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(n_out))


def _edge(operation: str, width: int) -> nn.Module:
    if operation.startswith("nor_conv"):
        return _conv(width, width, int(operation[-1]))
    if operation == "avg_pool_3x3":
        return nn.AvgPool2d(3, 1, 1)
    return nn.Identity() if operation == "skip_connect" else Apply(lambda x: x * 0.0)


def _cell(x: Tensor, *edges: nn.Module) -> Tensor:
    nodes, remaining = [x], iter(edges)
    for _ in range(3):
        first, *rest = [next(remaining)(node) for node in nodes]
        nodes.append(sum(rest, first))
    return nodes[-1]


def network(operations: list[str]) -> nn.Module:
    """The benchmark's skeleton: three stages of five cells, with a residual block between."""
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)]
    for width in (16, 32, 64):
        if width > 16:
            body = nn.Sequential(_conv(width // 2, width, 3, 2), _conv(width, width, 3))
            short = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(width // 2, width, 1, bias=False))
            layers.append(Apply(lambda x, body, short: short(x) + body(x), body, short))
        layers += [Apply(_cell, *(_edge(name, width) for name in operations)) for _ in range(5)]
    head = nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*layers, *head)


def all_features(cells: pd.DataFrame) -> list[ns.Features]:
    if not CACHE.exists():
        features = []
        for operations in cells.to_numpy().tolist():
            with torch.device("meta"):
                model = network(operations)
            features.append(ns.extract_features(model, (3, 32, 32)))
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        CACHE.write_bytes(pickle.dumps(features))
    return pickle.loads(CACHE.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--development", action="store_true", help="only those devices")
    args = parser.parse_args()
    table = pd.read_parquet(args.data / "nasbench201.parquet").sample(
        N_ARCHITECTURES, random_state=0
    )
    cells = table[[f"op{index}" for index in range(6)]].astype(str)
    features = all_features(cells)
    counts = pd.DataFrame({name: (cells == name).sum(axis=1) for name in OPERATIONS})
    columns = {block: pd.DataFrame(as_table(features, block, None)) for block in (1, 8, 16)}
    plain = {name: column.to_numpy() for name, column in columns[1].items()}
    devices = [name.removeprefix("lat_") for name in table if name.startswith("lat_")]
    rows = []
    for device in DEVELOPMENT if args.development else devices:
        ms = table[f"lat_{device}"].to_numpy(float)
        for draw in range(N_DRAWS):
            order = np.random.default_rng(draw).permutation(len(ms))
            train, test = order[:N_TIMINGS], order[N_TIMINGS:]
            train = train[ms[train] > 0]
            by_model = ns.calibrate_device([features[i] for i in train], timings=ms[train])
            by_table = ns.calibrate_device(timings=counts.iloc[train].assign(ms=ms[train]))
            parts = [{k: v[rows] for k, v in plain.items()} for rows in (train, test)]
            predicted = {
                "From models": by_model.predict(columns[by_model._channel_block].iloc[test]),
                "From a table": by_table.predict(counts.iloc[test]),
                **predict_latency_baselines(parts[0], ms[train], parts[1]),
            }
            scores = {name: spearmanr(p, ms[test]).statistic for name, p in predicted.items()}
            # The best that any function of the counts can do: their groups' own mean ranks.
            ranks = pd.Series(ms).rank()
            best = ranks.groupby([counts[name].to_numpy() for name in OPERATIONS]).transform("mean")
            rows.append({"device": device, **scores, "Ceiling": spearmanr(best, ms).statistic})
    report = pd.DataFrame(rows).groupby("device").mean()
    print(report.round(3).to_string())
    print(
        report.groupby(report.index.isin(DEVELOPMENT))
        .mean()
        .rename_axis("development")
        .round(3)
        .to_string()
    )
    print(report.mean().round(3).to_string())


if __name__ == "__main__":
    main()
