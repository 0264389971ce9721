"""Reads a user's table of timings."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.parser import parse
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.tables import TableSource, find_column, numeric_column, read_table
from nas_surrogate.tables.columns import stray_word

_MS_NAMES = ("ms", "latency_ms", "time_ms", "median_ms", "mean_ms", "milliseconds")
# Outcomes and identifiers, which say nothing about a model that has not been run.
_NOT_WORK = re.compile(
    r"(^|[\W_])(ms|latency|lat|time|seconds|fps|acc|accuracy|id|index|seed|trial|unnamed)($|[\W_])",
    re.IGNORECASE,
)
_SETTING_NAMES = {
    "machine": ("machine", "device"),
    "runtime": ("runtime",),
    "provider": ("provider", "backend"),
    "threads": ("threads",),
    "batch_size": ("batch_size",),
    "precision": ("precision",),
}
_COUNT_NAMES = ("params", "macs", "flops", "layers")


@dataclasses.dataclass(frozen=True)
class Timings:
    """The rows of a table that have a timing, and those timings."""

    table: pd.DataFrame
    ms: Floats

    @classmethod
    def read(cls, source: TableSource) -> Timings:
        """Read a table with a column of milliseconds. Rows where it is empty are left out."""
        table = read_table(source)
        column = find_column(table, *_MS_NAMES)
        if column is None:
            raise ValueError(
                "The timings need a column named ms or latency_ms, in milliseconds, but the "
                f"columns are {', '.join(map(repr, table.columns)):.300}. Rename one."
            )
        ms = numeric_column(table, column)
        if pd.api.types.is_timedelta64_dtype(table[column]):
            ms = 1e3 * ms
        is_timed = ~np.isnan(ms)
        if not is_timed.any():
            raise ValueError(f"The column {column!r} is empty. Fill in each model's milliseconds.")
        check_ms(np.where(is_timed, ms, 1.0))
        if not is_timed.all():
            warnings.warn(
                f"{(~is_timed).sum()} of {len(ms)} rows have no timing, and are left out.",
                stacklevel=2,
            )
        return cls(table[is_timed].drop(columns=column).reset_index(drop=True), ms[is_timed])

    def settings(self, may_vary: Sequence[str] = ()) -> TimingSettings:
        """What the table says it was timed with. A profile is for one device and one setting."""
        known: dict[str, Any] = {}
        for name, spellings in _SETTING_NAMES.items():
            column = find_column(self.table, *spellings)
            if column is None or column in may_vary:
                continue
            values = self.table[column].dropna().unique().tolist()
            if len(values) > 1 and not (name == "precision" and "fp32" in may_vary):
                raise ValueError(
                    f"The column {column!r} has several values, such as {values[0]!r} and "
                    f"{values[1]!r}, but a profile is for one. Keep the rows of one of them."
                )
            if len(values) == 1 and name in ("threads", "batch_size"):
                value = float(np.nanmax(numeric_column(self.table, column)))
                known[name] = int(value) if value.is_integer() else value
            elif len(values) == 1:
                known[name] = str(values[0]).lower() if name == "precision" else str(values[0])
        return TimingSettings(**known)

    def columns(self, names: Sequence[str], precision: str | None) -> dict[str, Floats]:
        """These columns as numbers, whatever their letter case and punctuation in the table."""
        found = {name: find_column(self.table, name) for name in names}
        columns = {name: numeric_column(self.table, c) for name, c in found.items() if c}
        if "fp32" in names and "fp32" not in columns:
            column = find_column(self.table, "precision")
            cells = self.table[column] if column else [precision] * len(self.ms)
            columns["fp32"] = np.array([float(str(cell).lower() != "int8") for cell in cells])
        if missing := [name for name in names if name not in columns]:
            raise ValueError(
                f"The timings have no column {', '.join(map(repr, missing[:5]))}. Their columns "
                f"are {', '.join(map(repr, self.table.columns)):.300}."
            )
        return columns

    def terms(self, texts: Sequence[str] | None) -> list[Expression]:
        """The user's terms, or else every numeric column that could be an amount of work."""
        if texts is not None:
            texts = [texts] if isinstance(texts, str) else texts
            return [Expression((text,)) if text in self.table else parse(text) for text in texts]
        settings = {find_column(self.table, *names) for names in _SETTING_NAMES.values()}
        counts = {find_column(self.table, name): name for name in _COUNT_NAMES}
        names = []
        for name, cells in self.table.items():
            column = str(name)
            if column in settings or _NOT_WORK.search(column) or cells.nunique() <= 1:
                continue
            if column in counts or pd.api.types.is_numeric_dtype(cells):
                names.append(counts.get(column, column))
            elif word := stray_word(cells):
                warnings.warn(
                    f"The column {column!r} is not priced, as it holds {word!r} among its numbers. "
                    "Correct that cell, or leave its row out.",
                    stacklevel=2,
                )
        if not names:
            raise ValueError(
                "The timings have no numeric column that differs between models, such as macs. "
                "Add some. If these are timings of exported probes, give their folder as probes."
            )
        return [Expression((name,)) for name in names]


def check_ms(ms: Floats) -> Floats:
    """Return ``ms`` if all of them are positive and finite."""
    is_valid = np.isfinite(ms) & (ms > 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"A timing must be a positive number of ms, but timing {row + 1} is {ms[row]:g}. "
            "Correct it or leave it out."
        )
    return ms
