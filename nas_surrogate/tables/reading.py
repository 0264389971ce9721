"""From a file or a DataFrame to a flat table."""

from __future__ import annotations

import gzip
import io
import math
import os
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from charset_normalizer import from_bytes

from nas_surrogate._internal.imports import import_extra
from nas_surrogate._internal.sqlite import refuse_database
from nas_surrogate.tables.cells import clean
from nas_surrogate.tables.columns import check_width
from nas_surrogate.tables.delimited import parse_delimited
from nas_surrogate.tables.records import from_records, parse_records

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame

MAX_BYTES = 200_000_000
# Parquet compresses so well that its size says little about the memory that it needs.
MAX_PARQUET_CELLS = 200_000_000
# The first that fits counts. A table has too few words to tell other code pages from the last.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]


def read_table(source: TableSource) -> pd.DataFrame:
    """Read CSV, TSV, JSON, JSON Lines, Parquet or a workbook, told apart by content.

    A warning tells of rows that are left out, such as totals, and of a guessed encoding.

    Args:
        source: A file of at most ``MAX_BYTES`` once unpacked, or a DataFrame, which is left
            unchanged.

    Returns:
        The rows, numbered from 0. Nested objects become columns such as ``params.lr``.

    Raises:
        ValueError: If the table is empty, too large, malformed, or can be read in two ways.

    Example:
        >>> read_table(pd.DataFrame({" run ": [1], "params": [{"lr": 0.1}]})).to_dict("records")
        [{'run': 1, 'params.lr': 0.1}]
    """
    table, notes = read_table_with_notes(source)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return table


def read_table_with_notes(source: TableSource) -> tuple[pd.DataFrame, list[str]]:
    """``read_table``, with what it would warn of."""
    if isinstance(source, pd.DataFrame):
        return _flatten(source), []
    path = Path(source).expanduser()
    notes: list[str] = []
    try:
        return _flatten(_read_file(path, notes)), [f"{path.name}: {note}" for note in notes]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except RecursionError:
        raise ValueError(f"{path}: The table is nested too deeply. Save flat records.") from None
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: The file is damaged: {error}. Copy it again.") from error


def _read_file(path: Path, notes: list[str]) -> pd.DataFrame:
    refuse_database(path)
    with path.open("rb") as file:
        _check_bytes(path.stat().st_size)
        # Neither a pipe nor gzip has a size to ask for, so the read is bounded too.
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_BYTES + 1)
    _check_bytes(len(data))
    if data.startswith(b"PAR1"):
        return _parse_parquet(data)
    if data.startswith(b"PK\x03\x04"):
        return parse_delimited(_first_sheet(data, notes), notes)
    text = _decode(data, notes)
    is_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    if is_json or "".join(text[:100].split()).startswith(("{", "[{")):
        return parse_records(text)
    return parse_delimited(text, notes)


def _check_bytes(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(
            f"The file, unpacked, is over the limit of {MAX_BYTES:,} bytes. "
            "Save only the rows and columns that you need, or use Parquet."
        )


def _parse_parquet(data: bytes) -> pd.DataFrame:
    arrow = import_extra("pyarrow", extra="parquet")
    file = import_extra("pyarrow.parquet", extra="parquet").ParquetFile(arrow.BufferReader(data))
    check_width(file.metadata.num_columns)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    n_cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
    if n_cells > MAX_PARQUET_CELLS:
        raise ValueError(
            f"The table has {n_cells:,} cells, over the limit of {MAX_PARQUET_CELLS:,}. "
            "Save only the rows and columns that you need."
        )
    return file.read().to_pandas()


def _first_sheet(data: bytes, notes: list[str]) -> str:
    """A workbook's first sheet that has cells, as CSV, so that titles and totals fare alike."""
    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    if "xl/workbook.xml" not in {member.filename for member in members}:
        raise ValueError(
            "The file is an archive, or a workbook of another kind than .xlsx. "
            "Unpack it, or save the table as CSV."
        )
    _check_bytes(sum(member.file_size for member in members))
    import_extra("openpyxl", extra="excel")
    try:
        book = pd.read_excel(io.BytesIO(data), None, header=None, dtype=object, na_filter=False)
    except (KeyError, SyntaxError) as error:
        raise zipfile.BadZipFile(error) from error
    names = [name for name, sheet in book.items() if not sheet.empty]
    if len(names) > 1:
        notes.append(f"Only the sheet {names[0]!r} is read, out of {len(names)}.")
    # pandas reads an error such as #DIV/0! as NaN, and an empty cell as empty text.
    options: dict[str, Any] = {"header": False, "index": False, "lineterminator": "\n"}
    return str(book[names[0]].to_csv(na_rep="#ERROR", **options)) if names else ""


def _decode(data: bytes, notes: list[str]) -> str:
    # Numbers and punctuation are nothing like prose, so no test of plausibility applies.
    unjudged: dict[str, Any] = {"steps": 1, "chunk_size": 1, "threshold": math.inf}
    match = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False, **unjudged).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(
            "The file is binary data, or text in another encoding than UTF-8, UTF-16 and "
            "Windows-1252. Save the table as CSV in UTF-8."
        )
    if match.encoding == "cp1252":
        notes.append("It is not UTF-8, and is read as Windows-1252.")
    # Files that were joined carry a byte-order mark at each seam.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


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
