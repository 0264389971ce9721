"""The shared LEMUR tables, joined."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

ELEVEN = [
    *("nn_total_params", "nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention"),
    *("nn_has_residual", "nn_dropout_count", "batch", "lr", "momentum", "dropout"),
]
TRUE_COUNTS = [
    *("true_macs", "leaf_layers", "conv_count", "depthwise_conv_count", "linear_count"),
    *("norm_count", "activation_elements", "height"),
]


def read_rows(data: Path) -> pd.DataFrame:
    """Every epoch of every run, with the model's features if known."""
    trials = pd.read_parquet(data / "lemur_trials.parquet")
    models = pd.read_parquet(data / "lemur_models.parquet").drop(columns="family")
    return trials.merge(models, how="left", on=["model", "channels", "height", "width", "classes"])


def read_curves(data: Path, lengths: tuple[int, ...] = (5, 50)) -> pd.DataFrame:
    """Every epoch of the complete runs of these lengths."""
    rows = read_rows(data)
    return rows[rows["complete_curve"] & rows["run_epochs"].isin(lengths)].reset_index(drop=True)


def read_three_epochs(data: Path) -> pd.DataFrame:
    """Epochs 1, 5 and 50 of the runs whose model is known, as the article has them."""
    rows = read_rows(data).dropna(subset=["nn_total_params"])
    # A model without the hyperparameter has no dropout.
    return rows[rows["epoch"].isin((1, 5, 50))].fillna({"dropout": 0.0})
