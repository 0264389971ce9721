"""The one reader of users' tables, in the forms that people save them in."""

from nas_surrogate.tables.columns import find_column, numeric_column
from nas_surrogate.tables.limits import MAX_BYTES, MAX_PARQUET_CELLS
from nas_surrogate.tables.reading import TableSource, read_table

__all__ = [
    "MAX_BYTES",
    "MAX_PARQUET_CELLS",
    "TableSource",
    "find_column",
    "numeric_column",
    "read_table",
]
