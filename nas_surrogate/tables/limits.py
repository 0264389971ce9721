"""How large a table may be."""

MAX_BYTES = 200_000_000
# Parquet compresses so well that its size says little about the memory that it needs.
MAX_PARQUET_CELLS = 200_000_000
# Records need not share their keys, so a short file of them can describe a vast table.
MAX_RECORD_CELLS = 50_000_000
MAX_COLUMNS = 10_000


def check_size(n_records: int, n_columns: int) -> None:
    """Raise a ``ValueError`` for a table that is too wide, or has too many cells for records."""
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"The table has at least {n_columns:,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save a row per trial or epoch, with only the columns that you need."
        )
    if n_records * n_columns > MAX_RECORD_CELLS:
        raise ValueError(
            f"The {n_records:,} records have {n_columns:,} different keys, which makes more cells "
            f"than the limit of {MAX_RECORD_CELLS:,}. Save only the keys that you need."
        )
