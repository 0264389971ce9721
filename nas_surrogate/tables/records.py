"""JSON and JSON Lines: finding the records."""

from __future__ import annotations

import json
import re
from typing import Any

import pandas as pd

from nas_surrogate._internal.files import unique_keys
from nas_surrogate.tables.cells import MISSING, clean, typed_series
from nas_surrogate.tables.columns import check_width

# Records need not share their keys, so a short file of them can describe a vast table.
MAX_RECORD_CELLS = 50_000_000
_NOT_SPACE = re.compile(r"\S")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


def parse_records(text: str) -> pd.DataFrame:
    """Read a list of objects, one object after another, or the layouts of ``to_json``."""
    documents = _documents(text)
    records = _unwrap(documents[0]) if len(documents) == 1 else documents
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(
                f"Record {number} is {record!r:.60}. Write each row as an object, "
                'such as {"run": 1, "epoch": 1, "accuracy": 0.9}.'
            )
    return from_records(records)


def from_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """A table with a column for each key that any record has."""
    names = dict.fromkeys(name for record in records for name in record)
    check_width(len(names))
    if len(records) * len(names) > MAX_RECORD_CELLS:
        raise ValueError(
            f"The {len(records):,} records have {len(names):,} different keys, which makes more "
            f"cells than the limit of {MAX_RECORD_CELLS:,}. Save only the keys that you need."
        )
    columns = {name: _column([record.get(name) for record in records]) for name in names}
    return pd.DataFrame(columns, index=range(len(records)))


def _column(values: list[Any]) -> pd.Series[Any]:
    cells = [(clean(value) or None) if isinstance(value, str) else value for value in values]
    # Converters from CSV leave numbers in quotes, and words such as "n/a" among them.
    known = [None if isinstance(c, str) and c.lower() in MISSING else c for c in cells]
    has_numbers = any(type(cell) in (str, int, float) for cell in known)
    if has_numbers and all(_JSON_NUMBER.fullmatch(c) for c in known if isinstance(c, str)):
        cells = [json.loads(cell) if isinstance(cell, str) else cell for cell in known]
    return typed_series(cells)


def _documents(text: str) -> list[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    documents, end = [], 0
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            found = text.split("\n")[error.lineno - 1][max(error.colno - 30, 0) :][:60]
            raise ValueError(
                f"Line {error.lineno} is not valid JSON near {found!r}: {error.msg}. "
                "Correct the line, or delete it if it was cut short."
            ) from error
        documents.append(document)
    return documents


def _unwrap(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    values = list(document.values())
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(v, dict) and all(map(str.isdigit, v)) for v in values):
        rows = dict.fromkeys(row for column in values for row in column)
        return [{name: column.get(row) for name, column in document.items()} for row in rows]
    return [document]
