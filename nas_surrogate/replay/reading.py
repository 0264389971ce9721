"""A pool from the trials of a search, whichever framework ran it or table holds it."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate.logs.curve_table import CurveTable
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.reading import cautions, read_logs
from nas_surrogate.logs.table_log import TableLog
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import TASK_NAMES, Direction, find_name, listing, name_for
from nas_surrogate.replay.pool import Pool, distributions_of

_MIN_RUNS = 10


def read_pool(
    source: object,
    *,
    study: str | None = None,
    direction: Direction | None = None,
    columns: ColumnChoice | None = None,
) -> Pool:
    """The runs that trained to the end, from any one source that ``read_logs`` reads.

    Raises:
        ValueError: If it does not hold enough comparable curves of one task. The message spells
            arguments as the flags of ``nas-surrogate replay``.

    Example:
        >>> pool = read_pool({"width": range(12), "accuracy": [[0.1, i / 20] for i in range(12)]})
        >>> pool.direction, pool.runs[1].params, pool.curves[1]
        ('maximize', {'width': 1}, [0.1, 0.05])
    """
    options: dict[str, Any] = {"value_option": "--value", "params_option": "--params"}
    choice = replace(columns or ColumnChoice(), needs_curves=True, **options)
    [log] = read_logs([source], studies=[] if study is None else [study], columns=choice)
    table = log.table if isinstance(log, TableLog) else None
    flags = ("run", "step", "value", "seconds", "params", "where")
    if not table and (given := [f for f in flags if getattr(choice, f) not in (None, {})]):
        raise ValueError(f"--{given[0]} is for tables of curves, but {log.origin} is a log.")
    notes = [*(_check_table(table) if table else ()), *log.notes]
    doubts = cautions(replace(log, is_direction_recorded=True) if direction else log)
    notes += (f"Caution: {doubt}" for doubt in doubts)
    objectives, runs = _objectives(log, direction, notes), _full_runs(log, notes)
    if table and runs:
        _refuse_mixed_tasks(table.constants)
        if not _searches_epochs(runs, table.constants):
            runs = _cut_to_one_length(runs, notes)
    pool = Pool(
        name=" ".join([log.name, *(f"{column}={text}" for column, text in choice.where.items())]),
        objectives=objectives,
        runs=runs,
        distributions=distributions_of(runs),
        notes=notes,
    )
    if (n_usable := int(np.isfinite(pool.results).sum())) < _MIN_RUNS:
        raise ValueError(
            f"Replay needs at least {_MIN_RUNS} runs that trained to the end with a curve and a "
            f"finite result, but {pool.name} has {n_usable}. {' '.join(notes)}".strip()
        )
    if pool.n_steps < 2:
        raise ValueError(f"Replay needs curves, but the runs of {pool.name} have one report each.")
    notes += _remarks(pool)
    return pool


def _objectives(log: TrialLog, given: Direction | None, notes: list[str]) -> dict[str, Direction]:
    """``given`` is for the first."""
    first, recorded = next(iter(log.objectives.items()))
    if log.is_direction_recorded and given and recorded not in (None, given):
        notes.append(f"Caution: the direction is {given}, as given, but the log {recorded}s.")
    objectives = {}
    for name, direction in {**log.objectives, first: given or recorded}.items():
        if direction is None:
            cure = "Add --direction maximize or --direction minimize"
            raise ValueError(
                f"{log.name} does not tell whether more of {name!r} is better. "
                f"{cure if name == first else 'Replay the study itself, which does'}."
            )
        objectives[name] = direction
    notes.append(f"Objective: {'; '.join(f'{way} {name}' for name, way in objectives.items())}.")
    return objectives


def _full_runs(log: TrialLog, notes: list[str]) -> list[LoggedTrial]:
    def kind(trial: LoggedTrial) -> str:
        # To diverge is a result too, though such a trial is logged as failed.
        has_diverged = bool(trial.curve) and math.isnan(trial.curve[max(trial.curve)])
        if trial.state == "failed" and has_diverged and len(log.objectives) == 1:
            return "full"
        if trial.state != "complete":
            return trial.state
        return "over a limit" if not trial.is_feasible else "full" if trial.curve else "no curve"

    kinds = [kind(trial) for trial in log.trials]
    if others := Counter(kind for kind in kinds if kind != "full"):
        notes.append(f"Trials left out: {', '.join(f'{n} {k}' for k, n in others.items())}.")
    if "pruned" in others:
        notes.append(
            "The rest survived a pruner, which biases the comparison: a search that stops no "
            "trial is fairer."
        )
    if "no curve" in others and len(log.objectives) > 1:
        notes.append("With several objectives, a trial reports its curve through prunable(trial).")
    return [trial for trial, kind in zip(log.trials, kinds, strict=True) if kind == "full"]


def _check_table(table: CurveTable) -> list[str]:
    """Notes on how a plain table was read. Raises ``ValueError`` if it has no sound curves."""
    runs, steps, values = (part[table.reports] for part in (table.trial, table.steps, table.values))
    if np.isnan(values).all():
        raise ValueError(f"Column {table.value!r} has no values. Name another with --value.")
    # Curves that are lists are runs of their own, whatever their names.
    if table.run and table.owners is None and (n_unnamed := table.rows[table.run].isna().sum()):
        raise ValueError(
            f"Column {table.run!r} is empty in {n_unnamed} of {len(table.rows)} rows. "
            "Fill it in every row, or name another column with --run."
        )
    if (is_bad := steps != steps.round().clip(0, 2**53)).any():
        i = is_bad.argmax()
        raise ValueError(
            f"Steps must be whole numbers from 0, but run {table.names()[runs[i]]} has "
            f"{'an empty cell' if math.isnan(steps[i]) else f'{steps[i]:g}'} in {table.step}. "
            "Correct it, or name another column with --step."
        )
    if (is_bad := (np.diff(runs) == 0) & (np.diff(steps) == 0)).any():
        i = is_bad.argmax()
        raise ValueError(
            f"There are several values for run {table.names()[runs[i]]} at {table.step} "
            f"{steps[i]:.0f}. Delete the repeats, choose some rows with --where column=value, or "
            "name other columns with --run and --step."
        )
    if (n_runs := len(np.unique(runs))) == 1 or not table.has_curves:
        raise ValueError(
            f"Replay needs many runs with several values each, but finds {n_runs} with "
            f"{len(runs)} values in all. Name the columns with --run and --step. If each column "
            "is a run, give each run rows of its own."
        )
    roles = {"run": table.run, "step": table.step, "value": table.value, "seconds": table.seconds}
    named = ", ".join(f"{column} as {role}" for role, column in roles.items() if column)
    clock = [f"Took {table.seconds} as {table.clock[1]}."] if table.seconds else []
    return [f"Read {named}.", *clock]


def _refuse_mixed_tasks(constants: pd.DataFrame) -> None:
    for column in filter(None, (find_name(constants, name) for name in TASK_NAMES)):
        if len(tasks := list(constants[column].dropna().unique())) > 1:
            raise ValueError(
                f"Runs on different tasks cannot be compared, and {column} has {listing(tasks)}. "
                f"Choose one, as in {_where_flag(column, tasks[0])}."
            )


def _searches_epochs(runs: Sequence[LoggedTrial], constants: pd.DataFrame) -> bool:
    """A short schedule is not the start of a long one, so planned lengths are never cut."""
    column = name_for("epochs", map(str, constants))
    counts = Counter(
        constants[column].take([run.number for run in runs]).dropna() if column else ()
    )
    if column is None or len(counts) < 2 or any(isinstance(length, str) for length in counts):
        return False
    if any(column in run.params for run in runs):
        return True
    common = [f"{length:g} ({n_runs} runs)" for length, n_runs in counts.most_common()]
    # The length that holds the most epochs, as the longest may have a handful of runs.
    length = max(counts, key=lambda length: length * counts[length])
    raise ValueError(
        f"The runs differ in length: {column} has {listing(common, 5)}. If it was searched, name "
        f"it among --params. Or choose one length, as in {_where_flag(column, f'{length:g}')}."
    )


def _where_flag(column: str, value: object) -> str:
    return f"--where {shlex.quote(f'{column}={value}')}"


def _cut_to_one_length(runs: Sequence[LoggedTrial], notes: list[str]) -> list[LoggedTrial]:
    """A table's runs are compared at one step: the greatest that enough of them report."""
    counts = Counter(step for run in runs for step in run.curve)
    enough = min(_MIN_RUNS, max(counts.values()))
    last = max(step for step, count in counts.items() if count >= enough)
    grids = [tuple(step for step in sorted(run.curve) if step <= last) for run in runs]
    [(usual, _)] = Counter(grid for grid in grids if last in grid).most_common(1)
    full = [run for run, grid in zip(runs, grids, strict=True) if grid == usual]

    notes.append(f"Kept {len(full)} of {len(runs)} runs, with steps {usual[0]} to {last}.")
    n_reached = sum(max(run.curve) >= last for run in runs)
    for what, count in (
        (f"Left out for ending before step {last}", len(runs) - n_reached),
        ("Left out for reporting at other steps than most", n_reached - len(full)),
        (f"Cut at step {last}", sum(max(run.curve) > last for run in full)),
    ):
        if count:
            notes.append(f"{what}: {count}.")

    def cut(run: LoggedTrial) -> LoggedTrial:
        seconds = run.elapsed.get(last, run.seconds and run.seconds * len(usual) / len(run.curve))
        return replace(run, curve={s: run.curve[s] for s in usual}, results={}, seconds=seconds)

    return [cut(run) if len(run.curve) > len(usual) else run for run in full]


def _remarks(pool: Pool) -> list[str]:
    """What the user must know to read the figures."""
    remarks = [f"Parameters: {', '.join(pool.distributions) or 'none; name them with --params'}."]
    if n_untimed := sum(not run.seconds for run in pool.runs):
        remarks.append(
            f"{n_untimed} of {len(pool.runs)} runs have no time, so costs are counted in epochs, "
            "as if all took equally long."
        )
    if not all(run.features for run in pool.runs):
        remarks.append(
            "Not every run has model features, so the prior has no say on sizes. gate() records "
            "them under any pruner, report() does in NNI, and a table needs params and macs."
        )
    steps = [sorted(run.curve) for run in pool.runs]
    longest = max(steps, key=len)
    if n_others := sum(own != longest[: len(own)] for own in steps):
        remarks.append(
            f"Caution: {n_others} runs report at other steps than the longest. Replay compares "
            "first reports with first reports, and so on, whatever their steps."
        )
    return remarks
