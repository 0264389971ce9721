"""The parameters and model features among a table's columns."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.features.record import Features
from nas_surrogate.replay.table_columns import (
    FALLING,
    HELD_OUT,
    LENGTH_NAMES,
    RISING,
    RUN_NAMES,
    SECONDS_NAMES,
    STEP_NAMES,
    list_text,
    listing,
    named_column,
    words_of,
)
from nas_surrogate.replay.table_curves import Reports
from nas_surrogate.tables import find_column, numeric_column

_PARAMS_GROUP = re.compile(r"(params|parameters|hparams|hyperparameters|config)[./]", re.IGNORECASE)
_IDENTIFIER_WORDS = {"id", "uid", "uuid", "run", "trial", "index", "unnamed", "seed", "hash"}
_OUTCOME_WORDS = {
    *("final", "best", "last", "rank", "result", "objective", "state", "status", "complete"),
    *("completed", "finished", "pruned", "stopped", "diverged", "failed", "duration", "time"),
    *("seconds", "elapsed", "runtime", "timestamp", "date", "datetime"),
}
_MAX_CHOICES = 50

_COUNTS = {"nn_total_params": ["params", "n_params", "num_params"], "true_macs": ["macs"]}
_LEMUR = ["nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention", "nn_has_residual"]
_LEMUR += ["nn_dropout_count"]
_SHAPE = ["channels", "height", "width"]


def per_run(table: pd.DataFrame, row_runs: NDArray[np.intp]) -> pd.DataFrame:
    """A row per run, of the columns that are constant within each run."""
    texts = {c: cells.map(list_text) for c, cells in table.items() if cells.dtype == object}
    groups = table.assign(**{str(c): cells for c, cells in texts.items()}).groupby(row_runs)
    return groups.first().loc[:, groups.nunique().max() <= 1]


def given_params(table: pd.DataFrame, settings: pd.DataFrame, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"params must be a list of column names, such as [{names!r}].")
    columns = list(dict.fromkeys(named_column(table, "--params", name) for name in names))
    for column in columns:
        if column not in settings:
            raise ValueError(
                f"--params names {column!r}, which changes within a run or is part of the curve. "
                f"Choose from: {listing(list(settings))}."
            )
    return columns


def default_params(settings: pd.DataFrame, reports: Reports, notes: list[str]) -> list[str]:
    varied = [str(name) for name, cells in settings.items() if cells.nunique(dropna=False) > 1]
    # A table that groups its parameters has said which they are.
    if any(_PARAMS_GROUP.match(name) for name in settings.columns):
        return [name for name in varied if _PARAMS_GROUP.match(name)]
    results = reports.groupby("run")["value"].agg(["last", "max", "min"])
    identifiers = [name for name in varied if _is_identifier(settings[name])]
    outcomes = [n for n in varied if n not in identifiers and _is_outcome(settings[n], results)]
    for kind, names in (("identifiers", identifiers), ("outcomes", outcomes)):
        if names:
            notes.append(f"Left out as {kind}: {', '.join(names)}.")
    return [name for name in varied if name not in identifiers + outcomes]


def _is_identifier(cells: pd.Series[Any]) -> bool:
    if words_of(str(cells.name)) & _IDENTIFIER_WORDS or find_column(cells.to_frame(), *RUN_NAMES):
        return True
    is_text = not pd.api.types.is_numeric_dtype(cells)
    return is_text and cells.nunique() > min(_MAX_CHOICES, 0.8 * len(cells))


def _is_outcome(cells: pd.Series[Any], results: pd.DataFrame) -> bool:
    """Whether a column is known only after training, so that a gate must not see it."""
    name = str(cells.name)
    if words_of(name) & _OUTCOME_WORDS:
        return True
    # As text, "loss" is the choice of a loss function.
    if not pd.api.types.is_numeric_dtype(cells):
        return False
    if words_of(name) & {*RISING, *FALLING, *HELD_OUT, "test", "value"}:
        return True
    if find_column(cells.to_frame(), *STEP_NAMES, *LENGTH_NAMES, *SECONDS_NAMES):
        return True
    numbers = numeric_column(cells.to_frame(name), name)
    return any(np.allclose(numbers, results[kind], equal_nan=True) for kind in results)


def params_of(settings: pd.DataFrame, columns: Sequence[str]) -> list[dict[str, Any]]:
    names = [
        match.string[match.end() :] if (match := _PARAMS_GROUP.match(c)) else c for c in columns
    ]
    rows: list[dict[str, Any]] = [{} for _ in settings.index]
    for name, column in zip(names, columns, strict=True):
        cells = settings[column]
        for row, cell, is_missing in zip(rows, cells.tolist(), cells.isna(), strict=True):
            if not is_missing:
                row[name if names.count(name) == 1 else column] = _plain(cell)
    return rows


def _plain(cell: object) -> object:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    # No range of numbers holds an infinity, but a set of choices holds its text.
    return cell if isinstance(cell, int | float) and math.isfinite(cell) else str(cell)


def find_feature_columns(settings: pd.DataFrame) -> dict[str, str]:
    """The column of each model feature that the table has."""
    names = [*Features(params=0, macs=0).columns(), *_LEMUR, *_SHAPE, *_COUNTS]
    numeric = settings.select_dtypes(["number", "bool"])
    found = {n: c for n in names if (c := find_column(numeric, n, *_COUNTS.get(n, ())))}
    # These are also common names of hyperparameters, so they count only in their usual company.
    doubtful = [] if found.keys() >= set(_SHAPE) else [*_SHAPE]
    if find_column(numeric, "true_macs") is None:
        doubtful.append("depth")
    return {name: column for name, column in found.items() if name not in doubtful}


def features_of(
    settings: pd.DataFrame, columns: Mapping[str, str], notes: list[str]
) -> list[dict[str, float] | None]:
    listed = ", ".join(columns.values())
    if not columns.keys() >= _COUNTS.keys():
        if columns:
            notes.append(f"Left out as model features that need both params and macs: {listed}.")
        return [None] * len(settings)
    notes.append(f"Model features: {listed}.")
    rows = np.column_stack([numeric_column(settings, c) for c in columns.values()]).tolist()
    known = [{n: x for n, x in zip(columns, row, strict=True) if math.isfinite(x)} for row in rows]
    return [row if row.keys() >= _COUNTS.keys() else None for row in known]
