"""The curves in a table, checked and cut to one length."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.logs.columns import words_of
from nas_surrogate.replay.pool import MIN_RUNS
from nas_surrogate.replay.table_columns import Roles
from nas_surrogate.tables import numeric_column
from nas_surrogate.tables.columns import holds_lists, number_lists

# A report is a row of run, step, value and seconds. Runs are numbered from 0.
Reports = pd.DataFrame


def _numbers(table: pd.DataFrame, column: str | None, flag: str) -> NDArray[np.float64]:
    if column is None:
        return np.full(len(table), np.nan)
    try:
        return numeric_column(table, column)
    except ValueError as error:
        raise ValueError(f"{error} If it is the wrong column, use {flag}.") from error


def row_reports(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: Roles) -> Reports:
    parts = {p: _numbers(table, getattr(roles, p), f"--{p}") for p in ("step", "value", "seconds")}
    reports = pd.DataFrame({"run": row_runs, **parts})
    # Loggers write training and validation on rows of their own, or validate every few steps.
    filled = reports["value"].notna()
    keys = reports[["run", "step"]]
    is_spare = filled.groupby([keys["run"], keys["step"]]).transform("any").eq(True)
    is_spare |= ~reports["step"].isin(reports["step"][filled]) | keys.duplicated()
    return reports[filled | ~is_spare]


def list_reports(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: Roles) -> Reports:
    curves = number_lists(table, roles.value)
    lengths = [len(curve) for curve in curves]
    parts = {"run": np.repeat(row_runs, lengths), "value": np.concatenate(curves)}
    for part, column in (("step", roles.step), ("seconds", roles.seconds)):
        if column is not None and holds_lists(table[column]):
            lists = number_lists(table, column)
            for row, (cells, length) in enumerate(zip(lists, lengths, strict=True)):
                if len(cells) != length:
                    raise ValueError(
                        f"Row {row + 1} has {length} numbers in {roles.value} but {len(cells)} in "
                        f"{column}. Make them agree, or name another column with --{part}."
                    )
            parts[part] = np.concatenate(lists)
        elif part == "step":
            parts[part] = np.concatenate([np.arange(1.0, length + 1) for length in lengths])
        else:
            parts[part] = np.repeat(_numbers(table, column, "--seconds"), lengths)
    return pd.DataFrame(parts)


def check_reports(reports: Reports, labels: Sequence[str], roles: Roles) -> Reports:
    """Return the reports in order, with whole steps."""
    if reports["value"].isna().all():
        raise ValueError(f"Column {roles.value!r} has no values. Name another with --value.")
    steps = reports["step"]
    if len(bad := reports[~(steps.between(0, 2**53) & (steps == steps.round()))]):
        step = bad["step"].iloc[0]
        raise ValueError(
            f"Steps must be whole numbers from 0, but {labels[bad['run'].iloc[0]]} has "
            f"{'an empty cell' if math.isnan(step) else f'{step:g}'} in {roles.step}. "
            "Correct it, or name another column with --step."
        )
    reports = reports.astype({"step": int})
    if len(bad := reports[reports.duplicated(["run", "step"])]):
        raise ValueError(
            f"There are several values for {labels[bad['run'].iloc[0]]} at {roles.step} "
            f"{bad['step'].iloc[0]}. Delete the repeats, choose one fold or seed with "
            "--where column=value, or name other columns with --run and --step."
        )
    return reports.sort_values(["run", "step"], ignore_index=True)


def running_seconds(reports: Reports, column: str, notes: list[str]) -> pd.Series[float]:
    runs = reports["run"]
    times = reports["seconds"].where(reports["seconds"].between(0, math.inf, inclusive="left"))
    changes = times.groupby(runs).diff()
    n_rises, n_falls = int((changes > 0).sum()), int((changes < 0).sum())
    # Times per step fall about as often as they rise. A clock falls only when a run is resumed.
    if words_of(column) & {"epoch", "step", "iter"} or n_falls > n_rises / 10:
        notes.append(f"Took {column} as the time of each step.")
        return times.groupby(runs).cumsum()
    if n_rises == 0:
        notes.append(f"Took {column} as each run's total, spread evenly over its steps.")
        return times * (times.groupby(runs).cumcount() + 1) / runs.map(runs.value_counts())
    notes.append(f"Took {column} as the time since the run's start.")
    before_restarts = times.shift().where(changes < 0, 0.0).groupby(runs).cumsum()
    return times + before_restarts


def keep_full_runs(reports: Reports, n_runs: int, notes: list[str]) -> Reports:
    """Runs are compared at one step: the greatest that enough of them report."""
    counts = reports["step"].value_counts()
    last = counts.index[counts >= min(MIN_RUNS, counts.max())].max()
    steps: dict[int, list[int]] = {}
    for run, step in zip(reports["run"].tolist(), reports["step"].tolist(), strict=True):
        steps.setdefault(run, []).append(step)
    grids = {run: tuple(s for s in own if s <= last) for run, own in steps.items() if last in own}
    [(usual, _)] = Counter(grids.values()).most_common(1)
    full = [run for run, grid in grids.items() if grid == usual]

    notes.append(f"Kept {len(full)} of {n_runs} runs, with steps {usual[0]} to {last}.")
    n_reached = sum(own[-1] >= last for own in steps.values())
    for what, count in (
        (f"Left out for ending before step {last}", n_runs - n_reached),
        ("Left out for reporting at other steps than most", n_reached - len(full)),
        (f"Cut at step {last}", sum(steps[run][-1] > last for run in full)),
    ):
        if count:
            notes.append(f"{what}: {count}.")
    return reports[reports["run"].isin(full) & (reports["step"] <= last)]
