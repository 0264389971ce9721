"""Cells as people write them: decimal commas, thousands separators and percent signs."""

from __future__ import annotations

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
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
# What an East Asian keyboard types for a number, and the space of text that was copied from a page.
_ASCII = {ord(c) + 0xFEE0: c for c in "0123456789.+-%"} | {ord("\N{NO-BREAK SPACE}"): " "}
_ONES = bytes.maketrans(b"23456789", b"1" * 8)
# Before 3.1 pandas may miss a float's last digit by default, and from then on it warns of this.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)


def is_number(text: str) -> bool:
    """Whether ``text`` is a number, with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text))


def clean(text: str) -> str:
    """Strip padding, and spell accents, digits and spaces one way, whichever system saved them."""
    text = text if text.isascii() else unicodedata.normalize("NFC", text).translate(_ASCII)
    return text.strip()


def shapes(texts: Sequence[str]) -> list[bytes]:
    """Each text without what says nothing of a cell's type, so that a long table has few shapes.

    All that counts of a row of digits is whether it starts with 0, and its length up to four.
    """
    codes = np.frombuffer("\0".join([*texts, ""]).encode().translate(_ONES), np.uint8)
    is_digit = codes | 1 == ord("1")
    is_inner = is_digit & np.roll(is_digit | (codes == ord(".")), 1)
    is_spare = is_digit.copy()
    for distance in range(1, 5):
        is_spare &= np.roll(is_digit, distance)
    return (codes | is_inner)[~is_spare].tobytes().split(b"\0")[:-1]


def parse_columns(
    body: str,
    examples: Mapping[str, Sequence[str]],
    delimiter: str,
    locate: Callable[[str, str], str],
) -> pd.DataFrame:
    """Read the rows of a table, and give each column its type.

    Args:
        body: The rows as delimited text, each with a cell for every named column.
        examples: By column, a cell of each shape. These settle its type.
        delimiter: What parts the cells.
        locate: Says for an error where a column has a text.
    """
    distinct = {n: dict(zip(shapes(c), c, strict=True)).values() for n, c in examples.items()}
    filled = {
        n: [t for t in map(clean, c) if t.lower() not in MISSING] for n, c in distinct.items()
    }
    possible = {name: _possible_marks(texts) for name, texts in filled.items()}
    shown = {marks for marks in possible.values() if len(marks) == 1}
    marks = {
        name: _decimal_mark(texts, possible[name], shown, delimiter, partial(locate, name))
        for name, texts in filled.items()
    }
    # pandas converts the numbers with one mark and no more than a sign or an exponent.
    mark = "," if shown == {","} else "."
    plain = re.compile(f"[0-9eE+{mark}-]+")
    numeric = {name for name in marks if marks[name] and all(map(plain.fullmatch, filled[name]))}
    options: dict[str, Any] = {} if _IS_EXACT else {"float_precision": "round_trip"}
    table = pd.read_csv(
        io.BytesIO(f"{delimiter.join(map(str, range(len(examples))))}\n{body}".encode()),
        sep=delimiter,
        header=0,
        names=list(examples),
        usecols=range(len(examples)),
        index_col=False,
        skipinitialspace=True,
        decimal=mark,
        dtype=dict.fromkeys(marks.keys() - numeric, object),
        dtype_backend="numpy_nullable",
        keep_default_na=False,
        na_values={n: [t for t in distinct[n] if clean(t).lower() in MISSING] for n in numeric},
        low_memory=False,
        **options,
    )
    return pd.DataFrame({n: _typed(table[n], marks[n], partial(locate, n)) for n in marks})


def _typed(cells: pd.Series[Any], mark: str | None, locate: Callable[[str], str]) -> pd.Series[Any]:
    """A column that pandas has converted, or else has left as text, in its final type."""
    if cells.dtype.kind in "iuf":
        has_gaps = cells.dtype.kind != "f" and cells.hasnans
        return cells if has_gaps else cells.astype(cells.dtype.type)
    codes, levels = pd.factorize(cells.fillna(""))
    texts = [clean(str(text)) for text in levels]
    filled = [text for text in texts if text.lower() not in MISSING]
    values: Iterable[object] = (text or None for text in texts)
    if mark:
        _check_percent_signs(filled, locate)
        values = map({text: _number(text, mark) for text in filled}.get, texts)
    elif all(text.lower() in _BOOLEANS for text in filled):
        values = (_BOOLEANS.get(text.lower()) for text in texts)
    return typed_series(values).take(codes).reset_index(drop=True)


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


def _possible_marks(texts: Sequence[str]) -> str:
    return "".join(mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, texts)))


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


def _number(text: str, mark: str) -> int | float:
    is_whole = not re.search(f"[{mark}%ei]", text, re.IGNORECASE)
    return (int if is_whole else float)(_decimal(text, mark))


def _decimal(text: str, mark: str) -> Decimal:
    # Dividing a float by 100 would not give the float that the fraction is written as.
    number = Decimal(text.translate(_PLAIN[mark]))
    return number.scaleb(-2) if text.endswith("%") else number
