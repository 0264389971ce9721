"""The one reader of plain tables of runs, for the report, refit, replay and a search's history."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.checks import is_number
from nas_surrogate.logs.columns import Diagnostics, find_feature_columns, is_identifier
from nas_surrogate.logs.curve_table import SPREAD, CurveTable
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.logs.typos import MAX_CHOICES
from nas_surrogate.names import COUNT_NAMES, effect_of, listing, named_column, role_of
from nas_surrogate.tables.columns import as_numbers, filled_cells, stray_word

# Fewer different texts are choices, even if each trial has its own.
_MIN_LABELS = 8


@dataclass(frozen=True, kw_only=True)
class TableLog(TrialLog):
    """The log of a plain table. Its trials are built from the rows only when they are asked for."""

    table: CurveTable


def read_table_log(rows: pd.DataFrame, name: str, choice: ColumnChoice) -> TableLog:
    """Read a table in any layout.

    Raises:
        ValueError: As ``CurveTable``, or if replay is given a parameter that is none.
    """
    diagnostics = Diagnostics()
    table = CurveTable(rows, choice, diagnostics)
    # Refit says for itself what it leaves out.
    is_refit = choice.params_option == "features"
    params = _parameters(table, choice, Diagnostics() if is_refit else diagnostics)
    return TableLog(
        name=name,
        objectives={table.value: None},
        trials=_TableTrials(table, params),
        is_order_known=table.is_order_known,
        table=table,
        notes=diagnostics.notes,
        warnings=diagnostics.warnings,
    )


def _parameters(table: CurveTable, choice: ColumnChoice, diagnostics: Diagnostics) -> list[str]:
    """The settings that tell trials apart, and the model's name, without its features."""
    constants, model, declared = table.constants, table.model, table.declared
    if choice.needs_curves and choice.params is not None:
        names = [named_column(table.rows, "--params", name) for name in choice.params]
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
        table, rows, constants = self._table, self._table.reports, self._table.constants
        is_whole = not (table.steps % 1 > 0).any()
        steps = np.where(np.isnan(table.epoch), np.nan, table.steps if is_whole else table.epoch)
        times, how = table.clock
        owners, steps, values, seconds = (
            part.tolist() for part in (table.trial[rows], steps[rows], table.values[rows], times)
        )
        curves: list[dict[int, float]] = [{} for _ in range(len(self))]
        elapsed: list[dict[int, float]] = [{} for _ in range(len(self))]
        for owner, step, value, time in zip(owners, steps, values, seconds, strict=True):
            if not math.isnan(step):
                curves[owner][int(step)] = value
                if time >= 0 and how != SPREAD:
                    elapsed[owner][int(step)] = time
        ends, totals = (dict(zip(owners, part, strict=True)) for part in (values, seconds))

        columns = find_feature_columns(constants.drop(columns=self._params))
        counts = pd.DataFrame(
            {n: as_numbers(constants[c]) for n, c in columns.items()}, constants.index
        )
        others = constants.drop(columns=[*self._params, *columns.values()])
        params, attrs, features = map(filled_cells, (constants[self._params], others, counts))
        states = ["complete"] * len(self) if table.states is None else table.states.tolist()
        trials = []
        for i, name in enumerate(table.names()):
            is_complete = states[i] == "complete" and not math.isnan(ends.get(i, math.nan))
            state: Any = "failed" if states[i] == "complete" and not is_complete else states[i]
            trial = LoggedTrial(
                name=name,
                number=i,
                state=state,
                params=_plain(params[i]),
                features=features[i] if features[i].keys() >= COUNT_NAMES.keys() else {},
                curve=curves[i],
                elapsed=elapsed[i] if len(elapsed[i]) == len(curves[i]) else {},
                results={table.value: ends[i]} if is_complete else {},
                attrs=_plain(attrs[i]),
                started=None if np.isnan(table.started[i]) else float(table.started[i]),
                seconds=totals[i] if totals.get(i, 0) > 0 else None,
            )
            trials.append(trial)
        return trials


def _plain(cells: Mapping[str, Any]) -> dict[str, Any]:
    """As numbers, flags and text. No range holds an infinity, but choices can hold its text."""
    return {n: x if isinstance(x, bool) or is_number(x) else str(x) for n, x in cells.items()}
