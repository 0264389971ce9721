"""A table's columns as numbers or as lists of them, and how many it may have."""

from __future__ import annotations

import re
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.tables.cells import is_number

MAX_COLUMNS = 10_000
_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}


def check_width(n_columns: int) -> None:
    """Raise a ``ValueError`` for a table that is too wide."""
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"The table has at least {n_columns:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save a row per trial or epoch, with only the columns that you need."
        )


def numeric_column(table: pd.DataFrame, name: str) -> NDArray[np.float64]:
    """Return a column as floats, with NaN for missing cells and durations in seconds.

    Raises:
        ValueError: If a cell holds anything else.
    """
    column = table[name]
    if pd.api.types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(np.float64)
    if not pd.api.types.is_numeric_dtype(column):
        odd = [cell for cell in column.dropna() if not isinstance(cell, int | float | np.number)]
        if odd:
            # One word keeps a whole column as text, so point at the word.
            cell = next((cell for cell in odd if not is_number(str(cell))), odd[0])
            advice = "Write a plain number there, or leave the cell empty."
            if isinstance(cell, str) and is_number(cell):
                advice = "That is text: convert the column, as with pandas.to_numeric."
            place = f"{cell!r:.60} in row {[*map(repr, column)].index(repr(cell)) + 1}"
            raise ValueError(f"Column {name!r} must hold numbers, but has {place}. {advice}")
        if column.isna().all():
            return np.full(len(column), np.nan)
    return np.asarray(column.astype("Float64").to_numpy(float, na_value=np.nan), np.float64)


def as_numbers(cells: pd.Series[Any]) -> NDArray[np.float64] | None:
    """A column of numbers or flags as floats, with NaN for all that is not finite."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = as_numbers(pd.Series(cells.cat.categories))
        return None if levels is None else np.append(levels, np.nan)[cells.cat.codes]
    if cells.dtype == object:
        if pd.api.types.infer_dtype(cells.dropna()) not in _NUMERIC_KINDS:
            return None
        cells = cells.where(cells.notna(), np.nan).astype(float)
    elif cells.dtype.kind not in "biufm":
        return None
    numbers = numeric_column(cells.to_frame("cells"), "cells")
    is_infinite = np.isinf(numbers)
    return np.where(is_infinite, np.nan, numbers) if is_infinite.any() else numbers


def stray_word(cells: pd.Series[Any]) -> str | None:
    """The word that keeps a column of mostly numbers as text, if it is such a column."""
    if not pd.api.types.is_string_dtype(cells.dtype):
        return None
    levels = [str(level) for level in cells.dropna().astype(str).unique()[:1000]]
    words = [level for level in levels if not is_number(level)]
    return words[0][:40] if 0 < len(words) < len(levels) / 2 else None


def number_rows(table: pd.DataFrame) -> NDArray[np.intp]:
    """A number from 0 for each row, which equal rows share. Missing cells equal each other."""
    numbers, n_possible = np.zeros(len(table), np.int64), 1
    for _, cells in table.items():
        codes, levels = pd.factorize(cells)
        base = len(levels) + 1
        if n_possible * base >= 2**63:
            numbers, n_possible = pd.factorize(numbers)[0], len(table)
        numbers, n_possible = numbers * base + codes + 1, n_possible * base
    return pd.factorize(numbers)[0]


def filled_cells(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Each row's cells by their columns' names, without the missing ones."""
    rows: list[dict[str, Any]] = [{} for _ in table.index]
    for name, cells in table.items():
        for row, cell in compress(zip(rows, cells.tolist(), strict=True), cells.notna()):
            row[str(name)] = cell.item() if isinstance(cell, np.generic) else cell
    return rows


def holds_lists(cells: pd.Series[Any]) -> bool:
    """Whether the first filled cell is a list, or the text of one."""
    first = cells.first_valid_index()
    cell = None if first is None else cells[first]
    return isinstance(cell, list | tuple | np.ndarray) or str(cell).startswith("[")


def list_text(cell: Any) -> Any:
    """A list as text, which can be compared and be one of a parameter's choices."""
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return str(cell) if isinstance(cell, list | tuple | dict | set) else cell


def lists_as_text(table: pd.DataFrame) -> pd.DataFrame:
    """The table with ``list_text`` in every cell, so that its rows can be grouped."""
    texts = {str(c): cells.map(list_text) for c, cells in table.items() if cells.dtype == object}
    table = table.copy(deep=False)
    for name, cells in texts.items():
        table[name] = cells
    return table


def number_lists(table: pd.DataFrame, column: str) -> list[NDArray[np.float64]]:
    """Each cell of a column as an array, which is empty for a missing cell.

    Raises:
        ValueError: If a cell is not a list of numbers.
    """
    lists = []
    for row, (cell, is_missing) in enumerate(zip(table[column], table[column].isna(), strict=True)):
        items = [] if is_missing else cell
        if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
            # JSON, or a list or array as Python prints it.
            inner = re.sub("null|None", "nan", cell[1:-1])
            items = inner.split("," if "," in inner else None)
        try:
            lists.append(np.array(items, float).reshape(len(items)))
        except (TypeError, ValueError):
            raise ValueError(
                f"Row {row + 1} has {cell!r:.60} in {column}. "
                "Write a list of numbers there, such as [0.5, 0.7]."
            ) from None
    return lists
