"""Fit lemur-prior and write it into the package.

    python -m benchmarks.surrogates.fit_lemur_prior DATA

It also fits one prior per left-out dataset. Those give the validation scores.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.lemur import read_curves
from benchmarks.surrogates.export_trees import export_boosting
from benchmarks.surrogates.formula_scores import outer_range
from nas_surrogate import catalog
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.trees import TreeEnsemble, evaluate_terms

NAME = "lemur-prior"
EPOCHS = {5: (1, 5), 50: (1, 5, 15, 50)}
SETTINGS = ["lr", "batch", "momentum", "dropout"]
SIZES = ["nn_total_params", "true_macs", "leaf_layers", "activation_elements"]
COUNTS = ["conv_count", "depthwise_conv_count", "linear_count", "norm_count"]
TERMS = [*SETTINGS, "lr/(batch*(1 - momentum))", *SIZES, *COUNTS, "height", "epoch"]
# Users' studies lack some of the inputs, so the trees must have met each of them unknown.
UNKNOWN_SHARE = {"lr": 0.05, "batch": 0.12, "momentum": 0.2, "dropout": 0.2, "height": 0.05}


def training_rows(data: Path) -> pd.DataFrame:
    """One row per run and sampled epoch, with its normal score among the runs of its pool."""
    rows = read_curves(data).dropna(subset=SIZES)
    rows = pd.concat(
        rows[(rows["run_epochs"] == length) & rows["epoch"].isin(epochs)]
        for length, epochs in EPOCHS.items()
    )
    pool = rows.groupby(["dataset", "run_epochs", "epoch"], observed=True)["accuracy"]
    size = pool.transform("size")
    weight = size**-0.75  # Datasets weigh about equally.
    return rows.assign(score=ndtri((pool.rank() - 0.5) / size), weight=weight / weight.mean())


def fit(rows: pd.DataFrame, card: Card) -> TreeEnsemble:
    rng = np.random.default_rng(0)
    masked = rows.assign(
        **{
            name: rows[name].astype(float).mask(rng.random(len(rows)) < share)
            for name, share in UNKNOWN_SHARE.items()
        }
    )
    values = evaluate_terms([parse(term) for term in TERMS], masked)
    model = HistGradientBoostingRegressor(
        max_iter=250,
        max_depth=6,
        max_leaf_nodes=24,
        min_samples_leaf=40,
        max_features=0.4,
        early_stopping=False,
        random_state=0,
    ).fit(values, rows["score"], sample_weight=rows["weight"])
    ensemble = export_boosting(model, TERMS, card)
    np.testing.assert_allclose(
        ensemble.predict(masked[::50]), model.predict(values[::50]), atol=1e-3
    )
    return ensemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    rows = training_rows(parser.parse_args().data)
    card = Card(
        name=NAME,
        target="accuracy",
        direction="maximize",
        units="normal score among the runs of one search",
        # Height is left out: within a search it is the same for all, so it cannot rank them.
        ranges={
            name: outer_range(rows[name].dropna().astype(float))
            for name in [*SETTINGS, *SIZES, "epoch"]
        },
        limits=(
            "It ranks the runs of one search against each other. It does not predict an accuracy.",
            "Fitted on image classifiers trained with SGD at a constant learning rate, on images "
            "of 28 to 800 pixels.",
            "LEMUR dropped runs that stayed near chance, so it underrates the risk of failure.",
        ),
        provenance={
            "fitted_on": "LEMUR (Goodarzi et al. 2025, arXiv 2504.10552, MIT, ABrain One and "
            "contributors), as in nn-dataset 2.1.2",
            "command": "python -m benchmarks.surrogates.fit_lemur_prior DATA",
        },
    )
    correlations: dict[int, list[float]] = {length: [] for length in EPOCHS}
    for dataset, held_out in rows.groupby("dataset", observed=True):
        fold = fit(rows[rows["dataset"] != dataset], card)
        last = held_out[held_out["epoch"] == held_out["run_epochs"]]
        for length, pool in last.assign(predicted=fold.predict(last)).groupby("epoch"):
            correlations[length].append(pool["score"].corr(pool["predicted"], method="spearman"))
            print(
                f"{dataset}, {length} epochs: Spearman {correlations[length][-1]:.3f}", flush=True
            )
    scores = {
        f"spearman_unseen_dataset_{length}_epochs": round(float(np.mean(values)), 3)
        for length, values in correlations.items()
    }
    path = Path(catalog.__file__).parent / catalog.BUILT_IN[NAME]
    fit(rows, dataclasses.replace(card, scores=scores)).save(path)
    print(scores, f"{path.stat().st_size} bytes")


if __name__ == "__main__":
    main()
