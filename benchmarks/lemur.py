"""The shared LEMUR tables, joined."""

from __future__ import annotations

from pathlib import Path

import pandas as pd


def read_curves(data: Path, lengths: tuple[int, ...] = (5, 50)) -> pd.DataFrame:
    """Every epoch of the complete runs of these lengths, with the model's features if known."""
    trials = pd.read_parquet(data / "lemur_trials.parquet")
    models = pd.read_parquet(data / "lemur_models.parquet").drop(columns="family")
    trials = trials[trials["complete_curve"] & trials["run_epochs"].isin(lengths)]
    return trials.merge(models, how="left", on=["model", "channels", "height", "width", "classes"])
