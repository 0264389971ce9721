"""Telling what kind of source the user gave, and opening it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
import pandas as pd
from optuna.storages import BaseStorage

from nas_surrogate.logs.nni_log import is_nni_log, read_nni_log
from nas_surrogate.logs.optuna_log import (
    is_trials_dataframe,
    read_study,
    read_trials_dataframe,
)
from nas_surrogate.logs.storage import (
    is_storage,
    load_studies,
    open_storage,
    without_password,
)
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.tables import read_table

_STUDY_OPTION = "study= (--study)"


class Opened(NamedTuple):
    """What a source holds, its short name, and where it is, without a password."""

    content: TrialLog | pd.DataFrame
    name: str
    origin: str


def open_sources(source: Any, studies: Sequence[str]) -> list[Opened]:
    """Read one source or several. A storage gives those of ``studies`` that it has."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of sources is empty. Give a study, a file or a table.")
    if all(isinstance(s, Mapping) and not any(map(np.ndim, s.values())) for s in sources):
        sources = [pd.DataFrame(sources)]
    opened = [one for each in sources for one in _open(each, studies, len(sources) > 1)]
    if missing := [name for name in studies if name not in {one.name for one in opened}]:
        raise ValueError(f"No source is an Optuna storage with a study {missing[0]!r}.")
    names = [one.name for one in opened]
    return [
        one._replace(name=f"{one.name} {names[: i + 1].count(one.name)}")
        if names.count(one.name) > 1
        else one
        for i, one in enumerate(opened)
    ]


def is_nni(source: str) -> bool:
    """Whether ``source`` is for NNI's reader. A folder can be for no other."""
    path = Path(source).expanduser()
    return "://" not in source and (path.is_dir() or is_nni_log(path))


def _open(source: Any, studies: Sequence[str], has_others: bool) -> Iterator[Opened]:
    if isinstance(source, optuna.Study):
        yield Opened(read_study(source), source.study_name, f"study {source.study_name}")
    elif isinstance(source, BaseStorage):
        yield from _studies(source, type(source).__name__, studies, has_others)
    elif isinstance(source, pd.DataFrame | Mapping):
        table = source if isinstance(source, pd.DataFrame) else _from_columns(source)
        yield _table(read_table(table), "table", f"a table of {len(table):,} rows")
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "A source must be an Optuna study, a database URL, a path, a DataFrame, a mapping "
            f"of columns or a list of these, but got a {type(source).__name__}."
        )
    elif is_nni(text := os.fspath(source)):
        log = read_nni_log(Path(text).expanduser())
        yield Opened(log, log.name, text)
    elif is_storage(text):
        with open_storage(text) as storage:
            yield from _studies(storage, without_password(text), studies, has_others)
    else:
        yield _table(read_table(text), Path(text).name, text)


def _studies(
    storage: BaseStorage, origin: str, wanted: Sequence[str], has_others: bool
) -> Iterator[Opened]:
    if has_others:
        # The other names may be those of studies elsewhere.
        wanted = [name for name in wanted if name in optuna.get_all_study_names(storage)]
    for study in load_studies(storage, wanted, _STUDY_OPTION):
        yield Opened(read_study(study), study.study_name, f"study {study.study_name} in {origin}")


def _table(table: pd.DataFrame, name: str, origin: str) -> Opened:
    is_export = is_trials_dataframe(table)
    return Opened(read_trials_dataframe(table, name) if is_export else table, name, origin)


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
