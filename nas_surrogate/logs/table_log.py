"""The one reader of plain tables of runs, for the report, refit, replay and a search's history."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate.logs.columns import Diagnostics, find_feature_columns, is_identifier
from nas_surrogate.logs.curve_table import SPREAD, CurveTable, read_curve_table
from nas_surrogate.logs.endings import describe_stops, find_stopped
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.logs.typos import MAX_CHOICES
from nas_surrogate.names import COUNT_NAMES, direction_of, effect_of, listing, named_column, role_of
from nas_surrogate.tables.columns import numeric_column, stray_word

# Fewer different texts are choices, even if each trial has its own.
_MIN_LABELS = 8


@dataclass(frozen=True, kw_only=True)
class TableLog(TrialLog):
    """The log of a plain table. Its trials are built from the rows only when they are asked for."""

    table: CurveTable


def read_table_log(rows: pd.DataFrame, name: str, choice: ColumnChoice) -> TableLog:
    """Read a table in any layout.

    Raises:
        ValueError: As ``read_curve_table``, or if replay is given a parameter that is none.
    """
    diagnostics = Diagnostics()
    table = read_curve_table(rows, choice, diagnostics)
    # Refit says for itself what it leaves out.
    params = _parameters(table, choice, diagnostics if choice.needs_curves else Diagnostics())
    # So that a seeded replay does not depend on the order of the columns.
    params = sorted(params) if choice.needs_curves else params
    table = _with_stops(table, diagnostics)
    return TableLog(
        name=name,
        objectives={table.long.value: None},
        trials=_TableTrials(table, params),
        is_order_known=table.is_order_known,
        table=table,
        notes=diagnostics.notes,
        warnings=diagnostics.warnings,
    )


def _parameters(table: CurveTable, choice: ColumnChoice, diagnostics: Diagnostics) -> list[str]:
    """The settings that tell trials apart, and the model's name, without its features."""
    constants, model, declared = table.constants, table.model, table.long.declared
    if choice.needs_curves and choice.params is not None:
        names = [named_column(table.long.rows, "--params", name) for name in choice.params]
        if unfit := [name for name in names if name not in constants]:
            raise ValueError(
                f"--params names {unfit[0]!r}, which changes within a run or is part of the "
                f"curve. Choose from: {listing(list(constants))}."
            )
        return names
    is_choice = model in constants and not (declared or is_identifier(constants[model]))
    names = [*table.settings, *([str(model)] if is_choice or model in declared else [])]
    diagnostics.left_out("for changing within a run", [n for n in names if n not in constants])
    features, n_values = find_feature_columns(constants).values(), constants.nunique(dropna=False)
    names = [name for name in names if name in constants and name not in features]
    # A constant may be a secret, and is of no use unless the prior knows what it does.
    names = [n for n in names if n_values[n] > 1 or (effect_of(n) and not choice.needs_curves)]
    if declared:
        return names
    most = max(_MIN_LABELS, min(MAX_CHOICES, 0.8 * len(constants)))
    texts = constants[names].select_dtypes(exclude=["number", "bool"])
    labels = [n for n in map(str, texts) if n_values[n] > most and not stray_word(texts[n])]
    diagnostics.left_out("as text with too many different values", labels)
    # It may be where a run was stopped, which a replayed search must not know.
    lengths = [name for name in names if choice.needs_curves and role_of(name) == "epochs"]
    diagnostics.left_out("for telling how a run ended", lengths)
    return [name for name in names if name not in labels + lengths]


def _with_stops(table: CurveTable, diagnostics: Diagnostics) -> CurveTable:
    states = np.full(len(table.started), "complete") if table.states is None else table.states
    if not table.has_curves or (states == "pruned").any():
        return table
    rows = table.ordered_reports()
    rows = rows[states[table.trial[rows]] == "complete"]
    trials, starts = np.unique(table.trial[rows], return_index=True)
    is_stopped = find_stopped(
        np.split(table.values[rows], starts)[1:],
        {str(name): cells.tolist() for name, cells in table.constants.loc[trials].items()},
        direction_of(table.long.value),
    )
    if not is_stopped.any():
        return table
    diagnostics.notes.append(describe_stops(is_stopped))
    is_pruned = np.isin(np.arange(len(states)), trials[is_stopped])
    return replace(table, states=np.where(is_pruned, "pruned", states))


