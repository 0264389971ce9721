"""Looking up a table's columns."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.tables.cells import is_number


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """Return the table's spelling of the first of ``names`` that it has, or ``None``.

    Letter case, accents, spaces, underscores and other punctuation are ignored.

    Raises:
        ValueError: If several columns match a name and none is spelled exactly like it.

    Example:
        >>> find_column(pd.DataFrame({"Run ID": [1]}), "trial", "run_id")
        'Run ID'
    """
    keys = {column: _key(column) for column in table.columns}
    for name in names:
        if name in keys:
            return name
        wanted = _key(name)
        matches = [column for column, key in keys.items() if key == wanted]
        if len(matches) > 1:
            raise ValueError(f"The columns {matches} could each be {name!r}. Rename all but one.")
        if matches:
            return matches[0]
    return None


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
            raise ValueError(f"Column {name!r} must hold numbers, but has {cell!r:.60}. {advice}")
        if column.isna().all():
            return np.full(len(column), np.nan)
    return np.asarray(column.astype("Float64").to_numpy(float, na_value=np.nan), np.float64)


def stray_word(cells: pd.Series[Any]) -> str | None:
    """The word that keeps a column of mostly numbers as text, if it is such a column."""
    if not pd.api.types.is_string_dtype(cells.dtype):
        return None
    levels = [str(level) for level in cells.dropna().astype(str).unique()[:1000]]
    words = [level for level in levels if not is_number(level)]
    return words[0][:40] if 0 < len(words) < len(levels) / 2 else None


@lru_cache(maxsize=2**14)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())
