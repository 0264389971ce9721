"""CSV and its relatives: finding the delimiter, the header and the rows."""

from __future__ import annotations

import csv
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile, zip_longest
from typing import NamedTuple

import pandas as pd

from nas_surrogate.names import is_identifier_name
from nas_surrogate.tables.cells import MISSING, clean, is_number, parse_columns, rounds_to, shapes
from nas_surrogate.tables.columns import check_width

# In the order that settles a tie: a comma is the likeliest to be part of a cell.
_DELIMITERS = "\t;|,"
_N_SAMPLE_ROWS = 100
_GROUPS = {"params", "user_attrs", "system_attrs", "value", "values"}
# The label of a spreadsheet's last row, and the method of a pandas Series that it stands for.
_STATISTICS = {
    **dict.fromkeys(("total", "totals", "subtotal", "subtotals", "grand total", "sum"), "sum"),
    **dict.fromkeys(("mean", "average", "avg"), "mean"),
    **{"median": "median", "min": "min", "max": "max", "std": "std", "stdev": "std"},
    "count": "count",
}
_CELL_LIMIT_LOCK = threading.Lock()


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """A cell may hold a whole curve. The csv module's limit is the process's, so it is put back."""
    with _CELL_LIMIT_LOCK:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


@_cells_of_any_length()
def parse_delimited(text: str, notes: list[str]) -> pd.DataFrame:
    """Read delimited text. Unlike ``pandas.read_csv``, refuse a row that has lost cells.

    ``notes`` gets a sentence for each kind of row that is left out.
    """
    lines, start = text.split("\n"), text[:1_000_000].split("\n")
    samples = {delimiter: _sample(start, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda delimiter: _fit(samples[delimiter]))
    check_width(max((len(row.cells) for row in samples[delimiter]), default=0))
    head = list(islice((r for r in _rows(lines, delimiter) if not r.is_comment), _N_SAMPLE_ROWS))
    if not head:
        return pd.DataFrame()
    sheet = _find_header(lines, delimiter, head)
    body, rows = _body(sheet, notes)

    def parse(n_rows: int) -> pd.DataFrame:
        end = rows[n_rows].line - 1 if n_rows < len(rows) else None
        cells = zip_longest(*(row.cells for row in rows[:n_rows]), fillvalue="")
        examples = {name: next(cells, ()) for name in sheet.columns}
        return parse_columns("\n".join(body[:end]), examples, delimiter, sheet.locate)

    # The last rows may be totals or averages, which only the rows above them can tell.
    n_above, end = len(rows), len(body)
    while n_above > 1 and _statistic(last := rows[n_above - 1]):
        if any(body[last.last_line : end]):
            break
        n_above, end = n_above - 1, last.line - 1
    table = parse(n_above)
    n_kept = next((i for i in range(n_above, len(rows)) if _is_summary(rows[i], table)), len(rows))
    if n_kept > n_above:
        table = parse(n_kept)
    if labels := [_label(row)[1] for row in rows[n_kept:]]:
        notes.append(f"Left out as summaries of the rows above: {', '.join(labels)}.")
    is_unused = [n for i, n in enumerate(table) if not sheet.names[i] and table[n].isna().all()]
    return table.drop(columns=is_unused)


def _rows(
    lines: Sequence[str], delimiter: str, is_wanted: Callable[[int], bool] = lambda _: True
) -> Iterator[_Row]:
    """The rows that start at a wanted index of ``lines``, but for those of blanks and dashes."""
    start = end = 0

    def wanted() -> Iterator[str]:
        nonlocal start, end
        for end, line in enumerate(lines, 1):
            if start < end - 1 or is_wanted(start):
                yield f"{line}\n"
            else:
                start = end
        if start < end:
            raise csv.Error("a quote is never closed")

    try:
        for cells in csv.reader(wanted(), delimiter=delimiter, skipinitialspace=True):
            if "".join(cells).replace("-", "").strip():
                yield _Row(start + 1, end, cells)
            start = end
    except csv.Error as error:
        raise ValueError(f"Line {start + 1} cannot be read: {error}. Check its quotes.") from error


# The delimiter and the header


class _Sheet(NamedTuple):
    """What the start of a file tells. A column without a name has an empty one."""

    lines: list[str]
    delimiter: str
    headers: list[_Row]
    names: list[str]
    samples: list[list[str]]

    @property
    def columns(self) -> list[str]:
        return [name or f"Unnamed: {i}" for i, name in enumerate(self.names)]

    def locate(self, column: str, cell: str) -> str:
        i, first = self.columns.index(column), self.headers[-1].last_line
        rows = _rows(self.lines, self.delimiter, lambda index: index >= first)
        line = next(row.line for row in rows if cell in map(clean, row.cells[i : i + 1]))
        return f"{cell!r} (line {line}, column {column!r})"


def _sample(lines: list[str], delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    # The wrong delimiter may trip over quotes. The right one raises again on the full read.
    with suppress(ValueError):
        rows.extend(
            islice((r for r in _rows(lines, delimiter) if not r.is_comment), _N_SAMPLE_ROWS)
        )
    return rows


def _fit(rows: list[_Row]) -> tuple[int, int]:
    """How well a delimiter works: the names that it finds, if rows have as many cells."""
    if not rows:
        return 0, 0
    start = _header_position(rows)
    header = rows[start].cells
    if (n_names := _n_words(header)) < 2 or _number_in(header):
        return 0, len(header)
    return sum(len(row.cells) >= n_names for row in rows[start:]), n_names


def _find_header(lines: list[str], delimiter: str, head: list[_Row]) -> _Sheet:
    start = _header_position(head)
    comments = list(takewhile(lambda row: row.line < head[0].line, _rows(lines, delimiter)))
    # What looks like a comment is the header if there is no other, as in "# layers,accuracy".
    if _number_in(head[start].cells) and comments and len(comments[-1].cells) == len(head[0].cells):
        head, start = [comments[-1], *head], 0
    headers, below = head[start : start + 1], head[start + 1 :]
    if below and _is_second_level(headers[0].cells, below[0].cells):
        headers.append(below.pop(0))
    levels = zip(*(map(clean, row.cells) for row in headers), strict=True)
    names = [".".join(filter(None, parts)) for parts in levels]

    line, named = headers[0].line, [name for name in names if name]
    if number := _number_in(named):
        raise ValueError(
            f"Line {line} should name the columns, but has the number {number!r}. "
            "Start the table with a row of names."
        )
    if repeated := next((name for name, count in Counter(named).items() if count > 1), None):
        raise ValueError(f"Line {line} names two columns {repeated!r}. Rename or delete one.")
    for title in head[:start]:
        if sum(bool(cell.strip()) for cell in title.cells) >= len(named):
            raise ValueError(
                f"Line {line} looks like the header, but line {title.line} above it "
                f"is as wide: {title.cells!r:.80}. Start the table with its one row of names."
            )
    repeats = [row.cells for row in headers]
    body = [r.cells for r in below if r.cells not in repeats and not _statistic(r)]
    samples = [[cells[i] for cells in body if i < len(cells)] for i in range(len(names))]
    return _Sheet(lines, delimiter, headers, names, samples)


def _number_in(cells: list[str]) -> str | None:
    return next(filter(is_number, map(str.strip, cells)), None)


def _n_words(cells: list[str]) -> int:
    return sum(1 for cell in map(str.strip, cells) if cell and not is_number(cell))


def _header_position(rows: list[_Row]) -> int:
    """The first row with the most words: a title has fewer cells, and data has numbers."""
    counts = [_n_words(row.cells) for row in rows]
    start = counts.index(max(counts))
    # A saved index has no name, so a row of words can outnumber its own header by one.
    for i, row in enumerate(rows[:start]):
        if not row.cells[0].strip() and counts[i] == counts[start] - 1 > 1:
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


# The rows


def _body(sheet: _Sheet, notes: list[str]) -> tuple[list[str], list[_Row]]:
    """The lines with all but the table's rows made empty, and the first row of each shape."""
    lines, n_columns, first = sheet.lines, len(sheet.names), sheet.headers[-1].last_line
    n_named = max(i for i, name in enumerate(sheet.names, 1) if name)
    headers, commented = [row.cells for row in sheet.headers], []
    body, rows, shape_of, known = [""] * len(lines), [], shapes(lines), set[bytes]()

    def is_new(index: int) -> bool:
        if is_known := shape_of[index] in known:
            body[index] = lines[index]
        return index >= first and not is_known

    for row in _rows(lines, sheet.delimiter, is_new):
        cells = row.cells
        is_whole = len(cells) >= n_named and not "".join(cells[n_columns:]).strip()
        if row.is_comment and not (is_whole and _is_like_the_others(cells, sheet)):
            commented += [row.line] if _number_in(cells[1:]) else []
        elif cells in headers:  # Logs that were joined or appended to repeat their header.
            continue
        elif is_whole:
            body[row.line - 1 : row.last_line] = lines[row.line - 1 : row.last_line]
            rows.append(row)
            if row.line == row.last_line:
                known.add(shape_of[row.line - 1])
        else:
            raise ValueError(
                f"Line {row.line} has {len(cells)} cells, but the header on line "
                f"{sheet.headers[0].line} has {n_named}: {sheet.delimiter.join(cells)!r:.80}. "
                "Complete or delete the line, and put quotes around cells that contain "
                f"{sheet.delimiter!r}."
            )
    if commented:
        notes.append(
            f"Rows that start with '# ' are left out as comments: {len(commented):,}, the first "
            f"on line {commented[0]}."
        )
    return body, rows


def _is_like_the_others(cells: list[str], sheet: _Sheet) -> bool:
    """Whether a line that starts as a comment does is a row, such as that of the run "# 1"."""
    columns = list(zip(cells, sheet.names, sheet.samples, strict=False))
    if is_identifier_name(sheet.columns[0]):
        columns.pop(0)
    is_padded = len(cells) > 1 and not any(map(str.strip, cells[1:]))
    return not is_padded and all(
        _are_numbers([cell]) or not _are_numbers(sample) for cell, _, sample in columns
    )


def _are_numbers(cells: list[str]) -> bool:
    return all(cell.lower() in MISSING or is_number(cell) for cell in map(str.strip, cells))


def _label(row: _Row) -> tuple[int, str]:
    return next((i, cell.strip()) for i, cell in enumerate(row.cells) if cell.strip())


def _statistic(row: _Row) -> str | None:
    return _STATISTICS.get(_label(row)[1].lower().rstrip(":"))


def _is_summary(row: _Row, above: pd.DataFrame) -> bool:
    """Whether a labelled row holds a spreadsheet's totals or averages."""
    (place, label), statistic = _label(row), _statistic(row)
    labels = above.iloc[:, place]
    if statistic is None or label in set(labels.dropna()):
        return False
    if "total" in label.lower() or pd.api.types.is_numeric_dtype(labels):
        return True
    # "max" and "mean" are also the choices of a pooling layer, so the numbers must bear it out.
    matches = [
        rounds_to(float(cells.astype(float).agg(statistic)), text)
        for text, (_, cells) in zip(map(str.strip, row.cells), above.items(), strict=False)
        if is_number(text) and pd.api.types.is_numeric_dtype(cells)
    ]
    # A run may well tie with the highest or the lowest.
    may_tie = statistic in ("min", "max") and all(map(str.strip, row.cells))
    return len(above) > 1 and bool(matches) and all(matches) and not may_tie
