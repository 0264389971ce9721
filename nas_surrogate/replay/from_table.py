"""A pool from a table of learning curves."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.logs.columns import LENGTH_NAMES, TASK_NAMES, listing, named_column
from nas_surrogate.refitting.sources.column_kinds import find_feature_columns
from nas_surrogate.replay.pool import Pool, Run, infer_distributions
from nas_surrogate.replay.table_columns import Roles, find_direction, find_roles
from nas_surrogate.replay.table_curves import (
    Reports,
    check_reports,
    keep_full_runs,
    list_reports,
    row_reports,
    running_seconds,
)
from nas_surrogate.replay.table_settings import (
    default_params,
    features_of,
    given_params,
    params_of,
    per_run,
)
from nas_surrogate.tables import TableSource, find_column, read_table
from nas_surrogate.tables.columns import stray_word
from nas_surrogate.tables.columns import holds_lists, list_text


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
    where = where or {}
    table = _select(read_table(source), where)
    roles = find_roles(table, run=run, step=step, value=value, seconds=seconds)
    direction = find_direction(direction, roles.value)
    named = ", ".join(f"{column} as {role}" for role, column in roles.columns.items())
    notes = [f"Read {named}, to {direction}."]

    row_runs, labels = _number_runs(table, roles)
    _refuse_mixed_tasks(table)
    _refuse_mixed_lengths(table, row_runs, roles)
    reports = (list_reports if roles.has_lists else row_reports)(table, row_runs, roles)
    reports = check_reports(reports, labels, roles)
    if roles.seconds is not None:
        reports["seconds"] = running_seconds(reports, roles.seconds, notes)
    reports = keep_full_runs(reports, len(labels), notes)

    kept = np.isin(row_runs, reports["run"])
    others = table[kept].drop(columns=list(roles.columns.values()))
    settings = per_run(others, row_runs[kept])
    chosen = None if params is None else given_params(table, settings, params)
    feature_columns = find_feature_columns(settings.drop(columns=chosen or []))
    if chosen is None:
        chosen = default_params(settings.drop(columns=[*feature_columns.values()]), reports, notes)
        if changing := [column for column in others if column not in settings]:
            notes.append(f"Left out for changing within a run: {listing(changing)}.")
    for column, cells in others.items():
        if (params is None or column in chosen) and (word := stray_word(cells)):
            notes.append(
                f"Caution: {column} has {word!r} among its numbers, so it is read as text."
            )
    # Sorted, so that a seeded replay does not depend on the order of the columns.
    chosen = sorted(chosen)
    notes.append(f"Parameters: {', '.join(chosen) or 'none; name them with --params'}.")

    runs = _runs(
        reports, params_of(settings, chosen), features_of(settings, feature_columns, notes)
    )
    if n_untimed := sum(r.seconds is None for r in runs) if roles.seconds else 0:
        notes.append(f"Runs with a missing or negative time in {roles.seconds}: {n_untimed}.")
    name = "the table" if isinstance(source, pd.DataFrame) else Path(source).name
    return Pool(
        name=" ".join([name, *(f"{column}={text}" for column, text in where.items())]),
        direction=direction,
        runs=runs,
        distributions=infer_distributions(runs),
        notes=notes,
    )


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


def _number_runs(table: pd.DataFrame, roles: Roles) -> tuple[NDArray[np.intp], list[str]]:
    """The number of each row's run, and what errors call each run."""
    # Curves that share a name, such as a config's repeats, are still runs of their own.
    if roles.has_lists or roles.run is None:
        return np.arange(len(table)), [f"the run in row {i + 1}" for i in range(len(table))]
    numbers, names = pd.factorize(table[roles.run].map(list_text))
    if n_unnamed := int((numbers < 0).sum()):
        raise ValueError(
            f"Column {roles.run!r} is empty in {n_unnamed} of {len(table)} rows. "
            "Fill it in every row, or name another column with --run."
        )
    return numbers, [f"run {name}" for name in names]


def _refuse_mixed_tasks(table: pd.DataFrame) -> None:
    for name in TASK_NAMES:
        column = find_column(table, name, f"params.{name}", f"config.{name}")
        tasks = [] if column is None else list(table[column].dropna().map(list_text).unique())
        if len(tasks) > 1:
            raise ValueError(
                f"Runs on different tasks cannot be compared, and {column} has {listing(tasks)}. "
                f"Choose one, as in {_where_flag(str(column), tasks[0])}."
            )


def _refuse_mixed_lengths(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: Roles) -> None:
    """A short schedule is not the start of a long one, so planned lengths are never cut."""
    names = [f"{group}{name}" for name in LENGTH_NAMES for group in ("", "params.", "config.")]
    column = find_column(table.drop(columns=list(roles.columns.values())), *names)
    if column is None or not pd.api.types.is_numeric_dtype(table[column]):
        return
    counts = table[column].groupby(row_runs).max().value_counts()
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


def _runs(
    reports: Reports,
    params: Sequence[dict[str, Any]],
    features: Sequence[dict[str, float] | None],
) -> list[Run]:
    steps, values, seconds = (
        reports[part].to_numpy().reshape(len(params), -1) for part in ("step", "value", "seconds")
    )
    shared_steps = tuple(steps[0].tolist())
    return [
        Run(
            params=params[i],
            steps=shared_steps,
            values=values[i].tolist(),
            features=features[i],
            seconds=seconds[i].tolist() if np.isfinite(seconds[i]).all() else None,
        )
        for i in range(len(params))
    ]
