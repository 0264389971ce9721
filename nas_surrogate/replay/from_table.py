"""A pool from a table of learning curves."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from nas_surrogate.logs.columns import (
    Diagnostics,
    doubts_on_direction,
    find_feature_columns,
    is_copy,
)
from nas_surrogate.logs.curve_table import CurveTable, feature_records, plain_records
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.reading import read_logs
from nas_surrogate.names import (
    COUNT_NAMES,
    TASK_NAMES,
    Direction,
    find_name,
    listing,
    name_for,
    named_column,
    role_of,
)
from nas_surrogate.replay.from_log import pool_from_log
from nas_surrogate.replay.pool import MIN_RUNS, Pool, Run, infer_distributions
from nas_surrogate.tables import TableSource
from nas_surrogate.tables.columns import stray_word

_MAX_CHOICES = 50


def pool_from_table(
    source: TableSource,
    *,
    direction: Literal["maximize", "minimize"] | None = None,
    run: str | None = None,
    step: str | None = None,
    value: str | None = None,
    seconds: str | None = None,
    params: Sequence[str] | None = None,
    where: Mapping[str, str] | None = None,
) -> Pool:
    """Read a table that has a row per run and step, or a row per run with its curve as a list.

    Columns that are not named are recognised by their usual names. ``Pool.notes`` says which
    were used, and what was left out.

    Args:
        source: A file that ``read_table`` reads, or a DataFrame.
        direction: Needed unless the name of the value column tells, as accuracy or loss does.
        run: The column that tells runs apart.
        step: The column of epochs or other whole steps.
        value: The column of reported values.
        seconds: The column of times: since the run's start, per step, or one total per run.
        params: The columns of hyperparameters. By default those that differ only between runs
            and are neither identifiers, outcomes nor model features.
        where: The value, as text, that a row must have in each of these columns to be read.

    Raises:
        ValueError: If the table does not hold comparable curves of one task. The message spells
            arguments as the flags of ``nas-surrogate replay``.

    Example:
        >>> rows = [{"lr": i / 100, "accuracy": [0.1, i / 20]} for i in range(1, 13)]
        >>> pool = pool_from_table(pd.DataFrame(rows))
        >>> pool.direction, pool.runs[0].params
        ('maximize', {'lr': 0.01})
    """
    if direction not in (None, "maximize", "minimize"):
        raise ValueError(f"--direction must be maximize or minimize, not {direction!r}.")
    if isinstance(params, str):
        raise TypeError(f"params must be a list of column names, such as [{params!r}].")
    columns = ColumnChoice(
        run=run, step=step, value=value, seconds=seconds, params=params, where=where or {}
    )
    return read_pool(source, direction=direction, columns=columns)


def read_pool(
    source: object,
    *,
    study: str | None = None,
    direction: Direction | None = None,
    columns: ColumnChoice | None = None,
) -> Pool:
    """The pool of any one source that ``read_logs`` reads."""
    choice = replace(columns or ColumnChoice(), value_option="--value", needs_curves=True)
    [log] = read_logs([source], studies=[] if study is None else [study], columns=choice)
    if log.table is None:
        flags = ("run", "step", "value", "seconds", "params", "where")
        if given := [flag for flag in flags if getattr(choice, flag) not in (None, {})]:
            raise ValueError(f"--{given[0]} is for tables of curves, but {log.origin} is a log.")
        return pool_from_log(log, direction)
    [(value, by_name)] = log.objectives.items()
    doubts = [] if direction else doubts_on_direction(value, log.table.values)
    if (direction := direction or by_name) is None:
        raise ValueError(
            f"The name {value!r} does not tell whether more is better. "
            "Add --direction maximize or --direction minimize."
        )
    long = log.table.long
    roles = {"run": long.run, "step": long.step, "value": value, "seconds": long.seconds}
    named = ", ".join(f"{column} as {role}" for role, column in roles.items() if column)
    diagnostics = Diagnostics([f"Read {named}, to {direction}."])
    reports = _full_runs(log.table, diagnostics)
    diagnostics.notes += [
        *log.notes,
        *(f"Caution: {warning}" for warning in (*log.warnings, *doubts)),
    ]
    runs = _runs(log.table, reports, choice.params, diagnostics)
    name = "the table" if isinstance(source, pd.DataFrame) else log.name
    return Pool(
        name=" ".join([name, *(f"{column}={text}" for column, text in choice.where.items())]),
        direction=direction,
        runs=runs,
        distributions=infer_distributions(runs),
        notes=diagnostics.notes,
    )


def _full_runs(table: CurveTable, diagnostics: Diagnostics) -> pd.DataFrame:
    """The run, step, value and seconds of each report of the runs that can be compared."""
    _refuse_mixed_tasks(table.long.rows)
    _refuse_mixed_lengths(table)
    rows, n_runs = table.ordered_reports(), int(table.trial.max()) + 1
    if table.states is not None and (is_out := table.states != "complete").any():
        counts = ", ".join(f"{n} {state}" for state, n in Counter(table.states[is_out]).items())
        if is_out.all():
            raise ValueError(f"Replay needs runs that completed, but the table has {counts}.")
        diagnostics.notes.append(f"Left out for not having completed: {counts}.")
        rows, n_runs = rows[~is_out[table.trial[rows]]], n_runs - int(is_out.sum())
    reports = pd.DataFrame(
        {"run": table.trial[rows], "step": table.steps[rows], "value": table.values[rows]}
    )
    _check_reports(reports, table)
    reports["seconds"], how = table.running_seconds(rows)
    diagnostics.notes += [how] if how else []
    return _cut_to_one_length(reports.astype({"step": int}), n_runs, diagnostics.notes)


def _refuse_mixed_tasks(table: pd.DataFrame) -> None:
    for name in TASK_NAMES:
        column = find_name(table, name)
        tasks = [] if column is None else list(table[column].dropna().unique())
        if len(tasks) > 1:
            raise ValueError(
                f"Runs on different tasks cannot be compared, and {column} has {listing(tasks)}. "
                f"Choose one, as in {_where_flag(str(column), tasks[0])}."
            )


def _refuse_mixed_lengths(table: CurveTable) -> None:
    """A short schedule is not the start of a long one, so planned lengths are never cut."""
    rows = table.long.rows
    column = name_for("epochs", [name for name in map(str, rows) if name != table.long.step])
    if column is None or not pd.api.types.is_numeric_dtype(rows[column]):
        return
    counts = rows[column].groupby(table.trial).max().value_counts()
    if len(counts) > 1:
        common = [f"{length:g} ({n_runs} runs)" for length, n_runs in counts.items()]
        # The length that holds the most epochs, as the longest may have a handful of runs.
        length = (counts * counts.index.to_numpy(float)).idxmax()
        raise ValueError(
            f"Runs of different lengths cannot be compared, and {column} has "
            f"{listing(common, 5)}. Choose one, as in {_where_flag(column, f'{length:g}')}."
        )


def _where_flag(column: str, value: object) -> str:
    return f"--where {shlex.quote(f'{column}={value}')}"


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


def _cut_to_one_length(reports: pd.DataFrame, n_runs: int, notes: list[str]) -> pd.DataFrame:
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


def _runs(
    table: CurveTable, reports: pd.DataFrame, params: Sequence[str] | None, diagnostics: Diagnostics
) -> list[Run]:
    constants, rows = table.constants.loc[reports["run"].unique()], table.long.rows
    if params is None:
        names = _default_params(table, constants, reports, diagnostics)
    else:
        names = list(dict.fromkeys(named_column(rows, "--params", name) for name in params))
        if unfit := [name for name in names if name not in constants]:
            raise ValueError(
                f"--params names {unfit[0]!r}, which changes within a run or is part of the "
                f"curve. Choose from: {listing(list(constants))}."
            )
    for name in table.settings if params is None else names:
        if word := stray_word(rows[name]):
            diagnostics.notes.append(
                f"Caution: {name} has {word!r} among its numbers, so it is text."
            )
    # Sorted, so that a seeded replay does not depend on the order of the columns.
    names = sorted(names)
    diagnostics.notes.append(f"Parameters: {', '.join(names) or 'none; name them with --params'}.")
    columns = find_feature_columns(constants.drop(columns=names))
    if columns.keys() >= COUNT_NAMES.keys():
        diagnostics.notes.append(f"Model features: {', '.join(columns.values())}.")
    else:
        diagnostics.left_out(
            "as model features that need both params and macs", [*columns.values()]
        )

    steps, values, seconds = (
        reports[part].to_numpy().reshape(len(constants), -1)
        for part in ("step", "value", "seconds")
    )
    shared_steps, is_timed = tuple(steps[0].tolist()), np.ravel(np.isfinite(seconds).all(axis=1))
    if table.long.seconds and (n_untimed := (~is_timed).sum()):
        diagnostics.notes.append(
            f"Runs with a missing or negative time in {table.long.seconds}: {n_untimed}."
        )
    records = zip(plain_records(constants[names]), feature_records(constants, columns), strict=True)
    return [
        Run(
            params=settings,
            steps=shared_steps,
            values=values[i].tolist(),
            features=features or None,
            seconds=seconds[i].tolist() if is_timed[i] else None,
        )
        for i, (settings, features) in enumerate(records)
    ]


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