class _TableTrials(Sequence[LoggedTrial]):
    """Built on first use, since refit and replay work on the columns."""

    def __init__(self, table: CurveTable, params: Sequence[str]) -> None:
        self._table, self._params = table, list(dict.fromkeys(params))

    def __len__(self) -> int:
        return len(self._table.started)

    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    @cached_property
    def _trials(self) -> list[LoggedTrial]:
        table, long = self._table, self._table.long
        rows = table.ordered_reports()
        is_whole = not (table.steps % 1 > 0).any()
        steps = np.where(np.isnan(table.epoch), np.nan, table.steps if is_whole else table.epoch)
        owners, (times, how) = table.trial[rows].tolist(), table.running_seconds(rows)
        steps, values, times = steps[rows].tolist(), table.values[rows].tolist(), times.tolist()
        curves: list[dict[int, float]] = [{} for _ in range(len(self))]
        elapsed: list[dict[int, float]] = [{} for _ in range(len(self))]
        for owner, step, value, time in zip(owners, steps, values, times, strict=True):
            if not math.isnan(step):
                curves[owner][int(step)] = value
                if time >= 0 and SPREAD not in how:
                    elapsed[owner][int(step)] = time
        ends, seconds = (dict(zip(owners, part, strict=True)) for part in (values, times))

        constants, names = table.constants, self._params
        columns = find_feature_columns(constants.drop(columns=names))
        others = [name for name in map(str, constants) if name not in {*names, *columns.values()}]
        params, attrs = _plain_records(constants[names]), _plain_records(constants[others])
        features = _feature_records(constants, columns)
        states = ["complete"] * len(self) if table.states is None else table.states.tolist()
        trials = []
        for i, name in enumerate(table.names()):
            is_complete = states[i] == "complete" and not math.isnan(ends.get(i, math.nan))
            state: Any = "failed" if states[i] == "complete" and not is_complete else states[i]
            trials.append(
                LoggedTrial(
                    name=name,
                    number=i,
                    state=state,
                    params=params[i],
                    features=features[i],
                    curve=curves[i],
                    elapsed=elapsed[i] if len(elapsed[i]) == len(curves[i]) else {},
                    results={long.value: ends[i]} if is_complete else {},
                    attrs=attrs[i],
                    started=None if np.isnan(table.started[i]) else float(table.started[i]),
                    seconds=seconds[i] if seconds.get(i, 0) > 0 else None,
                )
            )
        return trials


def _plain_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Each row's filled cells as numbers, flags and text."""
    rows: list[dict[str, Any]] = [{} for _ in table.index]
    for name, cells in table.items():
        for row, cell, is_missing in zip(rows, cells.tolist(), cells.isna(), strict=True):
            if not is_missing:
                cell = cell.item() if isinstance(cell, np.generic) else cell
                # No range of numbers holds an infinity, but a set of choices holds its text.
                is_number = isinstance(cell, int | float) and math.isfinite(cell)
                row[str(name)] = cell if is_number else str(cell)
    return rows


def _feature_records(table: pd.DataFrame, columns: Mapping[str, str]) -> list[dict[str, float]]:
    """Each row's model features from their columns. A row without both counts has none."""
    if not columns.keys() >= COUNT_NAMES.keys():
        return [{} for _ in table.index]
    rows = np.column_stack([numeric_column(table, c) for c in columns.values()]).tolist()
    known = [{n: x for n, x in zip(columns, row, strict=True) if math.isfinite(x)} for row in rows]
    return [row if row.keys() >= COUNT_NAMES.keys() else {} for row in known]
