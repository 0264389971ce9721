"""Scores the phone profiles with one family of models left out at a time, and rebuilds them.

    python -m benchmarks.latency.phones DATA_FOLDER [--write]

The terms were chosen on the CPU and GPU timings of the two ``DEVELOPMENT`` phones.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import stdtrit

import nas_surrogate as ns
from nas_surrogate.latency.cost_model import DEGREES_OF_FREEDOM, amounts_of_work
from nas_surrogate.latency.profile import PROFILES, DeviceProfile, scores
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.refitting.baselines import predict_latency_baselines

DEVELOPMENT = ("Redmi Note 9 Pro", "STK-L21")
WORK = (
    "true_macs",
    # Small feature maps keep the multipliers less busy.
    "true_macs/sqrt(height*width)",
    "nn_total_params",
    "conv_count",
    # The data lack most activation sizes. For plain convolutions this grows as they do.
    "sqrt(true_macs*height*width*conv_count)",
    "height*width*depthwise_conv_count",
)
TERMS = [f"{work}*{precision}" for work in WORK for precision in ("fp32", "(1 - fp32)")]
COUNTS = "true_macs nn_total_params nn_flops nn_total_layers conv_count depthwise_conv_count"
COLUMNS = [*COUNTS.split(), "height", "width", "channels", "fp32"]


def fit(rows: pd.DataFrame) -> DeviceProfile:
    return ns.calibrate_device(timings=rows[[*COLUMNS, "latency_ms"]], terms=TERMS)


def columns(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    return {name: rows[name].to_numpy(float) for name in COLUMNS}


def leave_families_out(rows: pd.DataFrame, backend: str) -> pd.DataFrame:
    """Each method's prediction for each row, and our error scale, from the other families."""
    folds = []
    for _, test in rows.groupby("family"):
        train = rows.drop(test.index)
        profile = fit(train)
        model = profile._model
        parts = model.parts(amounts_of_work(model.terms, test))
        ms = train.latency_ms.to_numpy(float)
        predicted = {
            "Profile": profile.predict(test),
            **predict_latency_baselines(columns(train), ms, columns(test), backend),
            "log_scale": [model.log_scale(row) for row in parts],
        }
        folds.append(pd.DataFrame(predicted, index=test.index))
    return pd.concat(folds).loc[rows.index]


def r2_log1p(predicted: pd.Series, ms: pd.Series) -> float:
    errors = np.log1p(predicted.clip(lower=0)) - np.log1p(ms)
    return float(1 - np.mean(errors**2) / np.var(np.log1p(ms)))


def write(rows: pd.DataFrame, held_out: pd.Series, name: str) -> None:
    fitted, first = fit(rows), rows.iloc[0]
    errors = np.log(rows.latency_ms / held_out).to_numpy(float)
    # Most rows are near-duplicates of one another, so the fit's own noise is too low for a new
    # kind of model. Each family counts once in this one.
    weights = 1 / rows.groupby("family").family.transform("size").to_numpy()
    worst = np.quantile(np.abs(errors), 0.9, weights=weights, method="inverted_cdf")
    noise = round(max(float(worst / stdtrit(DEGREES_OF_FREEDOM, 0.95)), fitted._model.noise), 4)
    limits = [
        "It was fitted on convolutional image classifiers, many of them near-duplicates.",
        "It describes the runtime that the data's authors used on this phone, not ONNX Runtime.",
        *(["The NPU mostly fell back to the GPU."] if first.backend == "npu" else []),
    ]
    card = dataclasses.replace(
        fitted.card,
        name=name,
        scores={
            "held_out_r2_log1p": round(r2_log1p(held_out, rows.latency_ms), 4),
            **scores(errors),
        },
        limits=tuple(limits),
        provenance={
            "timings": "Kayani, Kayani, Timofte and Ignatov 2026, github.com/ABrain-One/nn-stat "
            "(CC BY 4.0), with lost exponents restored and features added",
            "validation": "Each family of models left out in turn",
        },
    )
    DeviceProfile(
        card,
        dataclasses.replace(fitted._model, noise=noise),
        TimingSettings(machine=f"{first.device} ({first.soc})", provider=first.backend),
        unseen_kinds=("attention", "matmul", "recurrent"),
    ).save(Path(ns.__file__).parent / PROFILES[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the built-in profiles")
    args = parser.parse_args()
    table = pd.read_parquet(args.data / "latency_phones.parquet")
    table["fp32"] = table.precision == "fp32"
    table = table.astype(dict.fromkeys([*COLUMNS, "latency_ms"], float))
    results = {}
    for (device, backend), rows in table.groupby(["device", "backend"]):
        predicted = leave_families_out(rows, backend)
        half_width = predicted.pop("log_scale") * stdtrit(DEGREES_OF_FREEDOM, 0.95)
        ratio = predicted.Profile / rows.latency_ms
        name = f"{device.lower().replace(' ', '-')}-{backend}"
        results[device in DEVELOPMENT, backend, name] = {
            **{method: r2_log1p(ms, rows.latency_ms) for method, ms in predicted.items()},
            "median error": (ratio - 1).abs().median(),
            "90% interval holds": (np.log(ratio).abs() <= half_width).mean(),
        }
        if args.write:
            write(rows, predicted.Profile, name)
    report = pd.DataFrame(results).T.rename_axis(["development", "backend", "profile"])
    print(report.sort_index().round(3).to_string())
    print(report.groupby(["development", "backend"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
