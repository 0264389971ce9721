"""What a plain table must meet to be replayed, and which of its columns are parameters."""

from __future__ import annotations

import math
from dataclasses import replace

import pandas as pd

from nas_surrogate.logs.columns import Diagnostics, is_copy
from nas_surrogate.logs.curve_table import CurveTable, TableLog
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.names import listing, named_column, role_of
from nas_surrogate.tables.columns import stray_word

_MAX_CHOICES = 50


def checked(log: TableLog, choice: ColumnChoice) -> TableLog:
    """The log, with only those parameters that the user named or that leak no result."""
    table = log.table
    rows, long = table.ordered_reports(), table.long
    reports = pd.DataFrame(
        {"run": table.trial[rows], "step": table.steps[rows], "value": table.values[rows]}
    )
    _check_reports(reports, table)
    roles = {"run": long.run, "step": long.step, "value": long.value, "seconds": long.seconds}
    named = ", ".join(f"{column} as {role}" for role, column in roles.items() if column)
    diagnostics = Diagnostics([f"Read {named}.", *filter(None, table.running_seconds(rows)[1:])])
    constants = table.constants.loc[reports["run"].unique()]
    if choice.params is None:
        names = _default_params(table, constants, reports, diagnostics)
    else:
        names = [named_column(long.rows, "--params", name) for name in choice.params]
        if unfit := [name for name in names if name not in constants]:
            raise ValueError(
                f"--params names {unfit[0]!r}, which changes within a run or is part of the "
                f"curve. Choose from: {listing(list(constants))}."
            )
    for name in set(table.settings) - {*names} if choice.params is None else ():
        if word := stray_word(long.rows[name]):
            diagnostics.notes.append(f"Caution: {name} has {word!r} among its numbers.")
    trials = []
    for trial in log.trials:
        cells = {**trial.attrs, **trial.params}
        params = {name: cells.pop(name) for name in sorted({*names} & cells.keys())}
        trials.append(replace(trial, params=params, attrs=cells))
    return replace(log, trials=trials, notes=[*diagnostics.notes, *log.notes])


def _check_reports(reports: pd.DataFrame, table: CurveTable) -> None:
    long, steps = table.long, reports["step"]
    if reports["value"].isna().all():
        raise ValueError(f"Column {long.value!r} has no values. Name another with --value.")
    # Curves that are lists are runs of their own, whatever their names.
    if long.run and long.owners is None and (n_unnamed := long.rows[long.run].isna().sum()):
        raise ValueError(
            f"Column {long.run!r} is empty in {n_unnamed} of {len(long.rows)} rows. "
            "Fill it in every row, or name another column with --run."
        )
    if len(bad := reports[~(steps.between(0, 2**53) & (steps == steps.round()))]):
        step = bad["step"].iloc[0]
        raise ValueError(
            f"Steps must be whole numbers from 0, but run {table.names()[bad['run'].iloc[0]]} has "
            f"{'an empty cell' if math.isnan(step) else f'{step:g}'} in {long.step}. "
            "Correct it, or name another column with --step."
        )
    if len(bad := reports[reports.duplicated(["run", "step"])]):
        raise ValueError(
            f"There are several values for run {table.names()[bad['run'].iloc[0]]} at {long.step} "
            f"{bad['step'].iloc[0]:.0f}. Delete the repeats, choose some rows with "
            "--where column=value, or name other columns with --run and --step."
        )
    if not table.has_curves or reports["run"].nunique() == 1:
        raise ValueError(
            f"Replay needs many runs with several values each, but finds {reports['run'].nunique()}"
            f" with {len(reports)} values in all. Name the columns with --run and --step. If each "
            "column is a run, give each run rows of its own."
        )


def _default_params(
    table: CurveTable, constants: pd.DataFrame, reports: pd.DataFrame, diagnostics: Diagnostics
) -> list[str]:
    """Those that differ between runs, without what would tell a gate how a run ends."""
    diagnostics.left_out(
        "for changing within a run", [n for n in table.settings if n not in constants]
    )
    names = [name for name in table.parameters() if constants[name].nunique(dropna=False) > 1]
    if table.long.declared:
        return names
    results = reports.groupby("run")["value"].agg(["last", "max", "min"])
    texts = [name for name in names if not pd.api.types.is_numeric_dtype(constants[name])]
    labels = [n for n in texts if constants[n].nunique() > min(_MAX_CHOICES, 0.8 * len(constants))]
    near = [
        n for n in names if role_of(n) == "epochs" or is_copy(constants[n], results, or_near=True)
    ]
    diagnostics.left_out("as text with too many different values", labels)
    diagnostics.left_out("for telling how a run ended", near)
    return [name for name in names if name not in labels + near]
