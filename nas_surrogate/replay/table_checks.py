"""What a plain table must meet to be replayed."""

from __future__ import annotations

import math
from dataclasses import replace

import pandas as pd

from nas_surrogate.logs.curve_table import CurveTable
from nas_surrogate.logs.table_log import TableLog


def checked(log: TableLog) -> TableLog:
    """The log, with notes on how it was read. Raises ``ValueError`` if it has no sound curves."""
    table = log.table
    rows, long = table.ordered_reports(), table.long
    reports = pd.DataFrame(
        {"run": table.trial[rows], "step": table.steps[rows], "value": table.values[rows]}
    )
    _check_reports(reports, table)
    roles = {"run": long.run, "step": long.step, "value": long.value, "seconds": long.seconds}
    named = ", ".join(f"{column} as {role}" for role, column in roles.items() if column)
    notes = [f"Read {named}.", *filter(None, table.running_seconds(rows)[1:])]
    return replace(log, notes=[*notes, *log.notes])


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
