"""Regenerate the article's analysis with our refit, and print its figures beside ours.

python -m benchmarks.refit.published DATA
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score

import nas_surrogate as ns
from benchmarks.lemur import ELEVEN
from benchmarks.output import print_table
from benchmarks.refit.common import by_row, comparison, findings_for, kept, read_lemur, score
from nas_surrogate.refitting.analysis import Analysis
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.validation import FIXED, FORMULA

BASELINES = ["Linear", "Ridge", "Random forest", "Boosting"]
LATENCY_FEATURES = ["nn_flops", "nn_total_params", "nn_total_layers", "height", "fp32"]
# The article's figures that are not on the formulas' cards.
UNSEEN = {FORMULA: 0.231, FIXED: 0.22, "Linear": 0.21, "Random forest": 0.34, "Boosting": 0.35}
LATE_EPOCHS = 0.04
LATENCY = {"cpu": 0.61, "gpu": 0.74, "npu": 0.67}


def training_r2(findings: Analysis) -> str:
    return next(f"{1 - point.training_error:.3f}" for point in findings.front if point.is_chosen)


def per_dataset(lemur: pd.DataFrame) -> None:
    table = []
    for dataset, own in lemur[lemur["epoch"] == 50].groupby("dataset", observed=True):
        features = [name for name in ELEVEN if own[name].nunique() > 1]
        rows = gather(own.drop(columns="family"), target="accuracy", features=features)
        findings = kept(f"published-{dataset}", partial(findings_for, rows, 25))
        published = ns.load(str(dataset))
        predicted = published.predict(own)
        is_defined = np.isfinite(predicted)
        table.append(
            [
                *(str(dataset), str(len(rows)), ", ".join(findings.search.screening.ranked[:2])),
                f"{published.card.scores['r2_published']:.2f}",
                f"{r2_score(own['accuracy'][is_defined], predicted[is_defined]):.2f}",
                training_r2(findings),
                *(score(comparison(findings), name) for name in [FORMULA, *BASELINES]),
            ]
        )
    header = ["Epoch 50", "Rows", "Top by dCor", "Published", "On our rows", "Ours, training"]
    print_table([*header, "Ours, held out", *BASELINES], table)


def across_datasets(lemur: pd.DataFrame) -> None:
    rows = gather(lemur, target="accuracy", features=[*ELEVEN, "epoch"], group="dataset")
    findings = kept("published-universal", partial(findings_for, by_row(rows), 120))
    unseen = comparison(findings, "Leaving one dataset out")
    published = ns.load("universal").card.scores["r2_published"]
    table = [["Training", f"{published:g}", training_r2(findings)]]
    table += [[f"Unseen dataset: {p}", f"{r2:g}", score(unseen, p)] for p, r2 in UNSEEN.items()]
    late = score(comparison(findings, "Leaving the late epochs out"), FORMULA)
    table.append(["Epoch 50 from epochs 1 and 5", f"{LATE_EPOCHS:g}", late])
    table.append(
        ["Unseen family", "", score(comparison(findings, "Leaving one family out"), FORMULA)]
    )
    print_table(["R² across datasets", "Published", "Ours"], table)
    print(findings.formula, *findings.search.screening.notes, sep="\n", end="\n\n")


def latency(data: Path) -> None:
    phones = pd.read_parquet(data / "latency_phones.parquet").drop(columns="family")
    phones["fp32"] = phones["precision"] == "fp32"
    columns = [FORMULA, "Shipped: published formula", "Linear in FLOPs", "PALEO", "Boosting"]
    table = []
    for backend, published in LATENCY.items():
        found = []
        for device, own in phones[phones["backend"] == backend].groupby("device", observed=True):
            rows = gather(own, target="latency_ms", features=LATENCY_FEATURES)
            found.append(kept(f"published-{device}-{backend}", partial(findings_for, rows, 8)))
        scores = [comparison(findings).scores for findings in found]
        for measure in ("R²", "R² in ms"):
            medians = (np.median([one[p][measure].value for one in scores]) for p in columns)
            shown = f"{published:g}" if measure == "R²" else "0.42 to 0.49"
            table.append([f"{backend}, {measure}", shown, *(f"{value:.2f}" for value in medians)])
    print_table(["Median of five phones", "Published", *columns], table)
    print("Variance inflation of input size:", f"{found[0].inflation['height']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    lemur = read_lemur(data)
    per_dataset(lemur)
    across_datasets(lemur)
    latency(data)


if __name__ == "__main__":
    main()
