"""Latency formulas for each set-up of timm's timings, against linear fits.

    python -m benchmarks.refit.timm DATA

The target is ms per image. All sizes and checkpoints of one architecture stay in one fold.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.output import print_table
from benchmarks.refit.common import comparison, findings_for, kept
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.validation import FORMULA

FEATURES = ["infer_gmacs", "infer_macts", "param_count", "infer_img_size", "infer_batch_size"]
LINEAR = {
    "FLOPs": "Linear in FLOPs",
    "All inputs": "Linear in all inputs, in ms",
    "All inputs, log scale": "Linear",
}
MEASURES = ["R²", "R² in ms", "MAPE, %"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--core-seconds", type=float, default=10)
    args = parser.parse_args()
    timings = pd.read_parquet(args.data / "timm_latency.parquet")
    timings = timings.assign(
        ms=1000 / timings["infer_samples_per_sec"], model=timings["model"].str.split(".").str[0]
    )
    predictors = {"Formula": FORMULA, **LINEAR, "Boosting": "Boosting"}
    values = []
    for setup, own in timings.groupby("setup"):
        features = [name for name in FEATURES if own[name].nunique() > 1]
        rows = gather(own[["model", "ms", *features]], target="ms", features=features)
        findings = kept(f"timm-{setup}", partial(findings_for, rows, args.core_seconds))
        scores = comparison(findings).scores
        values.append(
            [
                [scores[p][m].value if p in scores else np.nan for p in predictors.values()]
                for m in MEASURES
            ]
        )
        print(setup, np.round(values[-1], 3).tolist(), flush=True)

    table = []
    for measure, own in zip(MEASURES, np.swapaxes(values, 0, 1), strict=True):
        better = -own if measure.startswith("MAPE") else own
        wins, counts = (better[:, :1] > better).sum(axis=0), np.isfinite(own).sum(axis=0)
        cells = [
            f"{np.nanmedian(x):.3g} ({w} of {n})"
            for x, w, n in zip(own.T, wins, counts, strict=True)
        ]
        table.append([measure, f"{np.median(own[:, 0]):.3g}", *cells[1:]])
    print_table(["Median (set-ups where the formula is better)", *predictors], table)


if __name__ == "__main__":
    main()
