"""The layouts that tables of runs come in, each turned into a row per report."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.logs.columns import Diagnostics, find_value, spelled, unclear_value
from nas_surrogate.names import (
    EPOCH_NAMES,
    PARAMS_GROUP,
    RUN_NAMES,
    SECONDS_NAMES,
    STEP_NAMES,
    find_name,
    is_latency_name,
    is_metric_name,
    listing,
    named_column,
)
from nas_surrogate.tables.columns import (
    holds_lists,
    list_text,
    lists_as_text,
    number_lists,
    numeric_column,
)

_KEY_NAMES = ["key", "metric", "metric_name", "tag", "variable"]
# As Weights & Biases heads the columns of a chart's export.
_RUN_AND_METRIC = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?")
_WIDE_HINT = (
    " If each column is a run, give each run rows of its own, with its name in a column run."
)


@dataclass(frozen=True, kw_only=True)
class ColumnChoice:
    """What the user said about a plain table. All else goes by the usual names.

    Attributes:
        value, run, step, seconds: The column for each part of a curve.
        params: The columns of the settings.
        group: Columns, besides the usual ones, for whose values the runs' names start again.
        where: The value, as text, that a row must have in each of these columns to be read.
        value_option, params_option: How the user can name those: a flag, or a keyword argument.
        needs_curves: Whether a table without curves is an error. Errors then name replay's flags.
    """

    value: str | None = None
    run: str | None = None
    step: str | None = None
    seconds: str | None = None
    params: Sequence[str] | None = None
    group: Sequence[str] = ()
    where: Mapping[str, str] = field(default_factory=dict)
    value_option: str | None = None
    params_option: str = ""
    needs_curves: bool = False


class LongTable:
    """A table in any layout as a row per report, or per run where there are no curves.

    Attributes:
        value, run, step, seconds: The column for each part of a curve.
        values: Each row's value. If ``is_duration``, that is in seconds.
        rows: All other columns, with ``params.lr`` as ``lr`` and lists as text.
        declared: The columns that the table groups as parameters.
        owners: If the curves were lists, the row that each report was in.
    """

    def __init__(self, table: pd.DataFrame, choice: ColumnChoice, diagnostics: Diagnostics) -> None:
        table = _of_one_key(_stack_runs(_select(table, choice.where)), choice, diagnostics)
        table, self.declared = _without_groups(table)
        given = {"--run": choice.run, "--step": choice.step, "--seconds": choice.seconds}
        given[value_option := choice.value_option or "value"] = choice.value
        named = {flag: named_column(table, flag, n) for flag, n in given.items() if n is not None}
        if len(set(named.values())) < len(named):
            flags = " ".join(f"{flag} {column}" for flag, column in named.items())
            raise ValueError(f"Two flags name one column in '{flags}'. Give each its own.")
        free = [name for name in map(str, table) if name not in named.values()]
        step = named.get("--step") or find_name(free, *STEP_NAMES)
        free = [name for name in free if name not in (*self.declared, step)]
        self.run = named.get("--run") or find_name(free, *RUN_NAMES)
        seconds = named.get("--seconds") or find_name(free, *SECONDS_NAMES)
        value = named.get(value_option) or _find_value(table[free], step, choice)

        self.owners = None
        if holds_lists(table[value]):
            if choice.step is not None and not holds_lists(table[step]):
                raise ValueError(f"--step {step} must hold lists, as {value} does. Leave it out.")
            step = step if step is not None and holds_lists(table[step]) else None
            if seconds is not None and holds_lists(table[seconds]) and not choice.needs_curves:
                seconds = None
            table, self.owners = _unpack_lists(table, value, step, seconds)
            step = step or "epoch"
        elif choice.needs_curves and step is None:
            raise ValueError(
                f"No column has a usual name for the epoch, and {value} holds single values "
                f"instead of curves. Name it with --step, out of: {listing(list(table))}."
            )
        self.value, self.step, self.seconds, self.rows = value, step, seconds, lists_as_text(table)
        self.values = self.numbers(value, choice.value_option)
        self.is_duration = self.rows.pop(value).dtype.kind == "m"

    def numbers(self, column: str, option: str | None) -> Floats:
        """A column as floats. An error names the option that would choose another."""
        try:
            return numeric_column(self.rows, column)
        except ValueError as error:
            cure = f" If it is the wrong column, use {spelled(option)}." if option else ""
            raise ValueError(f"{error}{cure}") from error


def _find_value(table: pd.DataFrame, step: str | None, choice: ColumnChoice) -> str:
    # As text, "loss" is the choice of a loss function. A stray word must not hide a column.
    names = [name for name in map(str, table) if _could_be_numbers(table[name])]
    lists = [name for name in names if holds_lists(table[name])] if choice.needs_curves else []
    curves = [name for name in lists if "curve" in name.lower()]
    # Beside a curve, a column of single accuracies is only its final value.
    found = find_value(lists) or (curves[0] if len(curves) == 1 and step is None else None)
    found = found or find_value(names) or find_value([*filter(is_metric_name, map(str, table))])
    if found is None:
        raise unclear_value(names, choice.value_option, _WIDE_HINT if step else "")
    return found


def _could_be_numbers(cells: pd.Series[Any]) -> bool:
    if cells.dtype.kind in "iufm" or holds_lists(cells):
        return True
    return bool(cells.dropna().head(20).astype(str).str.match(r"[-+]?[.,]?\d").any())


def _select(table: pd.DataFrame, where: Mapping[str, str]) -> pd.DataFrame:
    for name, text in where.items():
        cells = table[named_column(table, "--where", name)]
        if holds_lists(cells):
            cells = cells.map(list_text)
        present = list(cells.dropna().unique())
        matches = [cell for cell in present if str(cell) == text]
        matches = matches or [cell for cell in present if _is_spelled(cell, str(text))]
        if not matches:
            raise ValueError(
                f"No row is left by --where {name}={text}. Choose from: {listing(present)}."
            )
        table = table[cells.isin(matches)]
    return table.reset_index(drop=True)


def _is_spelled(cell: object, text: str) -> bool:
    try:
        # Through text, so that a float32 equals the decimal that it prints as.
        return float(str(cell)) == float(text)
    except ValueError:
        return str(cell).casefold() == text.strip().casefold()


def _without_groups(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table with ``params.lr`` as ``lr``, and the columns that were grouped in that way."""
    names = {c: c[match.end() :] for c in map(str, table) if (match := PARAMS_GROUP.match(c))}
    bare = list(names.values())
    names = {c: n if n not in table and bare.count(n) == 1 else c for c, n in names.items()}
    return table.rename(columns=names), list(names.values())


