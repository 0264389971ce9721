"""The one reader of users' tables, in the forms that people save them in."""

from nas_surrogate.tables.columns import numeric_column
from nas_surrogate.tables.reading import TableSource, read_table

__all__ = ["TableSource", "numeric_column", "read_table"]
