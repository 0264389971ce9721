"""CSV and its relatives: finding the delimiter, the header and the rows for pandas to parse."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nas_surrogate.names import is_identifier_name
from nas_surrogate.tables.cells import (
    MISSING,
    clean,
    is_number,
    parse_columns,
    rounds_to,
    shown_marks,
)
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
_MISSING_SPELLINGS = [*MISSING, *map(str.upper, MISSING), "NaN", "None"]
# Before 3.1 pandas may miss a float's last digit by default, and from then on it warns of this.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")


def parse_delimited(text: str, notes: list[str]) -> pd.DataFrame:
    """Read delimited text. Unlike ``pandas.read_csv``, refuse a row that has lost cells.

    ``text`` ends in a line break. ``notes`` gets a sentence for each kind of row that is left out.
    """
    samples = {delimiter: _sample(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda delimiter: _fit(samples[delimiter]))
    check_width(max((len(row.cells) for row in samples[delimiter]), default=0))
    head = list(islice((r for r in _rows(text, delimiter) if not r.is_comment), _N_SAMPLE_ROWS))
    if not head:
        return pd.DataFrame()
    layout = _find_layout(text, delimiter, head)
    body = _checked_body(layout, notes)

    above, last_rows = _split_labelled_end(body, delimiter)
    table = _parse(layout, above)
    n_kept = next((i for i, row in enumerate(last_rows) if _is_summary(row, table)), len(last_rows))
    if n_kept:
        table = _parse(layout, body[: len(above) + last_rows[n_kept - 1].end])
    if labels := [_label(row)[1] for row in last_rows[n_kept:]]:
        notes.append(f"Left out as summaries of the rows above: {', '.join(labels)}.")
    is_unused = [n for i, n in enumerate(table) if not layout.names[i] and table[n].isna().all()]
    return table.drop(columns=is_unused)


def _rows(text: str, delimiter: str, start: int = 0) -> Iterator[_Row]:
    """The rows from a place in the text on, without those of only blanks and dashes."""
    end = start

    def lines() -> Iterator[str]:
        nonlocal end
        while (first := end) < len(text):
            end = text.find("\n", first) + 1 or len(text)
            yield text[first:end]
        if start < end:
            raise csv.Error("a quote is never closed")

    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            if "".join(cells).replace("-", "").strip():
                yield _Row(start, end, cells)
            start = end
    except csv.Error as error:
        raise ValueError(
            f"Line {_line(text, start)} cannot be read: {error}. Check its quotes."
        ) from error


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


# The delimiter and the header


@dataclass(frozen=True)
class _Layout:
    """What the start of a file tells. A column without a name has an empty one."""

    text: str
    delimiter: str
    headers: list[_Row]
    names: list[str]
    samples: list[list[str]]

    @property
    def columns(self) -> list[str]:
        return [name or f"Unnamed: {i}" for i, name in enumerate(self.names)]

    def locate(self, column: str, cell: str) -> str:
        i = self.columns.index(column)
        rows = _rows(self.text, self.delimiter, self.headers[-1].end)
        start = next((r.start for r in rows if cell in map(clean, r.cells[i : i + 1])), 0)
        return f"{cell!r} (line {_line(self.text, start)}, column {column!r})"


def _sample(text: str, delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    # The wrong delimiter may trip over quotes. The right one raises again on the full read.
    with suppress(ValueError):
        filled = (row for row in _rows(text[:1_000_000], delimiter) if not row.is_comment)
        rows.extend(islice(filled, _N_SAMPLE_ROWS))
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


def _find_layout(text: str, delimiter: str, head: list[_Row]) -> _Layout:
    start = _header_position(head)
    comments = list(_rows(text[: head[0].start], delimiter))
    # What looks like a comment is the header if there is no other, as in "# layers,accuracy".
    if _number_in(head[start].cells) and comments and len(comments[-1].cells) == len(head[0].cells):
        head, start = [comments[-1], *head], 0
    headers, below = head[start : start + 1], head[start + 1 :]
    if below and _is_second_level(headers[0].cells, below[0].cells):
        headers.append(below.pop(0))
    levels = zip(*(map(clean, row.cells) for row in headers), strict=True)
    names = [".".join(filter(None, parts)) for parts in levels]

    line, named = _line(text, headers[0].start), [name for name in names if name]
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
                f"Line {line} looks like the header, but line {_line(text, title.start)} above it "
                f"is as wide: {title.cells!r:.80}. Start the table with its one row of names."
            )
    repeats = [row.cells for row in headers]
    body = [r.cells for r in below if r.cells not in repeats and not _statistic(r)]
    samples = [[cells[i] for cells in body if i < len(cells)] for i in range(len(names))]
    return _Layout(text, delimiter, headers, names, samples)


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


def _checked_body(layout: _Layout, notes: list[str]) -> str:
    """The text of the rows, without blank ones, comments and repeats of the header."""
    text, delimiter, names = layout.text, layout.delimiter, layout.names
    width = max(i for i, name in enumerate(names, 1) if name)
    headers = [row.cells for row in layout.headers]
    parts, first = re.escape(delimiter), "|".join(re.escape(cells[0]) for cells in headers)
    unusual = rf'[-\s"{parts}]*?\n| *"?(?:#|(?:{first})"?[{parts}\n])'
    body = text[layout.headers[-1].end :]
    # Without its cells, a file that a program wrote is one line of delimiters over and over.
    skeleton = body.encode().translate(None, bytes({*range(256)} - {*f'{delimiter}"\n'.encode()}))
    is_even = skeleton == f"{delimiter * (width - 1)}\n".encode() * skeleton.count(b"\n")
    if is_even and not re.search(f"\n(?:{unusual})", f"\n{body}"):
        return body

    # One match passes over all rows that are plainly in order, so only the others take time.
    cell = rf'(?:[^{parts}"\n]*+(?!")|(?:"[^"]*+")++)'
    plain = re.compile(rf"(?:(?!{unusual}){cell}(?:{parts}{cell}){{{width - 1}}}{parts}*+\n)*+")

    kept, commented, position = [], [], layout.headers[-1].end
    while match := plain.match(text, position):
        kept.append(match[0])
        if (row := next(_rows(text, delimiter, match.end()), None)) is None:
            break
        position, cells = row.end, row.cells
        is_whole = len(cells) >= width and not any(map(str.strip, cells[len(names) :]))
        if row.is_comment and not (is_whole and _is_like_the_others(cells, layout)):
            commented += [row.start] if _number_in(cells[1:]) else []
        elif cells in headers:  # Logs that were joined or appended to repeat their header.
            continue
        elif is_whole:
            kept.append(text[row.start : row.end])
        else:
            raise ValueError(
                f"Line {_line(text, row.start)} has {len(cells)} cells, but the header on line "
                f"{_line(text, layout.headers[0].start)} has {width}: "
                f"{delimiter.join(cells)!r:.80}. Complete or delete the line, and put quotes "
                f"around cells that contain {delimiter!r}."
            )
    if commented:
        notes.append(
            f"Rows that start with '# ' are left out as comments: {len(commented):,}, the first "
            f"on line {_line(text, commented[0])}."
        )
    return "".join(kept)


def _is_like_the_others(cells: list[str], layout: _Layout) -> bool:
    """Whether a line that starts as a comment does is a row, such as that of the run "# 1"."""
    columns = list(zip(cells, layout.names, layout.samples, strict=False))
    if is_identifier_name(layout.columns[0]):
        columns.pop(0)
    is_padded = len(cells) > 1 and not any(map(str.strip, cells[1:]))
    return not is_padded and all(
        _are_numbers([cell]) or not _are_numbers(sample) for cell, _, sample in columns
    )


def _are_numbers(cells: list[str]) -> bool:
    return all(cell.lower() in MISSING or is_number(cell) for cell in map(str.strip, cells))


def _split_labelled_end(body: str, delimiter: str) -> tuple[str, list[_Row]]:
    """The text before the last rows that start with a word such as "Total", and those rows."""
    end = len(body)
    for _ in _STATISTICS:
        start = body.rfind("\n", 0, max(end - 1, 0)) + 1
        label = re.match(rf'[\s"{delimiter}]*([^"\n{delimiter}]*)', body[start:end])
        # An odd number of quotes is the end of a cell of several lines.
        is_row = start > 0 and body.count('"', start, end) % 2 == 0
        if not (is_row and label and label[1].strip().lower().rstrip(":") in _STATISTICS):
            break
        end = start
    return body[:end], list(_rows(body[end:], delimiter))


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


# The cells


def _parse(layout: _Layout, body: str) -> pd.DataFrame:
    """pandas types the columns of plain numbers. The others are read as text, and typed by us."""
    delimiter, names = layout.delimiter, layout.columns
    # With a header of full width, pandas takes no row's trailing delimiter for an index.
    data = (delimiter.join(map(str, range(len(names)))) + "\n" + body).encode()
    shown = shown_marks(layout.samples)
    mark = "".join(shown) or ("." if delimiter == "," else "")
    mark = mark if len(mark) == 1 and mark != delimiter else ""

    def read(places: list[int], **options: Any) -> dict[int, pd.Series[Any]]:
        options |= {"index_col": False, "skipinitialspace": True, "keep_default_na": False}
        options |= {} if _IS_EXACT else {"float_precision": "round_trip"}
        table = pd.read_csv(
            io.BytesIO(data), sep=delimiter, usecols=places, low_memory=False, **options
        )
        return {i: table[str(i)] for i in places}

    words = [i for i, sample in enumerate(layout.samples) if not _are_numbers(sample)]
    columns = read(
        list(range(len(names))),
        dtype=dict.fromkeys(map(str, words), object),
        na_values={str(i): _MISSING_SPELLINGS for i in range(len(names)) if i not in words},
        decimal=mark or ".",
    )
    decimals = [
        i
        for i, cells in columns.items()
        if cells.dtype == np.float64 and mark and mark in "".join(layout.samples[i])
    ]
    wholes = [i for i, cells in columns.items() if cells.dtype == np.int64]
    if wholes and _has_leading_zeros(data, delimiter):
        wholes = []
    if others := sorted(columns.keys() - {*words, *decimals, *wholes}):
        columns |= read(others, dtype=object)
    texts = {names[i]: columns[i] for i in sorted([*words, *others])}
    shown = {mark} & shown if decimals else set()
    typed = parse_columns(texts, shown, delimiter, layout.locate)
    return pd.DataFrame({name: typed.get(name, columns[i]) for i, name in enumerate(names)})


def _has_leading_zeros(data: bytes, delimiter: str) -> bool:
    """Whether some cell starts as 007 does, which pandas would take for 7."""
    codes = np.frombuffer(data, np.uint8)
    places = np.flatnonzero((codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10))
    return bool(np.isin(codes[places], list(f'{delimiter}\n "'.encode())).any())
