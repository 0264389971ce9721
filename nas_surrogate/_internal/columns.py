"""Named columns of a DataFrame or a mapping as float arrays, without importing pandas."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd

Table: TypeAlias = "pd.DataFrame | Mapping[str, ArrayLike]"
Floats: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]

# Exports of trial logs put these before a parameter's name.
_EXPORT_PREFIXES = ("", "params_", "params.", "config/", "user_attrs_")


class Rowwise:
    """A dataclass whose arrays and tables, also those within its dicts, all have the same rows."""

    def take(self, rows: Rows | Flags) -> Self:
        """Some of the rows. All else stays that of the whole, so an input may become constant."""

        def taken(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: taken(item) for name, item in value.items()}
            if hasattr(value, "iloc"):
                return value.iloc[rows].reset_index(drop=True)
            return value.take(rows) if isinstance(value, np.ndarray | Rowwise) else value

        if rows.dtype == bool and rows.all():
            return self
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(**taken(vars(self)))


def read_columns(table: Table, names: Iterable[str]) -> tuple[dict[str, Floats], int]:
    """Read some columns of a table.

    A scalar stands for the same value in every row, and missing values become NaN. A column named
    ``optimizer=adam`` that the table lacks is 1 where ``optimizer`` is ``"adam"``, and else 0.

    Returns:
        One read-only array per name, all of one length, and that length.

    Raises:
        ValueError: If a column is absent, is not numeric or has another length than the rest.
    """
    if not hasattr(table, "keys"):
        raise TypeError(
            "The table must be a DataFrame or a mapping from column names to values, "
            f"but got a {type(table).__name__}."
        )
    names = list(names)
    derived = {name: find_values(table, name) for name in names if name not in table}
    if missing := [name for name, values in derived.items() if values is None]:
        present = ", ".join(map(repr, table.keys())) or "none"
        raise ValueError(
            f"The table has no column {', '.join(map(repr, missing))}. Add it, or rename one of "
            f"its columns: {present[:500]}."
        )
    columns = {
        name: _as_floats(name, (derived if name in derived else table)[name]) for name in names
    }
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Columns must be scalars or equally long, but the lengths are {lengths}.")
    n_rows = next(iter(lengths.values())) if lengths else _count_rows(table)
    return {name: _read_only(column, n_rows) for name, column in columns.items()}, n_rows


def read_labels(values: Any) -> NDArray[np.str_]:
    """Categories as text, the form in which surrogates store them."""
    return np.asarray(values, dtype=object).astype(str)


def has_column(table: Table, name: str) -> bool:
    """Whether ``read_columns`` would find it."""
    return hasattr(table, "keys") and (name in table or find_values(table, name) is not None)


def find_values(table: Any, name: str) -> Any:
    """The values of a column, also one that the table has in another form, or None."""
    keys = {str(key).strip(): key for key in table.keys()}  # noqa: SIM118 (a Series has values)
    for prefix in _EXPORT_PREFIXES:
        if prefix + name in keys:
            return table[keys[prefix + name]]
        for place in (index for index, character in enumerate(name) if character == "="):
            if prefix + name[:place] in keys:
                return read_labels(table[keys[prefix + name[:place]]]) == name[place + 1 :]
    return None


def _read_only(column: Floats, n_rows: int) -> Floats:
    if not column.ndim:
        return np.broadcast_to(column, n_rows)
    view = column.view()  # Ten times quicker than broadcasting, which counts for a single row.
    view.flags.writeable = False
    return view


def _count_rows(table: Any) -> int:
    """The length of a table where only columns that were not asked for can tell it."""
    if getattr(table, "ndim", None) == 2:
        return len(table)
    lengths = {
        len(values)
        for _, values in table.items()
        if isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    }
    return lengths.pop() if len(lengths) == 1 else 1


def _as_floats(name: str, values: Any) -> Floats:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"Column {name!r} must hold one number per row: {error}") from error
    if array.ndim > 1:
        raise ValueError(
            f"Column {name!r} must hold one number per row, but has shape {array.shape}. "
            "Flatten it, or drop a second column of the same name."
        )
    if array.dtype.kind in "biuf":
        return array.astype(np.float64, copy=False)
    # Dates and durations would silently become nanoseconds on the way through objects.
    if array.dtype.kind in "mM":
        raise ValueError(f"Column {name!r} must be numeric, but holds {array.dtype} values.")
    return np.array([_as_float(name, x) for x in array.ravel().tolist()]).reshape(array.shape)


def _as_float(name: str, value: Any) -> float:
    # pandas' own missing value can only be here if the caller has imported pandas.
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return np.nan
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise ValueError(
        f"Column {name!r} must be numeric, but holds the {type(value).__name__} "
        f"{reprlib.repr(value)}. Convert it to numbers first."
    )