def _stack_runs(table: pd.DataFrame) -> pd.DataFrame:
    """From a column of steps and one per run and metric, such as ``run7 - loss``."""
    step, *others = map(str, table)
    matches = [match for name in others if (match := _RUN_AND_METRIC.fullmatch(name))]
    runs: dict[str, dict[str, str]] = {}
    for match in matches:
        if not match[3]:
            runs.setdefault(match[1], {})[match[0]] = match[2]
    if len(matches) < len(others) or len(runs) < 2:
        return table
    parts = [
        table[[step, *names]]
        .rename(columns=names)
        .dropna(how="all", subset=[*names.values()])
        .assign(run=run)
        for run, names in runs.items()
    ]
    return pd.concat(parts, ignore_index=True)


def _of_one_key(
    table: pd.DataFrame, choice: ColumnChoice, diagnostics: Diagnostics
) -> pd.DataFrame:
    """From a column of metrics' names and one of their values, as MLflow and TensorBoard have."""
    value, key = find_name(table, "value"), find_name(table, *_KEY_NAMES)
    if value is None or key is None or find_name(table, choice.value or value) not in (None, value):
        return table
    cells = table[key].map(list_text)
    keys = [name for name in cells.dropna().unique() if isinstance(name, str)]
    name = find_name(keys, choice.value) if choice.value else None
    if name is None:
        if not any(is_metric_name(name) or is_latency_name(name) for name in keys):
            return table
        if choice.value and not find_name([value], choice.value):
            raise ValueError(
                f"{choice.value_option} names {choice.value!r}, but the column {key} has "
                f"{listing(keys)}."
            )
        if choice.value and len(keys) == 1:
            return table
        name = keys[0] if len(keys) == 1 else None if choice.value else find_value(keys)
    if name is None:
        raise unclear_value(keys, choice.value_option)
    if others := [other for other in keys if other != name]:
        diagnostics.notes.append(
            f"Only the {(cells == name).sum():,} rows whose {key} is {name} are read, and not "
            f"those of {listing(others, 12)}."
        )
    table = table[cells.isin([name])].drop(columns=[key, name], errors="ignore")
    return table.rename(columns={value: name}).reset_index(drop=True)


def _unpack_lists(
    table: pd.DataFrame, value: str, step: str | None, seconds: str | None
) -> tuple[pd.DataFrame, Rows]:
    """From a row per run with its curve as a list. A run without one keeps an empty row."""
    lists = {value: number_lists(table, value)}
    lengths = [len(curve) for curve in lists[value]]
    for flag, column in (("--step", step), ("--seconds", seconds)):
        if column is not None and holds_lists(table[column]):
            lists[column] = number_lists(table, column)
            for row, (cells, length) in enumerate(zip(lists[column], lengths, strict=True)):
                if len(cells) != length:
                    raise ValueError(
                        f"Row {row + 1} has {length} numbers in {value} but {len(cells)} in "
                        f"{column}. Make them agree, or in replay name another column with {flag}."
                    )
    if step is None:
        lists["epoch"] = [np.arange(1.0, length + 1) for length in lengths]
    owners = np.repeat(np.arange(len(table)), np.maximum(lengths, 1))
    # Beside a list, a single epoch is where the run ended.
    spent = [name for name in map(str, table) if name in lists or find_name([name], *EPOCH_NAMES)]
    long = lists_as_text(table.drop(columns=spent)).take(owners).reset_index(drop=True)
    for column, curves in lists.items():
        long[column] = np.concatenate([curve if len(curve) else [np.nan] for curve in curves])
    return long, owners
