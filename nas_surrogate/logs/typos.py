"""Cells that a hand or a spreadsheet spoiled, each of which would cost a whole column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.logs.columns import Diagnostics
from nas_surrogate.names import is_identifier_name, listing
from nas_surrogate.tables.cells import is_number, typed_series
from nas_surrogate.tables.columns import stray_word

# As #VALUE!, #DIV/0! and #NAME? are in any language, and LibreOffice's Err:502.
_ERROR = re.compile(r"#[^\s!?]+[!?]|#ERROR|Err:\d+")
# Text with more values is no choice. It may be a code, in which letter case counts.
MAX_CHOICES = 50


def without_typos(table: pd.DataFrame, diagnostics: Diagnostics) -> pd.DataFrame:
    """With a spreadsheet's errors as empty cells, and each choice in its commonest spelling."""
    table = table.copy(deep=False)
    for name, cells in table.select_dtypes(["object", "string", "category"]).items():
        cells = cells.astype(object) if cells.dtype == "category" else cells
        try:
            texts = [text for text in cells.unique() if isinstance(text, str)]
        except TypeError:  # It holds lists.
            continue
        if errors := [text for text in texts if _ERROR.fullmatch(text)]:
            rows = np.flatnonzero(cells.isin(errors)) + 1
            problem = f"The column {name} has {errors[0]!r} in row {listing(rows.tolist(), 5)}"
            table[name] = cells = _retyped(cells.mask(cells.isin(errors)), problem)
            diagnostics.warnings.append(f"{problem}, which counts as empty.")
        has_twins = len(texts) <= MAX_CHOICES and len({*map(_plain, texts)}) < len(texts)
        if has_twins and not is_identifier_name(str(name)):
            usual: dict[str, str] = {}
            for text in cells[cells.isin(texts)].value_counts().index.map(str):
                if usual.setdefault(plain := _plain(text), text) != text and len(plain) > 2:
                    table[name] = cells = cells.mask(cells.isin([text]), usual[plain])
                    diagnostics.notes.append(f"In {name}, {text!r} is read as {usual[plain]!r}.")
    return table


def with_steady_settings(
    table: pd.DataFrame, names: Sequence[str], trial: NDArray[np.intp], diagnostics: Diagnostics
) -> pd.DataFrame:
    """Where a setting changes in only a few runs, with each one's commonest value throughout."""
    table, groups = table.copy(deep=False), table[list(names)].groupby(trial)
    for name, n_values in groups.nunique().items():
        cells, odd = table[name], np.flatnonzero(n_values > 1)
        if len(odd) > max(1, len(n_values) / 10) or len(n_values) == 1:
            continue
        if cells.hasnans:
            table[name] = cells = cells.where(cells.notna(), groups[str(name)].transform("first"))
        if len(odd):
            runs = cells[is_odd := np.isin(trial, odd)].groupby(trial[is_odd])
            usual = cells.copy()
            usual[is_odd] = runs.transform(lambda own: own.value_counts().idxmax())
            row = int(np.argmax(is_odd & (usual.astype(str) != cells.astype(str))))
            problem = f"The column {name} has {str(cells[row])!r:.60} in row {row + 1}"
            table[name] = _retyped(usual, problem)
            diagnostics.warnings.append(
                f"{problem}, but {str(usual[row])!r:.60} in that run's other rows. Such a run "
                "counts with its commonest value."
            )
    return table


def stray_words(settings: pd.DataFrame) -> Iterator[str]:
    """A warning on each column that a word keeps as text. It may be a choice, such as ``auto``."""
    for name, cells in settings.items():
        if word := stray_word(cells):
            row = int(cells.map(str).str[:40].eq(word).argmax()) + 1
            yield (
                f"{name} has {word!r} among its numbers, so it is text. If that is a slip, "
                f"correct it in row {row}."
            )


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(". ")


def _retyped(cells: pd.Series[Any], problem: str) -> pd.Series[Any]:
    """As numbers, if only the spoiled cells kept it as text."""
    texts = cells.dropna().astype(str)
    if pd.api.types.is_numeric_dtype(cells) or not all(map(is_number, texts.unique())):
        return cells
    with suppress(ValueError):
        numbers = {text: int(text) if text.isdigit() else float(text) for text in texts.unique()}
        return typed_series(map(numbers.get, cells.astype(str))).set_axis(cells.index)
    # What a comma means was for the whole file to tell.
    raise ValueError(f"{problem}. Write a number there, or leave the cell empty.")
