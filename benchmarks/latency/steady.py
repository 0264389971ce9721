"""Scores INT8 profiles, and FP32 ones from ten timings, against timings made all in turns.

    python -m benchmarks.latency.record --in-turns convnet:120:int8-steady mobile:120:int8-steady
    python -m benchmarks.latency.record --in-turns convnet:120:steady mobile:120:steady \\
        vit:120:steady
    python -m benchmarks.latency.steady

Each of ten splits has 60 models to calibrate on and 60 to predict. The last row calibrates as a
user does, with new timings, on the first split.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

import nas_surrogate as ns
from benchmarks.latency.cpu import N_TEST, Rows, fit, fit_from_wrong_defaults, predict, within
from benchmarks.latency.record import read
from benchmarks.latency.spaces import HELD_OUT, sample
from nas_surrogate.latency.fitting import most_telling
from nas_surrogate.latency.profile import DeviceProfile

N_FEW = 10
N_SPLITS = 10


def profiles(train: Rows, precision: str, seed: int) -> dict[str, DeviceProfile]:
    places = most_telling([row["features"] for row in train], precision, N_FEW)
    parts = {"60": train, "10 chosen": [train[i] for i in places], "10 at random": train[:N_FEW]}
    return {
        **{name: fit(rows, precision) for name, rows in parts.items()},
        **{
            f"{name}, wrong defaults": fit_from_wrong_defaults(rows, seed, precision)
            for name, rows in parts.items()
        },
    }


def score(space: str, precision: str) -> pd.Series:
    rows, shares = read(space, "int8-steady" if precision == "int8" else "steady"), []
    for seed in range(N_SPLITS):
        shuffled = [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]
        test, train = shuffled[:N_TEST], shuffled[N_TEST:]
        fitted = profiles(train, precision, seed)
        if seed == 0:
            fitted["calibrate_device"] = ns.calibrate_device(
                [sample(space, row["index"]) for row in train],
                precision=precision,
                n_timings=None if precision == "int8" else N_FEW,
                progress=False,
            )
        shares.append({name: within(predict(one, test), test, 0.1) for name, one in fitted.items()})
    return pd.DataFrame(shares).mean()


if __name__ == "__main__":
    cases = [*((space, "fp32") for space in HELD_OUT), ("convnet", "int8"), ("mobile", "int8")]
    print(pd.DataFrame({case: score(*case) for case in cases}).round(3).to_string())
