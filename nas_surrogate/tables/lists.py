"""Cells that hold a list, such as a whole learning curve."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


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
