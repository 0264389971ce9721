"""From any source that a user has to trial logs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from optuna.storages import BaseStorage

from nas_surrogate.logs.columns import Diagnostics, doubts_on_direction
from nas_surrogate.logs.endings import with_stops
from nas_surrogate.logs.folders import KERAS_TUNER, is_keras_tuners, lightning_runs
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.nni_export import is_nni_export, read_nni_export
from nas_surrogate.logs.nni_log import is_nni_log, read_nni_log
from nas_surrogate.logs.optuna_export import (
    is_trials_dataframe,
    read_trials_dataframe,
    without_own_attrs,
)
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.logs.storage import (
    is_storage,
    is_url,
    open_storage,
    refuse_mistyped_url,
    without_password,
)
from nas_surrogate.logs.table_log import TableLog, read_table_log
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.logs.typos import stray_words, without_typos
from nas_surrogate.names import direction_of, listing
from nas_surrogate.tables.reading import read_table_with_notes

_STUDY_OPTION = "--study (study= in Python)"


def read_logs(
    source: Any, *, studies: Sequence[str] | None = None, columns: ColumnChoice | None = None
) -> list[TrialLog]:
    """Read a log for each study, experiment or table, and change none of them.

    Args:
        source: One or a list of: an Optuna study, storage, database URL, SQLite file or journal
            file; an NNI experiment's folder, database or export; a folder of Lightning's CSV logs;
            a table's file, a DataFrame or a mapping of columns.
        studies: The studies to read from storages. By default all. If it is empty, a storage
            must have just one.
        columns: What the user said about plain tables.

    Raises:
        ValueError: If a source cannot be read, or a table is unclear.

    Example:
        >>> [log] = read_logs({"lr": [0.1, 0.2], "loss": [[0.9, 0.5], [0.8, 0.6]]})
        >>> log.objectives, log.trials[1].params, log.trials[1].curve
        ({'loss': 'minimize'}, {'lr': 0.2}, {1: 0.8, 2: 0.6})
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of sources is empty. Give a study, a file or a table.")
    if all(_is_record(each) for each in sources):
        sources = [pd.DataFrame(sources)]
    choice, has_others = columns or ColumnChoice(), len(sources) > 1
    logs = [log for each in sources for log in _read(each, studies, choice, has_others)]
    names = [log.name for log in logs]
    if missing := [name for name in studies or () if name not in names]:
        raise ValueError(
            f"{_STUDY_OPTION} is for Optuna storages, but no source is one with a study "
            f"{missing[0]!r}."
        )
    for i, (log, name) in enumerate(zip(logs, names, strict=True)):
        if names.count(name) > 1:
            log = replace(log, name=f"{name} {names[: i + 1].count(name)}")
        if not any(log.objectives.values()):
            by_name = {objective: direction_of(objective) for objective in log.objectives}
            log = replace(log, objectives=by_name, is_direction_recorded=False)
        logs[i] = log if isinstance(log, TableLog) else with_stops(log)
    return logs


@contextmanager
def naming_errors(origin: str, *, is_needed: bool, notes: Sequence[str] = ()) -> Iterator[None]:
    """An error says which of several sources it is about, and what was left out of its file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(" ".join([*[f"{origin}:"] * is_needed, str(error), *notes])) from error


def _is_record(source: Any) -> bool:
    return isinstance(source, Mapping) and not any(
        isinstance(cell, list | tuple | range) or np.ndim(cell) for cell in source.values()
    )


def _read(
    source: Any, studies: Sequence[str] | None, choice: ColumnChoice, has_others: bool
) -> list[TrialLog]:
    if isinstance(source, optuna.Study):
        return [replace(read_study(source), origin=f"study {source.study_name}")]
    if isinstance(source, BaseStorage):
        return _read_storage(source, type(source).__name__, studies, has_others)
    if isinstance(source, pd.DataFrame | Mapping):
        table = source if isinstance(source, pd.DataFrame) else _from_columns(source)
        return [_read_table(table, "table", f"a table of {len(table):,} rows", choice, has_others)]
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "A source must be an Optuna study, a database URL, a path, a DataFrame, a mapping "
            f"of columns or a list of these, but got a {type(source).__name__}."
        )
    refuse_mistyped_url(text := os.fspath(source))
    path = Path(text).expanduser()
    if not is_url(text):
        if is_keras_tuners(path):
            raise ValueError(f"{text} {KERAS_TUNER}")
        if is_nni_log(path):
            return [replace(read_nni_log(path), origin=text)]
    if path.is_dir():
        if (runs := lightning_runs(path)) is None:
            raise ValueError(
                f"{text} holds no NNI experiment, and no runs of Lightning's CSVLogger "
                "(version_N/metrics.csv). Give such a folder, a study or a table of trials."
            )
        return [_read_table(runs, path.resolve().name, text, choice, has_others)]
    if is_storage(text):
        with open_storage(text) as storage:
            return _read_storage(storage, without_password(text), studies, has_others)
    return [_read_table(path, path.name, text, choice, has_others)]


def _read_storage(
    storage: BaseStorage, origin: str, wanted: Sequence[str] | None, has_others: bool
) -> list[TrialLog]:
    names = optuna.get_all_study_names(storage)
    if wanted is not None:
        # The other names may be those of studies elsewhere.
        wanted = [name for name in wanted if name in names or not has_others]
        missing = [name for name in wanted if name not in names]
        if missing or (not wanted and len(names) != 1):
            problem = f"There is no study {missing[0]!r}" if missing else "Choose a study"
            choices = listing(names, 100) or "none exists"
            raise ValueError(f"{problem}. {_STUDY_OPTION} may be: {choices}.")
    studies = (optuna.load_study(study_name=name, storage=storage) for name in wanted or names)
    return [replace(read_study(s), origin=f"study {s.study_name} in {origin}") for s in studies]


def _read_table(
    source: Path | pd.DataFrame, name: str, origin: str, choice: ColumnChoice, has_others: bool
) -> TrialLog:
    table, notes = read_table_with_notes(source)
    if {"trial_id", "hyperparameters.space"} <= {*table}:
        raise ValueError(f"{origin} {KERAS_TUNER}")
    with naming_errors(origin, is_needed=has_others, notes=notes):
        table = without_typos(table, typos := Diagnostics([*notes]))
        if is_nni_export(table):
            log = read_nni_export(table, name)
        elif is_trials_dataframe(table, with_curves=choice.needs_curves):
            log = read_trials_dataframe(table, name)
        else:
            log = read_table_log(without_own_attrs(table), name, choice)
    if isinstance(log, TableLog):
        settings = log.table.rows[log.table.settings]
    else:
        settings = pd.DataFrame([trial.params for trial in log.trials])
    warnings = [*typos.warnings, *log.warnings, *stray_words(settings)]
    return replace(log, origin=origin, notes=[*typos.notes, *log.notes], warnings=warnings)


def _from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Columns go together by position, whatever index a Series among them has."""
    cells = {
        name: list(values) if getattr(values, "ndim", 1) > 1 else getattr(values, "array", values)
        for name, values in columns.items()
    }
    lengths = {n: len(v) for n, v in cells.items() if not np.isscalar(v) and hasattr(v, "__len__")}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Columns must be scalars or equally long, but the lengths are {lengths}.")
    return pd.DataFrame(cells)


def cautions(log: TrialLog) -> list[str]:
    """The log's warnings, and one on each direction that its name gave and its values belie."""
    found = list(log.warnings)
    for name in () if log.is_direction_recorded else log.objectives:
        results = np.array([trial.results.get(name, np.nan) for trial in log.trials], float)
        found += doubts_on_direction(name, results)
    return found
