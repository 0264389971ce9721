"""From a file or a DataFrame to a flat table."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from nas_surrogate._internal.extras import import_extra
from nas_surrogate.tables.cells import clean
from nas_surrogate.tables.delimited import parse_delimited
from nas_surrogate.tables.limits import MAX_BYTES, MAX_PARQUET_CELLS, check_size
from nas_surrogate.tables.records import from_records, parse_records

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def read_table(source: TableSource) -> pd.DataFrame:
    """Read CSV, TSV, JSON, JSON Lines or Parquet, told apart by content.

    Args:
        source: A file of at most ``MAX_BYTES``, or a DataFrame, which is left unchanged.

    Returns:
        The rows, numbered from 0. Nested objects become columns such as ``params.lr``.

    Raises:
        ValueError: If the table is empty, too large, malformed, or can be read in two ways.

    Example:
        >>> read_table(pd.DataFrame({" run ": [1], "params": [{"lr": 0.1}]})).to_dict("records")
        [{'run': 1, 'params.lr': 0.1}]
    """
    if isinstance(source, pd.DataFrame):
        return _flatten(source)
    path = Path(source).expanduser()
    try:
        return _flatten(_read_file(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except RecursionError:
        raise ValueError(f"{path}: The table is nested too deeply. Save flat records.") from None


def _read_file(path: Path) -> pd.DataFrame:
    with path.open("rb") as file:
        # A pipe has no size to ask for, so the read is bounded too.
        if path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(
                f"The file is over the limit of {MAX_BYTES:,} bytes. "
                "Save only the rows and columns that you need, or use Parquet."
            )
    if data.startswith(b"PAR1"):
        return _parse_parquet(data)
    text = _decode(data)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if is_json or "".join(text[:100].split()).startswith(("{", "[{")):
        return parse_records(text)
    return parse_delimited(text)


def _parse_parquet(data: bytes) -> pd.DataFrame:
    arrow = import_extra("pyarrow", extra="parquet")
    file = import_extra("pyarrow.parquet", extra="parquet").ParquetFile(arrow.BufferReader(data))
    check_size(0, file.metadata.num_columns)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    n_cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
    if n_cells > MAX_PARQUET_CELLS:
        raise ValueError(
            f"The table has {n_cells:,} cells, over the limit of {MAX_PARQUET_CELLS:,}. "
            "Save only the rows and columns that you need."
        )
    return file.read().to_pandas()


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")) or (not is_utf16 and b"\0" in data):
        raise ValueError(
            "The file is a workbook, an archive or other binary data. "
            "Unpack it, or save the table as CSV in UTF-8."
        )
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {error.encoding.upper()}: it has "
            f"{error.object[error.start : error.end]!r}. Save the file as UTF-8."
        ) from error
    # Files that were joined carry a byte-order mark at each seam.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n") + "\n"


def _flatten(table: pd.DataFrame) -> pd.DataFrame:
    if table.empty:
        raise ValueError("The table has no rows. It needs column names and at least one row.")
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    table = (table.reset_index(levels) if levels else table).reset_index(drop=True)
    columns: dict[str, pd.Series[Any]] = {}
    for label, column in table.items():
        parts = label if isinstance(label, tuple) else (label,)
        name = ".".join(filter(None, (clean(str(part)) for part in parts)))
        found = {name: column}
        if column.dtype == object and {type(cell) for cell in column.dropna()} == {dict}:
            nested = from_records([cell if isinstance(cell, dict) else {} for cell in column])
            inner = nested if nested.empty else _flatten(nested)
            found = {f"{name}.{key}": cells for key, cells in inner.items()}
        if repeated := found.keys() & columns.keys():
            raise ValueError(f"Two columns are named {min(repeated)!r}. Rename or delete one.")
        columns |= found
    return pd.DataFrame(columns)
