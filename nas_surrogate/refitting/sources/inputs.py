"""From chosen columns to finite numbers that vary."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.sheet import Remarks
from nas_surrogate.surrogates.base import middle_of
from nas_surrogate.tables import numeric_column
from nas_surrogate.tables.cells import is_number
from nas_surrogate.tables.columns import stray_word

MAX_LEVELS = 12
# The share of rows that one column's gaps may cost, and that all columns' together may.
_MAX_DROPPED, _MAX_DROPPED_IN_ALL = 0.1, 0.2
_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}


def as_numbers(cells: pd.Series[Any]) -> Floats | None:
    """A column of numbers or flags as floats, with NaN for all that is not finite."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = as_numbers(pd.Series(cells.cat.categories))
        return None if levels is None else np.append(levels, np.nan)[cells.cat.codes]
    if cells.dtype == object:
        if pd.api.types.infer_dtype(cells.dropna()) not in _NUMERIC_KINDS:
            return None
        cells = cells.where(cells.notna(), np.nan).astype(float)
    elif cells.dtype.kind not in "biufm":
        return None
    numbers = numeric_column(cells.to_frame("cells"), "cells")
    is_infinite = np.isinf(numbers)
    return np.where(is_infinite, np.nan, numbers) if is_infinite.any() else numbers


def usable_columns(
    table: pd.DataFrame, names: Sequence[str], *, is_given: bool, remarks: Remarks
) -> list[str]:
    """Those of ``names`` that are numbers, flags or categories with few levels.

    Raises:
        ValueError: If one of the others was asked for.
    """
    usable, texts = [], []
    for name in names:
        cells = table[name]
        if as_numbers(cells) is not None:
            usable.append(name)
            continue
        levels = [str(level) for level in cells.dropna().unique()]
        stray = stray_word(cells)
        limit = 10 * MAX_LEVELS if is_given else min(MAX_LEVELS, max(len(cells) // 2, 1))
        is_numeric = stray is not None or all(map(is_number, levels))
        if len(levels) <= (MAX_LEVELS if is_numeric else limit):
            usable.append(name)
            if stray is not None:
                remarks.warnings.append(
                    f"The column {name} has {stray!r} among its numbers, so it is a category."
                )
            warn_of_spellings(name, levels, remarks)
            continue
        problem = f"has {len(levels):,} values that are not numbers, such as {levels[0][:40]!r}"
        if is_numeric:
            problem = f"has {stray!r} among its numbers" if stray else "has its numbers as text"
        if is_given:
            raise ValueError(f"The feature {name!r} {problem}. Correct it, or leave it out.")
        if is_numeric:
            remarks.warnings.append(f"The column {name} is left out, since it {problem}.")
        else:
            texts.append(name)
    remarks.left_out("as text with too many different values", texts)
    return usable


def warn_of_spellings(name: str, levels: Sequence[str], remarks: Remarks) -> None:
    """Levels that differ only in how they were typed are kept apart, which may not be meant."""
    seen: dict[str, str] = {}
    for level in levels:
        plain = unicodedata.normalize("NFKC", level).casefold().rstrip(". ")
        if (other := seen.setdefault(plain, level)) != level:
            remarks.warnings.append(
                f"The column {name} has both {other!r} and {level!r}, which are kept apart."
            )


def complete_rows(
    table: pd.DataFrame, names: Sequence[str], parts: Rows, remarks: Remarks
) -> NDArray[np.bool_]:
    """The rows that lack none of the columns that few rows lack.

    A dataset, device or source among ``parts`` is not lost for lacking a column altogether.
    """
    gaps = {}
    for name in names:
        numbers = as_numbers(table[name])
        is_missing = table[name].isna().to_numpy() if numbers is None else np.isnan(numbers)
        if is_missing.any():
            gaps[name] = is_missing & (np.bincount(parts, ~is_missing) > 0)[parts]
    is_kept = np.ones(len(table), bool)
    for name in sorted(gaps, key=lambda name: gaps[name].sum()):
        is_few = gaps[name].sum() <= max(1, _MAX_DROPPED * len(table))
        if is_few and (gaps[name] | ~is_kept).mean() <= _MAX_DROPPED_IN_ALL:
            remarks.count(f"rows dropped for having no {name}", (gaps[name] & is_kept).sum())
            is_kept &= ~gaps[name]
    return is_kept


def encode(table: pd.DataFrame, names: Sequence[str], remarks: Remarks) -> dict[str, Floats]:
    """Each column that varies, with its gaps filled, or an indicator for each of its levels."""
    inputs: dict[str, Floats] = {}
    constant = []
    for name in names:
        numbers = as_numbers(table[name])
        columns = _indicators(table[name]) if numbers is None else _filled(name, numbers, remarks)
        inputs |= columns
        if not columns:
            constant.append(name)
    remarks.left_out("for being constant", constant)
    return inputs


def without_duplicates(inputs: Mapping[str, Floats], remarks: Remarks) -> dict[str, Floats]:
    """A second copy, such as the width of square images, would only crowd out other inputs."""
    kept: dict[str, Floats] = {}
    copies = []
    for name, column in inputs.items():
        alike = (n for n, other in kept.items() if np.array_equal(other[:100], column[:100]))
        if original := next((n for n in alike if np.array_equal(kept[n], column)), None):
            copies.append(f"{name} (as {original})")
        else:
            kept[name] = column
    remarks.left_out("for being the same as another column", copies)
    return kept


def _filled(name: str, numbers: Floats, remarks: Remarks) -> dict[str, Floats]:
    is_missing = np.isnan(numbers)
    known = numbers[~is_missing]
    if not len(known) or (low := known.min()) == (high := known.max()):
        return {}
    if not is_missing.any():
        return {name: numbers}
    middle = middle_of(low, high)
    remarks.notes.append(
        f"{name} is missing in {is_missing.sum():,} of {len(numbers):,} rows, so it is taken as "
        f"conditional, and as {middle:.4g}, the middle of its range, in those."
    )
    remarks.fills[name] = float(middle)
    return {name: np.where(is_missing, middle, numbers)}


def _indicators(cells: pd.Series[Any]) -> dict[str, Floats]:
    codes, levels = pd.factorize(cells)
    order = sorted(range(len(levels)), key=lambda code: str(levels[code]))
    # A saved table has an empty cell for None, so both are the lack of every other level.
    order = [code for code in order if str(levels[code]) != "None"]
    # Of two levels, either says all.
    if len(order) <= 2 and np.isin(codes, order).all():
        order = order[:-1]
    return {f"{cells.name}={levels[code]}": (codes == code).astype(float) for code in order}
