"""CSV and its relatives: finding the delimiter, the header and the rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pandas as pd

from nas_surrogate.tables.cells import clean, is_number, parse_columns
from nas_surrogate.tables.limits import check_size

# In the order that settles a tie: a comma is the likeliest to be part of a cell.
_DELIMITERS = "\t;|,"
_N_SAMPLE_ROWS = 100

_GROUPS = {"params", "user_attrs", "system_attrs", "value", "values"}
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|mean|average|avg|median|min|max|std|stdev|count):?", re.IGNORECASE
)

_Row = tuple[int, list[str]]


def parse_delimited(text: str) -> pd.DataFrame:
    """Read delimited text. Unlike ``pandas.read_csv``, refuse a row that has lost cells."""
    samples = {delimiter: _sample(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda delimiter: _fit(samples[delimiter]))
    check_size(0, max((len(cells) for _, cells in samples[delimiter]), default=0))
    rows = list(_rows(text, delimiter))
    if not rows:
        return pd.DataFrame()
    start = _header_position(rows[:_N_SAMPLE_ROWS])
    header_line, header = rows[start]
    headers = [header]
    if start + 1 < len(rows) and _is_second_level(header, below := rows[start + 1][1]):
        headers.append(below)
        header = [".".join(filter(None, map(clean, pair))) for pair in zip(*headers, strict=True)]
    names = _names((header_line, header), above=rows[:start])

    # Logs that were joined or appended to repeat their header.
    body = [row for row in rows[start + 1 :] if row[1] not in headers]
    while len(body) > 1 and _is_summary(body):
        body.pop()
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in body:
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but the header on line {header_line} has "
                f"{width}: {delimiter.join(cells)!r:.80}. Complete or delete the line, and put "
                f"quotes around cells that contain {delimiter!r}."
            )
    columns = {}
    for i, name in enumerate(names):
        column = [cells[i] if i < len(cells) else "" for _, cells in body]
        if name or any(map(str.strip, column)):
            columns[name or f"Unnamed: {i}"] = column
    return pd.DataFrame(parse_columns(columns, [line for line, _ in body], delimiter=delimiter))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Each row that is neither blank nor a comment, with the line that it starts on."""
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            joined = "".join(cells)
            # A quote that is never closed takes in all later rows, and their delimiters.
            if "\n" in joined and cells[-1].endswith("\n") and lines.tell() == len(text):
                raise csv.Error("a quote is never closed")
            if joined.strip() and not cells[0].startswith("# "):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} cannot be read: {error}. Check its quotes.") from error


def _sample(text: str, delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    # The wrong delimiter may trip over quotes. The right one raises again on the full read.
    with suppress(ValueError):
        for row in islice(_rows(text[:1_000_000], delimiter), _N_SAMPLE_ROWS):
            rows.append(row)
    return rows


def _fit(rows: list[_Row]) -> tuple[int, int]:
    """How well a delimiter works: the names that it finds, if rows have as many cells."""
    if not rows:
        return 0, 0
    start = _header_position(rows)
    n_names = _n_words(rows[start][1])
    if n_names < 2 or any(is_number(cell.strip()) for cell in rows[start][1]):
        return 0, len(rows[start][1])
    return sum(len(cells) >= n_names for _, cells in rows[start:]), n_names


def _n_words(cells: list[str]) -> int:
    return sum(1 for cell in map(str.strip, cells) if cell and not is_number(cell))


def _header_position(rows: list[_Row]) -> int:
    """The first row with the most words: a title has fewer cells, and data has numbers."""
    counts = [_n_words(cells) for _, cells in rows]
    start = counts.index(max(counts))
    # A saved index has no name, so a row of words can outnumber its own header by one.
    for i, (_, cells) in enumerate(rows[:start]):
        if not cells[0].strip() and counts[i] == counts[start] - 1 > 1:
            return i
    return start


def _is_second_level(header: list[str], below: list[str]) -> bool:
    """Whether a row names the columns within groups, as pandas saves a multi-index."""
    if len(below) != len(header):
        return False
    counts = Counter(header)
    is_group = [bool(name) and (counts[name] > 1 or name in _GROUPS) for name in header]
    is_filled = [bool(cell.strip()) for cell in below]
    has_gap = any(name and not filled for name, filled in zip(header, is_filled, strict=True))
    is_within = all(group for group, filled in zip(is_group, is_filled, strict=True) if filled)
    return has_gap and is_within and _n_words(below) > 0


def _is_summary(body: list[_Row]) -> bool:
    """Whether the last row holds a spreadsheet's totals or averages."""
    *rows, (_, cells) = body
    place, label = next((i, cell.strip()) for i, cell in enumerate(cells) if cell.strip())
    if not _SUMMARY.fullmatch(label):
        return False
    above = {row[place].strip() for _, row in rows if place < len(row)}
    # "mean" and "sum" are also among the few choices of a pooling layer.
    is_choice = len(above) <= 12 and not any(map(is_number, above)) and all(map(str.strip, cells))
    return label not in above and ("total" in label.lower() or not is_choice)


def _names(header: _Row, *, above: list[_Row]) -> list[str]:
    line, cells = header
    names = [clean(cell) for cell in cells]
    named = [name for name in names if name]
    if number := next(filter(is_number, named), None):
        raise ValueError(
            f"Line {line} should name the columns, but has the number {number!r}. "
            "Start the table with a row of names."
        )
    if repeated := next((name for name, count in Counter(named).items() if count > 1), None):
        raise ValueError(f"Line {line} names two columns {repeated!r}. Rename or delete one.")
    for other, cells in above:
        if sum(bool(cell.strip()) for cell in cells) >= len(named):
            raise ValueError(
                f"Line {line} looks like the header, but line {other} above it is as wide: "
                f"{cells!r:.80}. Start the table with its one row of names."
            )
    return names
