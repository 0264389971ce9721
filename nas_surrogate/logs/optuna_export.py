"""A table from Optuna's ``trials_dataframe()`` as a trial log."""

from __future__ import annotations

import math
import re

import pandas as pd

from nas_surrogate.logs.optuna_study import logged_trial
from nas_surrogate.logs.record import CURVE_KEY, is_own_key
from nas_surrogate.logs.times import as_seconds, order_in_time
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import STEP_NAMES, find_name, state_of
from nas_surrogate.tables.columns import filled_cells, holds_lists, numeric_column

_GROUP = re.compile(
    r"(params|user.attrs|system.attrs|intermediate.values|distributions|values?)[_. ](.+)",
    re.IGNORECASE | re.DOTALL,
)
_ATTRIBUTE = re.compile(r"user_?attr(?:s|ibute)_(.+)")
_BOOKKEEPING = ("number", "state", "value", "datetime_start", "datetime_complete", "duration")
# A plain table's count of parameters may look like a group of one.
_COUNT_SUFFIXES = ("m", "k", "mb", "million", "millions", "count", "total")
_NO_STATES = (
    "The export has no column state, so every trial counts as complete. If some were pruned, "
    "export it with their states: a pruned trial's value is only its last report."
)


def is_trials_dataframe(table: pd.DataFrame, *, with_curves: bool = False) -> bool:
    """Whether a table has the columns of ``trials_dataframe()``, and a row per trial."""
    groups = _groups(table)
    value = find_name(table, "value")
    has_curves = "intermediate_values" in groups or find_name(
        groups.get("user_attrs", ()), CURVE_KEY
    )
    if (with_curves and not has_curves) or (value and holds_lists(table[value])):
        return False
    has_values = bool(value) or bool(groups.keys() & {"value", "values"})
    # With Optuna's own timestamps it is one even if its value was renamed.
    is_stamped = all(find_name(table, name) for name in ("state", "datetime_start"))
    if not (has_values or is_stamped) or find_name(table, *STEP_NAMES):
        return False
    is_count = len(keys := groups.get("params", {})) == 1 and min(keys).lower() in _COUNT_SUFFIXES
    if is_count and _added(table) and not is_stamped:
        return False
    if find_name(table, "number") and find_name(table, "state"):
        return bool(groups.keys() & {"params", "user_attrs"})
    # With fewer attrs than usual, it must not be a plain table with a column such as params_m.
    params = groups.get("params", {}).values()
    is_flat = bool(params) and all(column[len("params")] != "." for column in params)
    is_bare = not _added(table) or find_name(table, "number", "state") is not None
    return (is_flat and is_bare) or (bool(params) and "user_attrs" in groups)


def read_trials_dataframe(table: pd.DataFrame, name: str) -> TrialLog:
    """The trials of an export. Columns that the user added become attributes."""
    groups = _groups(table)
    own = {role: find_name(table, role) for role in _BOOKKEEPING}
    values = {"value": own["value"]} if own["value"] else {}
    for key, column in {**groups.get("value", {}), **groups.get("values", {})}.items():
        values[f"values_{key}" if key.isdigit() else key] = column
    attrs = {**{column: column for column in _added(table)}, **groups.get("user_attrs", {})}
    # A spreadsheet may have respelled the names of our own attributes too.
    spelled = {key: re.sub(r"\W", "_", key.lower()) for key in attrs}
    attrs = {spelled[key] if is_own_key(spelled[key]) else key: c for key, c in attrs.items()}
    steps = {k: c for k, c in groups.get("intermediate_values", {}).items() if k.isdigit()}
    scores, reports = (
        pd.DataFrame({key: numeric_column(table, c) for key, c in columns.items()}, table.index)
        for columns in (values, steps)
    )
    params, user_attrs, system_attrs = (
        filled_cells(table[[*columns.values()]].set_axis([*columns], axis=1))
        for columns in (groups.get("params", {}), attrs, groups.get("system_attrs", {}))
    )
    results, curves = filled_cells(scores), filled_cells(reports)
    names = table[own["number"]] if own["number"] else table.index
    words = table[own["state"]] if own["state"] else ["complete"] * len(table)
    durations = as_seconds(table[own["duration"]]) if own["duration"] else None
    order, trials = order_in_time(table, scores), []
    for number, row in enumerate(order.rows.tolist()):
        if (state := state_of(words[row])) is None:
            raise ValueError(
                f"Row {row + 1} has the state {words[row]!r}. Write COMPLETE, PRUNED, FAIL, "
                "RUNNING or WAITING there."
            )
        trial = logged_trial(
            user_attrs[row],
            system_attrs[row],
            name=str(names[row]),
            number=number,
            state=state,
            params=params[row],
            curve={int(step): value for step, value in curves[row].items()},
            results=results[row],
            started=None if math.isnan(order.started[row]) else float(order.started[row]),
            seconds=float(durations[row]) if durations is not None and durations[row] > 0 else None,
        )
        trials.append(trial)
    return TrialLog(
        name=name,
        objectives=dict.fromkeys(values),
        trials=trials,
        is_order_known=order.is_known,
        warnings=[] if own["state"] else [_NO_STATES],
    )


def without_own_attrs(table: pd.DataFrame) -> pd.DataFrame:
    """Any other table, such as optuna-dashboard's, less the attributes that we gave its trials."""
    matches = {name: _ATTRIBUTE.fullmatch(re.sub(r"\W", "_", str(name).lower())) for name in table}
    own = [name for name, match in matches.items() if match and is_own_key(match[1])]
    return table.drop(columns=own) if own else table


def _added(table: pd.DataFrame) -> list[str]:
    """The columns that are neither Optuna's nor a saved index."""
    own = {find_name(table, name) for name in (*_BOOKKEEPING, "Unnamed: 0")}
    return [name for name in map(str, table) if name not in own and not _GROUP.fullmatch(name)]


def _groups(table: pd.DataFrame) -> dict[str, dict[str, str]]:
    """By group, such as ``params``, the column of each of its keys."""
    groups: dict[str, dict[str, str]] = {}
    for column in map(str, table):
        if match := _GROUP.fullmatch(column):
            groups.setdefault(re.sub(r"\W", "_", match[1].lower()), {})[match[2]] = column
    return groups
