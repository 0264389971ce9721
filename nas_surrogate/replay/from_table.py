"""A pool from a table of learning curves."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate.features.record import Features
from nas_surrogate.replay.pool import MIN_RUNS, Pool, Run, infer_distributions
from nas_surrogate.tables import TableSource, find_column, numeric_column, read_table

_RISING = ["accuracy", "acc", "top1", "auc", "auroc", "f1", "iou", "miou", "reward", "score"]
_FALLING = ["loss", "error", "err", "mse", "rmse", "mae", "perplexity", "ppl"]
_HELD_OUT = ["val", "valid", "validation", "eval"]

# The usual names for each role, the likeliest first.
_RUN = ["run_id", "run", "trial_id", "trial", "trial_number", "run_name", "config_id", "config"]
_RUN += ["number", "id"]
_STEP = ["epoch", "step", "iteration", "training_iteration", "global_step"]
_VALUE = [
    f"{split}_{metric}"
    for splits in (_HELD_OUT, [""], ["test"])
    for metric in _RISING + _FALLING
    for split in splits
] + ["value", "values", "curve"]
_SECONDS = ["seconds", "duration_s", "duration", "elapsed_s", "elapsed", "elapsed_time"]
_SECONDS += ["time_s", "time_total_s", "runtime", "wall_s", "cpu_s", "epoch_time", "epoch_seconds"]
_TASK = ["dataset", "dataset_name", "task", "task_name"]
_LENGTH = ["run_epochs", "epochs", "n_epochs", "num_epochs", "max_epochs"]

_PARAMS_GROUP = re.compile(r"(params|parameters|hparams|hyperparameters|config)[./]", re.IGNORECASE)
_IDENTIFIER_WORDS = {"id", "uid", "uuid", "run", "trial", "index", "unnamed", "seed", "hash"}
_OUTCOME_WORDS = {
    *("final", "best", "last", "rank", "result", "objective", "state", "status", "complete"),
    *("completed", "finished", "pruned", "stopped", "diverged", "failed", "duration", "time"),
    *("seconds", "elapsed", "runtime", "timestamp", "date", "datetime"),
}
_MAX_CHOICES = 50

_COUNTS = {"nn_total_params": ["params", "n_params", "num_params"], "true_macs": ["macs"]}
_LEMUR = ["nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention", "nn_has_residual"]
_LEMUR += ["nn_dropout_count"]
_SHAPE = ["channels", "height", "width"]

# A report is a row of run, step, value and seconds. Runs are numbered from 0.
_Reports = pd.DataFrame


@dataclass(frozen=True)
class _Roles:
    """The column for each part of a curve. With ``has_lists``, each row is a run."""

    value: str
    run: str | None
    step: str | None
    seconds: str | None
    has_lists: bool

    @property
    def columns(self) -> dict[str, str]:
        roles = {"run": self.run, "step": self.step, "value": self.value, "seconds": self.seconds}
        return {role: column for role, column in roles.items() if column is not None}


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
    roles = _find_roles(table, run=run, step=step, value=value, seconds=seconds)
    direction = _direction(direction, roles.value)
    named = ", ".join(f"{column} as {role}" for role, column in roles.columns.items())
    notes = [f"Read {named}, to {direction}."]

    row_runs, labels = _number_runs(table, roles)
    _refuse_mixed_tasks(table)
    _refuse_mixed_lengths(table, row_runs, roles)
    reports = (_list_reports if roles.has_lists else _row_reports)(table, row_runs, roles)
    reports = _check_reports(reports, labels, roles)
    if roles.seconds is not None:
        reports["seconds"] = _running_seconds(reports, roles.seconds, notes)
    reports = _keep_full_runs(reports, len(labels), notes)

    kept = np.isin(row_runs, reports["run"])
    others = table[kept].drop(columns=list(roles.columns.values()))
    settings = _per_run(others, row_runs[kept])
    chosen = None if params is None else _given_params(table, settings, params)
    feature_columns = _feature_columns(settings.drop(columns=chosen or []))
    if chosen is None:
        chosen = _default_params(settings.drop(columns=[*feature_columns.values()]), reports, notes)
        if changing := [column for column in others if column not in settings]:
            notes.append(f"Left out for changing within a run: {_listed(changing)}.")
    # Sorted, so that a seeded replay does not depend on the order of the columns.
    chosen = sorted(chosen)
    notes.append(f"Parameters: {', '.join(chosen) or 'none; name them with --params'}.")

    runs = _runs(reports, _params(settings, chosen), _features(settings, feature_columns, notes))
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


def _column(table: pd.DataFrame, flag: str, name: str) -> str:
    column = find_column(table, name, f"params.{name}")
    if column is None:
        raise ValueError(f"{flag} names {name!r}, but the columns are {_listed(list(table))}.")
    return column


def _listed(values: Sequence[object], limit: int = 30) -> str:
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + more


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return {*re.findall(r"[a-z]+\d*", spaced), *re.findall("[a-z]+", spaced)}


def _select(table: pd.DataFrame, where: Mapping[str, str]) -> pd.DataFrame:
    for name, text in where.items():
        cells = table[_column(table, "--where", name)]
        if _holds_lists(cells):
            cells = cells.map(_list_text)
        present = list(cells.dropna().unique())
        matches = [cell for cell in present if str(cell) == text]
        matches = matches or [cell for cell in present if _is_spelled(cell, str(text))]
        if not matches:
            raise ValueError(
                f"No row is left by --where {name}={text}. Choose from: {_listed(present)}."
            )
        table = table[cells.isin(matches)]
    return table.reset_index(drop=True)


def _is_spelled(cell: object, text: str) -> bool:
    try:
        # Through text, so that a float32 equals the decimal that it prints as.
        return float(str(cell)) == float(text)
    except ValueError:
        return str(cell).casefold() == text.strip().casefold()


def _holds_lists(cells: pd.Series[Any]) -> bool:
    first = cells.first_valid_index()
    cell = None if first is None else cells[first]
    return isinstance(cell, list | tuple | np.ndarray) or str(cell).startswith("[")


def _list_text(cell: Any) -> Any:
    """A list as text, which can be compared and be one of a parameter's choices."""
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return str(cell) if isinstance(cell, list | tuple | dict) else cell


