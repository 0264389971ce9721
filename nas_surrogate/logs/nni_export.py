"""A table from ``nnictl experiment export``, saved as JSON or as CSV, as a trial log."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from nas_surrogate.logs.nni_log import logged_trial
from nas_surrogate.logs.nni_metrics import (
    DEFAULT,
    METADATA_KEY,
    decode,
    flatten,
    metadata_of,
    value_of,
)
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import find_name
from nas_surrogate.tables.columns import filled_cells

_ID, _CURVE, _JSON_PARAMETER = "trialJobId", "intermediate", "parameter."
_RESULTS = (DEFAULT, "reward", "value", _CURVE)


def is_nni_export(table: pd.DataFrame) -> bool:
    """Whether a table has NNI's names for a trial and for its results."""
    groups = (name.split(".")[0] for name in table.columns)
    return bool(find_name(table, _ID) and find_name(groups, *_RESULTS))


def read_nni_export(table: pd.DataFrame, name: str) -> TrialLog:
    """An export holds only the trials that succeeded."""
    own = {find_name(table, key): key for key in (_ID, METADATA_KEY, *_RESULTS)}
    rows = filled_cells(table.rename(columns=own))
    is_json = any(column.startswith(_JSON_PARAMETER) for column in table.columns)
    trials: dict[str, LoggedTrial] = {}
    is_mixed, has_metadata = False, True
    for row in (row for row in rows if _ID in row):
        trial_id, cell = str(row[_ID]), row.get(_CURVE, [])
        if not isinstance(reports := decode(cell), list):
            raise ValueError(
                f"In trial {trial_id}, {_CURVE} should be a list such as [0.5, 0.7], but is "
                f"{cell!r:.60}. Export the experiment again."
            )
        reports = [decode(report) for report in reports]
        cells, final = _split_json(row) if is_json else _split_csv(row, reports)
        if isinstance(final, str):
            raise ValueError(f"The result of trial {trial_id} is {final!r:.60}, not a number.")
        parameters = _under("sample.", cells) if "__instance_type__" in cells else cells
        steps = dict(enumerate(_without_final(reports, final), 1))
        number = trials[trial_id].number if trial_id in trials else len(trials)
        trials[trial_id] = logged_trial(trial_id, number, "complete", parameters, steps, final)
        is_mixed |= not (is_json or reports or metadata_of(final)) and isinstance(final, Mapping)
        has_metadata &= metadata_of(steps.get(1, final)) is not None
    notes = [
        "NNI leaves stopped and failed trials out of an export, so these are only the survivors. "
        "The experiment's folder has them all."
    ]
    if n_unnamed := sum(_ID not in row for row in rows):
        notes.append(f"{n_unnamed} rows have no {_ID}, and are left out.")
    if is_mixed:
        notes.append(
            "A CSV export mixes a metric's further keys with the parameters, and they were read "
            "as parameters. Export JSON, or add --intermediate, to keep them apart."
        )
    if not has_metadata:
        notes.append(
            "With trialConcurrency above 1, NNI may export a trial with the parameters of one "
            "that started beside it. Reading the experiment's folder corrects that."
        )
    return TrialLog(name=name, objectives={DEFAULT: None}, trials=[*trials.values()], notes=notes)


def _split_json(row: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    final = decode(row["value"]) if "value" in row else _under("value.", row) or None
    return _under(_JSON_PARAMETER, row), final


def _split_csv(row: Mapping[str, Any], reports: list[Any]) -> tuple[dict[str, Any], Any]:
    """A row's parameters and its final metric, whose keys stand among them if it is a dict."""
    cells = {name: _literal(cell) for name, cell in row.items() if name not in (_ID, _CURVE)}
    if "reward" in cells and DEFAULT not in cells:
        final = cells.pop("reward")
    else:
        keys = {DEFAULT, METADATA_KEY}
        if reports and isinstance(reports[-1], Mapping):
            keys.update(reports[-1])
        elif (metadata := metadata_of(cells)) is not None and metadata.parameters:
            keys.update(cells.keys() - metadata.parameters.keys())
        final = {name: cells.pop(name) for name in list(cells) if find_name(keys, name)}
    return flatten(cells), final


def _literal(cell: Any) -> Any:
    """CSV holds lists and dicts as Python prints them, and a mixed column's numbers as text."""
    if isinstance(cell, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell


def _without_final(reports: list[Any], final: Any) -> list[Any]:
    """NNI lists the final result among the intermediate ones, as a rule at their end."""
    matches = [i for i, report in enumerate(reports) if value_of(report) == value_of(final)]
    index = matches[-1] if matches else len(reports) - 1
    return reports[:index] + reports[index + 1 :]


def _under(prefix: str, row: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}
