"""The parameters and model features among a table's columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.logs.columns import (
    LENGTH_NAMES,
    PARAMS_GROUP,
    STEP_NAMES,
    listing,
    named_column,
)
from nas_surrogate.refitting.sources.column_kinds import (
    COUNT_NAMES,
    is_copy,
    is_identifier,
    is_outcome,
)
from nas_surrogate.replay.table_curves import Reports
from nas_surrogate.tables import find_column, numeric_column
from nas_surrogate.tables.columns import lists_as_text

_MAX_CHOICES = 50


def per_run(table: pd.DataFrame, row_runs: NDArray[np.intp]) -> pd.DataFrame:
    """A row per run, of the columns that are constant within each run."""
    groups = lists_as_text(table).groupby(row_runs)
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
    if any(PARAMS_GROUP.match(name) for name in settings.columns):
        return [name for name in varied if PARAMS_GROUP.match(name)]
    results = reports.groupby("run")["value"].agg(["last", "max", "min"])
    identifiers = [name for name in varied if _is_identifier(settings[name])]
    outcomes = [n for n in varied if n not in identifiers and _is_outcome(settings, n, results)]
    for kind, names in (("identifiers", identifiers), ("outcomes", outcomes)):
        if names:
            notes.append(f"Left out as {kind}: {', '.join(names)}.")
    return [name for name in varied if name not in identifiers + outcomes]


def _is_identifier(cells: pd.Series[Any]) -> bool:
    is_text = not pd.api.types.is_numeric_dtype(cells)
    has_many = is_text and cells.nunique() > min(_MAX_CHOICES, 0.8 * len(cells))
    return has_many or is_identifier(cells)


def _is_outcome(settings: pd.DataFrame, name: str, results: pd.DataFrame) -> bool:
    """Whether a column is known only after training, so that a gate must not see it."""
    cells = settings[name]
    is_length = find_column(cells.to_frame(), *STEP_NAMES, *LENGTH_NAMES) is not None
    return is_length or is_outcome(cells, settings) or is_copy(cells, results, or_near=True)


def params_of(settings: pd.DataFrame, columns: Sequence[str]) -> list[dict[str, Any]]:
    names = [
        match.string[match.end() :] if (match := PARAMS_GROUP.match(c)) else c for c in columns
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


def features_of(
    settings: pd.DataFrame, columns: Mapping[str, str], notes: list[str]
) -> list[dict[str, float] | None]:
    listed = ", ".join(columns.values())
    if not columns.keys() >= COUNT_NAMES.keys():
        if columns:
            notes.append(f"Left out as model features that need both params and macs: {listed}.")
        return [None] * len(settings)
    notes.append(f"Model features: {listed}.")
    rows = np.column_stack([numeric_column(settings, c) for c in columns.values()]).tolist()
    known = [{n: x for n, x in zip(columns, row, strict=True) if math.isfinite(x)} for row in rows]
    return [row if row.keys() >= COUNT_NAMES.keys() else None for row in known]
