"""The rows of a plain table."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import (
    DEVICE_NAMES,
    MODEL_NAMES,
    PARAMS_GROUP,
    RUN_NAMES,
    STEP_NAMES,
    TASK_NAMES,
)
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.column_kinds import find_feature_columns
from nas_surrogate.refitting.sources.identity import link
from nas_surrogate.refitting.sources.inputs import usable_columns
from nas_surrogate.refitting.sources.sheet import Remarks, Request, Sheet
from nas_surrogate.refitting.sources.states import row_states
from nas_surrogate.refitting.sources.table_curves import (
    changing_columns,
    find_curves,
    ordinals,
    trial_ids,
)
from nas_surrogate.refitting.sources.table_settings import default_settings, steady_settings
from nas_surrogate.refitting.sources.target import Target, choose_target, describe_target
from nas_surrogate.tables import find_column, numeric_column
from nas_surrogate.tables.columns import holds_lists, lists_as_text, number_lists

_EPOCH_NAMES = ["epoch", "epoch_number", "epoch_num", "epoch_idx", "epoch_index", "current_epoch"]
_EPOCH_NAMES += ["training_iteration"]


def table_sheet(table: pd.DataFrame, name: str, request: Request, remarks: Remarks) -> Sheet:
    """Read a table with a row per trial, per report, or per trial with its curve as a list."""
    table, grouped = _without_groups(table)
    target = _target(table, request.target, remarks)
    run_column = find_column(table.drop(columns=target.column), *RUN_NAMES)
    listed = None
    if holds_lists(table[target.column]):
        table, listed = _one_row_per_report(table, target.column)
    values = numeric_column(table, target.column) * (target.ms_per_unit or 1)
    table = lists_as_text(table.drop(columns=target.column))

    model = find_column(table, *MODEL_NAMES)
    step = find_column(table, *_EPOCH_NAMES, *STEP_NAMES)
    states = row_states(table, remarks)
    places = _found(table, *TASK_NAMES, *DEVICE_NAMES, *request.group, *MODEL_NAMES, "family")
    ids = None if run_column is None else trial_ids(table, run_column, places)
    # Under features=, nothing is left out, so the remarks on that would mislead.
    choices = remarks if request.features is None else Remarks()
    roles = {column for column in (step, model) if column is not None}
    settings = default_settings(table, values, target.column, roles, grouped, choices)

    # A latency has no epoch, and a "step" without curves may be that of a schedule.
    curve, epoch = np.arange(len(table)), np.full(len(table), np.nan)
    has_curves, is_epoch = False, step is not None and step == find_column(table, *_EPOCH_NAMES)
    if step is not None and not target.is_latency:
        steps = numeric_column(table, step)
        named = [column for column in _found(table, *request.features or ()) if column != step]
        alike = usable_columns(table, named or settings, is_given=False, remarks=Remarks())
        alike = [column for column in alike if column not in places]
        found = find_curves(table, alike, places, ids, steps) if listed is None else listed
        if has_curves := bool((pd.Series(steps).groupby(found).nunique() > 1).any()):
            curve, epoch = found, ordinals(steps, found, step, is_epoch=is_epoch)
            changing = [] if named else changing_columns(table[alike], curve)
            settings = steady_settings(table, settings, changing, curve, values, epoch, choices)
        elif is_epoch or (states is not None and (states == "pruned").any()):
            epoch = ordinals(steps, curve, step, is_epoch=True)
        else:
            settings += default_settings(table[[step]], values, target.column, set(), [], choices)
    step = step if np.isfinite(epoch).any() else None

    is_final, is_kept = _ends(curve, epoch, step, remarks)
    if states is not None:
        # A log that grows says "running" until a trial's last row.
        ends = pd.Series(states).where(is_final | ~is_kept).groupby(curve).last()
        for state, number in ends.value_counts().items():
            remarks.count(f"{state} trials", number)
        finals = ["complete", "pruned"] if target.is_latency else ["complete"]
        is_final = is_final & np.isin(states, finals)
        if not has_curves:
            # The lone value of a trial that failed is more likely a placeholder than a report.
            is_usable = np.isin(states, [*finals, "pruned"] if step else finals)
            for state, number in pd.Series(states[is_kept & ~is_usable]).value_counts().items():
                remarks.drop_without_value(str(state), number)
            is_kept = is_kept & is_usable
    elif has_curves and np.ptp(last := epoch[is_final]) > 0:
        remarks.notes.append(
            f"Curves end between epochs {last.min():g} and {last.max():g}, and all count as "
            "complete. If some were stopped early, say so in a column named state."
        )

    features = {name: numeric_column(table, c) for name, c in find_feature_columns(table).items()}
    return Sheet(
        name=name,
        table=table,
        settings=settings,
        has_declared_settings=bool(grouped),
        features=pd.DataFrame(features, index=table.index),
        target=target,
        values=values,
        epoch=epoch,
        epoch_column=step,
        model_column=model,
        is_final=is_final,
        trial=curve if ids is None else link(ids, curve),
    ).take(is_kept)


def _ends(
    curve: Rows, epoch: Floats, step: str | None, remarks: Remarks
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each row, whether it is its curve's last, and whether its place is known."""
    if step is None:
        return np.ones(len(curve), bool), np.ones(len(curve), bool)
    remarks.count(f"rows dropped for having no {step}", np.isnan(epoch).sum())
    return epoch == pd.Series(epoch).groupby(curve).transform("max").to_numpy(), ~np.isnan(epoch)


def _found(table: pd.DataFrame, *names: str) -> list[str]:
    columns = (find_column(table, name) for name in names)
    return list(dict.fromkeys(column for column in columns if column is not None))


def _without_groups(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table with ``params.lr`` as ``lr``, and the columns that were grouped in that way."""
    names = {c: c[match.end() :] for c in map(str, table) if (match := PARAMS_GROUP.match(c))}
    bare = list(names.values())
    names = {c: n if n not in table and bare.count(n) == 1 else c for c, n in names.items()}
    return table.rename(columns=names), list(names.values())


def _target(table: pd.DataFrame, given: str | None, remarks: Remarks) -> Target:
    names = list(map(str, table))
    if given is None:
        # As text, "loss" is the choice of a loss function. A stray word must not hide a column.
        names = [name for name in names if _could_be_numbers(table[name])]
    column = choose_target(names, given)
    if given is None:
        remarks.notes.append(f"The target is {column}, going by its name.")
    return describe_target(column, is_duration=table[column].dtype.kind == "m")


def _could_be_numbers(cells: pd.Series[Any]) -> bool:
    if cells.dtype.kind in "iufm" or holds_lists(cells):
        return True
    return bool(cells.dropna().head(20).astype(str).str.match(r"[-+]?[.,]?\d").any())


def _one_row_per_report(table: pd.DataFrame, column: str) -> tuple[pd.DataFrame, Rows]:
    curves = number_lists(table, column)
    lengths = [len(curve) for curve in curves]
    owners = np.repeat(np.arange(len(table)), lengths)
    steps = _found(table, *_EPOCH_NAMES, *STEP_NAMES)
    long = lists_as_text(table.drop(columns=[column, *steps])).take(owners).reset_index(drop=True)
    long[column] = np.concatenate(curves)
    long["epoch"] = np.concatenate([np.arange(1, length + 1) for length in lengths])
    return long, owners
