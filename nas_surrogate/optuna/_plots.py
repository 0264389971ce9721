"""Pictures of a study's decisions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from optuna import Study

from nas_surrogate._internal.imports import import_extra
from nas_surrogate.optuna._explain import explain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SAVINGS = {
    "stopped": "Avoided by stopping",
    "rejected": "Avoided by rejecting",
    "infeasible": "Avoided by limits",
}


def plot_forecasts(study: Study, *, ax: Axes | None = None) -> Axes:
    """Plot each completed trial's forecast and 90% interval against its actual value.

    Trials complete because they did well, so more of them lie above their forecast than below.

    Args:
        study: A study with one objective.
        ax: Where to draw. By default, a new figure.
    """
    rows = explain(study).dropna(subset=["prediction", "value"])
    if rows.empty:
        raise ValueError(
            "No completed trial has a forecast yet. SurrogatePruner makes them in studies with "
            "one objective, once one trial has finished and three have trained."
        )
    ax = ax or _new_axes()
    errors = [rows["prediction"] - rows["low"], rows["high"] - rows["prediction"]]
    label = "Forecast and 90% interval"
    ax.errorbar(rows["value"], rows["prediction"], errors, fmt="o", elinewidth=0.7, label=label)
    start = rows["value"].iloc[0]
    ax.axline((start, start), slope=1, color="grey", linestyle="--", label="Exact")
    ax.set(xlabel="Actual final value", ylabel="Predicted", title="Predicted against actual")
    ax.legend()
    return ax


def plot_savings(study: Study, *, ax: Axes | None = None) -> Axes:
    """Plot the steps spent, and those avoided against running every trial to the end.

    Args:
        study: A study with a completed trial, which shows how long a full one is.
        ax: Where to draw. By default, a new figure.
    """
    rows = explain(study)
    is_complete = rows["state"] == "COMPLETE"
    if not is_complete.any():
        raise ValueError("No trial has completed yet, so the length of a full one is unknown.")
    spent = rows["steps"]
    unit = "Steps"
    if not spent[is_complete].any():  # Without reports, a trial costs all or nothing.
        spent, unit = (is_complete & (rows["decision"] != "infeasible")).astype(int), "Trials"
    unspent = (spent[is_complete].max() - spent).clip(lower=0)
    layers = {"Spent": spent}
    for decision, label in _SAVINGS.items():
        if (is_saved := rows["decision"] == decision).any():
            layers[label] = unspent.where(is_saved, 0)
    ax = ax or _new_axes()
    ax.stackplot(
        rows["number"], *(layer.cumsum() for layer in layers.values()), labels=list(layers)
    )
    total = sum(int(layer.sum()) for layer in layers.values())
    title = f"{unit} spent: {spent.sum():,} of {total:,}"
    ax.set(xlabel="Trial", ylabel=f"{unit}, cumulative", title=title)
    ax.legend(loc="upper left")
    return ax


def _new_axes() -> Axes:
    axes: Axes = import_extra("matplotlib.pyplot", extra="plot").subplots(layout="constrained")[1]
    return axes