def _find_roles(
    table: pd.DataFrame,
    *,
    run: str | None,
    step: str | None,
    value: str | None,
    seconds: str | None,
) -> _Roles:
    given = {"--run": run, "--step": step, "--value": value, "--seconds": seconds}
    named = {flag: _column(table, flag, name) for flag, name in given.items() if name is not None}
    if len(set(named.values())) < len(named):
        flags = " ".join(f"{flag} {column}" for flag, column in named.items())
        raise ValueError(f"Two flags name one column in '{flags}'. Give each its own.")
    free = table.drop(columns=list(named.values()))
    run = named.get("--run") or find_column(free, *_RUN)
    step = named.get("--step") or find_column(free, *_STEP)
    seconds = named.get("--seconds") or find_column(free, *_SECONDS)
    value = named.get("--value")
    if value is None:
        # Beside a curve, a column of single accuracies is only its final value.
        lists = [c for c in free if c not in (step, seconds) and _holds_lists(free[c])]
        value = find_column(free[lists], *_VALUE)
        if value is None and step is not None:
            value = find_column(free, *_VALUE)
        if value is None:
            metrics = [c for c in lists if _words(str(c)) & {*_RISING, *_FALLING, "curve"}]
            value = str(metrics[0]) if len(metrics) == 1 else None
        value = value or find_column(free, *_VALUE)

    def missing(flag: str, what: str) -> ValueError:
        return ValueError(
            f"No column has a usual name for {what}. Name it with {flag}, "
            f"out of: {_listed(list(table))}."
        )

    if value is None:
        raise missing("--value", "the reported value")
    if _holds_lists(table[value]):
        if step is not None and not _holds_lists(table[step]):
            if "--step" in named:
                raise ValueError(f"--step {step} must hold lists, as {value} does. Leave it out.")
            step = None
        return _Roles(value, run, step, seconds, has_lists=True)
    if step is None:
        raise missing("--step", f"the epoch, and {value} holds single values instead of curves")
    if run is None:
        raise missing("--run", "the run")
    return _Roles(value, run, step, seconds, has_lists=False)


def _direction(given: str | None, value: str) -> Literal["maximize", "minimize"]:
    if given is None:
        rises, falls = (bool(_words(value) & set(words)) for words in (_RISING, _FALLING))
        if rises == falls:
            raise ValueError(
                f"The name {value!r} does not tell whether more is better. "
                "Add --direction maximize or --direction minimize."
            )
        return "maximize" if rises else "minimize"
    if given not in ("maximize", "minimize"):
        raise ValueError(f"--direction must be maximize or minimize, not {given!r}.")
    return "maximize" if given == "maximize" else "minimize"


def _number_runs(table: pd.DataFrame, roles: _Roles) -> tuple[NDArray[np.intp], list[str]]:
    """The number of each row's run, and what errors call each run."""
    # Curves that share a name, such as a config's repeats, are still runs of their own.
    if roles.has_lists or roles.run is None:
        return np.arange(len(table)), [f"the run in row {i + 1}" for i in range(len(table))]
    numbers, names = pd.factorize(table[roles.run].map(_list_text))
    if n_unnamed := int((numbers < 0).sum()):
        raise ValueError(
            f"Column {roles.run!r} is empty in {n_unnamed} of {len(table)} rows. "
            "Fill it in every row, or name another column with --run."
        )
    return numbers, [f"run {name}" for name in names]


