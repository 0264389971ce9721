"""Numbers as people write them: decimal commas, thousands separators and percent signs."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import pandas as pd

# Only among numbers: in a column of words, "none" is a choice like any other.
MISSING = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_GROUPING = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    # Whole numbers with leading zeros stay text, or the identifiers 01 and 001 would merge.
    whole = rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+)"
    number = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d{{1,3}})?"
    return re.compile(rf"[+\N{{MINUS SIGN}}-]?(?:{number}\s?%?|inf|infinity)", re.IGNORECASE)


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    mark: str.maketrans(f"{mark}\N{MINUS SIGN}", ".-", f"%{_GROUPING}{other}")
    for mark, other in (".,", ",.")
}
# These digits are all alike to the patterns, so a long column of numbers has few shapes.
_SHAPE = str.maketrans("23456789", "1" * 8)


def is_number(text: str) -> bool:
    """Whether ``text`` is a number, with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text))


def clean(text: str) -> str:
    """Strip padding, and spell accents one way whichever system saved them."""
    return unicodedata.normalize("NFC", text).strip()


def parse_columns(
    columns: Mapping[str, list[str]], delimiter: str, locate: Callable[[str, str], str]
) -> pd.DataFrame:
    """Give each column of text its type.

    Args:
        columns: The cells by column.
        delimiter: What parts the file's cells.
        locate: Says for an error where a column has a text.
    """
    filled = {name: _examples(cells) for name, cells in columns.items()}
    marks = {name: _possible_marks(texts) for name, texts in filled.items()}
    shown = {possible for possible in marks.values() if len(possible) == 1}

    parsed = {}
    for name, cells in columns.items():
        texts, place = filled[name], partial(locate, name)
        if mark := _decimal_mark(texts, marks[name], shown, delimiter, place):
            _check_percent_signs(texts, place)
            parsed[name] = typed_series(_numbers(cells, texts, mark))
        elif all(text.lower() in _BOOLEANS for text in texts):
            parsed[name] = typed_series(_BOOLEANS.get(cell.strip().lower()) for cell in cells)
        else:
            parsed[name] = typed_series(clean(cell) or None for cell in cells)
    return pd.DataFrame(parsed)


def rounds_to(number: float, text: str) -> bool:
    """Whether ``text`` is the number, to as many digits as it has."""
    written = [_decimal(text, mark) for mark in _possible_marks([text])]
    return any(
        abs(float(w) - number) <= 0.51 * 10.0 ** int(w.as_tuple().exponent)
        for w in written
        if w.is_finite() and abs(w.adjusted()) < 300
    )


def typed_series(values: Iterable[object]) -> pd.Series[Any]:
    """A column in which whole numbers and booleans keep their type beside missing cells."""
    column = pd.Series(cells := list(values), dtype=object)
    kinds = set(map(type, cells)) - {type(None)}
    if column.isna().any():
        if kinds == {bool}:
            return column.astype("boolean")
        if kinds == {int} and column.dropna().abs().max() < 2**63:
            return column.astype("Int64")
    if not kinds or (float in kinds and kinds <= {int, float}):
        return column.astype(float)
    return column.infer_objects()


def _examples(cells: Sequence[str]) -> list[str]:
    """A filled cell of each shape. These settle the column's type."""
    by_shape = dict(zip(_translated(cells, _SHAPE), cells, strict=True))
    return [text for text in map(clean, by_shape.values()) if text.lower() not in MISSING]


def _possible_marks(texts: Sequence[str]) -> str:
    return "".join(mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, texts)))


def _translated(texts: Sequence[str], table: Mapping[int, int | None]) -> list[str]:
    return "\0".join(texts).translate(table).split("\0") if texts else []


def _decimal_mark(
    texts: Sequence[str],
    possible: str,
    shown: set[str],
    delimiter: str,
    locate: Callable[[str], str],
) -> str | None:
    """The column's decimal mark, or None for text. ``shown`` are the file's certain marks."""
    if not texts:
        return None
    if delimiter == "," and "." in shown and "." not in possible:
        # A quoted "64,32" among decimal points is a list of sizes, not a number.
        return None
    if not possible and all(map(is_number, texts)):
        comma, point = (next(t for t in texts if not _NUMBER[m].fullmatch(t)) for m in ".,")
        raise ValueError(
            f"{locate(point)} has a decimal point, but {locate(comma)} has a decimal comma. "
            "Use one of the two throughout."
        )
    if len(possible) < 2:
        return possible or None
    doubtful = next((text for text in texts if "," in text or "." in text), None)
    if doubtful is None:
        return "."
    if len(shown) == 1:
        return next(iter(shown))
    # Semicolons are what spreadsheets write where a point groups thousands.
    if not shown and delimiter != ";" and "," not in doubtful:
        return "."
    raise ValueError(
        f"{locate(doubtful)} could be {_decimal(doubtful, '.')} or {_decimal(doubtful, ',')}. "
        "Save the table with commas between cells, decimal points and no thousands separators."
    )


def _check_percent_signs(texts: Sequence[str], locate: Callable[[str], str]) -> None:
    percent = next((text for text in texts if text.endswith("%")), None)
    others = (text for text in texts if text[-1] != "%" and re.search("[1-9]", text))
    if percent and (plain := next(others, None)):
        raise ValueError(
            f"{locate(percent)} has a percent sign, but {locate(plain)} has none, so its scale "
            "is unclear. Write the sign in every cell of the column, or in none."
        )


def _numbers(cells: list[str], examples: list[str], mark: str) -> list[int | float | None]:
    if any(text.endswith("%") for text in examples):
        return [float(_decimal(t, mark)) if is_number(t) else None for t in map(clean, cells)]
    is_whole = all(text.lstrip("+-").isdigit() for text in _translated(examples, _PLAIN[mark]))
    convert, plain = int if is_whole else float, _translated(cells, _PLAIN[mark])
    return [None if text.strip().lower() in MISSING else convert(text) for text in plain]


def _decimal(text: str, mark: str) -> Decimal:
    # Dividing a float by 100 would not give the float that the fraction is written as.
    number = Decimal(text.translate(_PLAIN[mark]))
    return number.scaleb(-2) if text.endswith("%") else number