def _refuse_mixed_tasks(table: pd.DataFrame) -> None:
    for name in _TASK:
        column = find_column(table, name, f"params.{name}", f"config.{name}")
        tasks = [] if column is None else list(table[column].dropna().map(_list_text).unique())
        if len(tasks) > 1:
            raise ValueError(
                f"Runs on different tasks cannot be compared, and {column} has {_listed(tasks)}. "
                f"Choose one, as in {_where_flag(str(column), tasks[0])}."
            )


def _refuse_mixed_lengths(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: _Roles) -> None:
    """A short schedule is not the start of a long one, so planned lengths are never cut."""
    names = [f"{group}{name}" for name in _LENGTH for group in ("", "params.", "config.")]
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
            f"{_listed(common, 5)}. Choose one, as in {_where_flag(column, f'{length:g}')}."
        )


def _where_flag(column: str, value: object) -> str:
    return f"--where {shlex.quote(f'{column}={value}')}"


def _numbers(table: pd.DataFrame, column: str | None, flag: str) -> NDArray[np.float64]:
    if column is None:
        return np.full(len(table), np.nan)
    try:
        return numeric_column(table, column)
    except ValueError as error:
        raise ValueError(f"{error} If it is the wrong column, use {flag}.") from error


def _row_reports(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: _Roles) -> _Reports:
    parts = {p: _numbers(table, getattr(roles, p), f"--{p}") for p in ("step", "value", "seconds")}
    reports = pd.DataFrame({"run": row_runs, **parts})
    # Loggers write training and validation on rows of their own, or validate every few steps.
    filled = reports["value"].notna()
    keys = reports[["run", "step"]]
    is_spare = filled.groupby([keys["run"], keys["step"]]).transform("any").eq(True)
    is_spare |= ~reports["step"].isin(reports["step"][filled]) | keys.duplicated()
    return reports[filled | ~is_spare]


def _list_reports(table: pd.DataFrame, row_runs: NDArray[np.intp], roles: _Roles) -> _Reports:
    curves = _lists(table, roles.value)
    lengths = [len(curve) for curve in curves]
    parts = {"run": np.repeat(row_runs, lengths), "value": np.concatenate(curves)}
    for part, column in (("step", roles.step), ("seconds", roles.seconds)):
        if column is not None and _holds_lists(table[column]):
            lists = _lists(table, column)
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


def _lists(table: pd.DataFrame, column: str) -> list[NDArray[np.float64]]:
    lists = []
    for row, (cell, is_missing) in enumerate(zip(table[column], table[column].isna(), strict=True)):
        items = [] if is_missing else cell
        if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
            # JSON, or a list or array as Python prints it.
            inner = re.sub("null|None", "nan", cell[1:-1])
            items = inner.split("," if "," in inner else None)
        try:
            lists.append(np.array(items, float).reshape(len(items)))
        except (TypeError, ValueError):
            raise ValueError(
                f"Row {row + 1} has {cell!r:.60} in {column}. "
                "Write a list of numbers there, such as [0.5, 0.7]."
            ) from None
    return lists


def _check_reports(reports: _Reports, labels: Sequence[str], roles: _Roles) -> _Reports:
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


def _running_seconds(reports: _Reports, column: str, notes: list[str]) -> pd.Series[float]:
    runs = reports["run"]
    times = reports["seconds"].where(reports["seconds"].between(0, math.inf, inclusive="left"))
    changes = times.groupby(runs).diff()
    n_rises, n_falls = int((changes > 0).sum()), int((changes < 0).sum())
    # Times per step fall about as often as they rise. A clock falls only when a run is resumed.
    if _words(column) & {"epoch", "step", "iter"} or n_falls > n_rises / 10:
        notes.append(f"Took {column} as the time of each step.")
        return times.groupby(runs).cumsum()
    if n_rises == 0:
        notes.append(f"Took {column} as each run's total, spread evenly over its steps.")
        return times * (times.groupby(runs).cumcount() + 1) / runs.map(runs.value_counts())
    notes.append(f"Took {column} as the time since the run's start.")
    before_restarts = times.shift().where(changes < 0, 0.0).groupby(runs).cumsum()
    return times + before_restarts


def _keep_full_runs(reports: _Reports, n_runs: int, notes: list[str]) -> _Reports:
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


def _per_run(table: pd.DataFrame, row_runs: NDArray[np.intp]) -> pd.DataFrame:
    """A row per run, of the columns that are constant within each run."""
    texts = {c: cells.map(_list_text) for c, cells in table.items() if cells.dtype == object}
    groups = table.assign(**{str(c): cells for c, cells in texts.items()}).groupby(row_runs)
    return groups.first().loc[:, groups.nunique().max() <= 1]


def _given_params(table: pd.DataFrame, settings: pd.DataFrame, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"params must be a list of column names, such as [{names!r}].")
    columns = list(dict.fromkeys(_column(table, "--params", name) for name in names))
    for column in columns:
        if column not in settings:
            raise ValueError(
                f"--params names {column!r}, which changes within a run or is part of the curve. "
                f"Choose from: {_listed(list(settings))}."
            )
    return columns


def _default_params(settings: pd.DataFrame, reports: _Reports, notes: list[str]) -> list[str]:
    varied = [str(name) for name, cells in settings.items() if cells.nunique(dropna=False) > 1]
    # A table that groups its parameters has said which they are.
    if any(_PARAMS_GROUP.match(name) for name in settings.columns):
        return [name for name in varied if _PARAMS_GROUP.match(name)]
    results = reports.groupby("run")["value"].agg(["last", "max", "min"])
    identifiers = [name for name in varied if _is_identifier(settings[name])]
    outcomes = [n for n in varied if n not in identifiers and _is_outcome(settings[n], results)]
    for kind, names in (("identifiers", identifiers), ("outcomes", outcomes)):
        if names:
            notes.append(f"Left out as {kind}: {', '.join(names)}.")
    return [name for name in varied if name not in identifiers + outcomes]


def _is_identifier(cells: pd.Series[Any]) -> bool:
    if _words(str(cells.name)) & _IDENTIFIER_WORDS or find_column(cells.to_frame(), *_RUN):
        return True
    is_text = not pd.api.types.is_numeric_dtype(cells)
    return is_text and cells.nunique() > min(_MAX_CHOICES, 0.8 * len(cells))


def _is_outcome(cells: pd.Series[Any], results: pd.DataFrame) -> bool:
    """Whether a column is known only after training, so that a gate must not see it."""
    name = str(cells.name)
    if _words(name) & _OUTCOME_WORDS:
        return True
    # As text, "loss" is the choice of a loss function.
    if not pd.api.types.is_numeric_dtype(cells):
        return False
    if _words(name) & {*_RISING, *_FALLING, *_HELD_OUT, "test", "value"}:
        return True
    if find_column(cells.to_frame(), *_STEP, *_LENGTH, *_SECONDS):
        return True
    numbers = numeric_column(cells.to_frame(name), name)
    return any(np.allclose(numbers, results[kind], equal_nan=True) for kind in results)


def _params(settings: pd.DataFrame, columns: Sequence[str]) -> list[dict[str, Any]]:
    names = [
        match.string[match.end() :] if (match := _PARAMS_GROUP.match(c)) else c for c in columns
    ]
    rows: list[dict[str, Any]] = [{} for _ in settings.index]
    for name, column in zip(names, columns, strict=True):
        cells = settings[column]
        for row, cell, is_missing in zip(rows, cells.tolist(), cells.isna(), strict=True):
            if not is_missing:
                row[name if names.count(name) == 1 else column] = _plain(cell)
    return rows


def _plain(cell: object) -> object:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    # No range of numbers holds an infinity, but a set of choices holds its text.
    return cell if isinstance(cell, int | float) and math.isfinite(cell) else str(cell)


def _feature_columns(settings: pd.DataFrame) -> dict[str, str]:
    """The column of each model feature that the table has."""
    names = [*Features(params=0, macs=0).columns(), *_LEMUR, *_SHAPE, *_COUNTS]
    numeric = settings.select_dtypes(["number", "bool"])
    found = {n: c for n in names if (c := find_column(numeric, n, *_COUNTS.get(n, ())))}
    # These are also common names of hyperparameters, so they count only in their usual company.
    doubtful = [] if found.keys() >= set(_SHAPE) else [*_SHAPE]
    if find_column(numeric, "true_macs") is None:
        doubtful.append("depth")
    return {name: column for name, column in found.items() if name not in doubtful}


def _features(
    settings: pd.DataFrame, columns: Mapping[str, str], notes: list[str]
) -> list[dict[str, float] | None]:
    listed = ", ".join(columns.values())
    if not columns.keys() >= _COUNTS.keys():
        if columns:
            notes.append(f"Left out as model features that need both params and macs: {listed}.")
        return [None] * len(settings)
    notes.append(f"Model features: {listed}.")
    rows = np.column_stack([numeric_column(settings, c) for c in columns.values()]).tolist()
    known = [{n: x for n, x in zip(columns, row, strict=True) if math.isfinite(x)} for row in rows]
    return [row if row.keys() >= _COUNTS.keys() else None for row in known]


def _runs(
    reports: _Reports,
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
