"""A pool from a stored Optuna study."""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import make_url
from sqlalchemy.exc import SQLAlchemyError

from nas_surrogate.optuna._compat import breaks_a_constraint
from nas_surrogate.pruning.record import Record
from nas_surrogate.replay.pool import Pool, Run, infer_distributions

_SQLITE_HEADER = b"SQLite format 3\0"
_JOURNAL_HEADER = b'{"op_code"'


def is_storage(source: str) -> bool:
    """Whether ``source`` is a database URL, a SQLite file or a journal file."""
    return "://" in source or _header(Path(source)).startswith((_SQLITE_HEADER, _JOURNAL_HEADER))


def pool_from_storage(source: str, study_name: str | None = None) -> Pool:
    """Read a study, without changing its storage. The name is needed if there are several."""
    with _opened(source) as storage:
        names = optuna.get_all_study_names(storage)
        if study_name not in names and (study_name is not None or len(names) != 1):
            wanted = "Choose a study" if study_name is None else f"There is no study {study_name!r}"
            raise ValueError(f"{wanted}. --study may be: {', '.join(names) or 'none exists'}.")
        name = names[0] if study_name is None else study_name
        return pool_from_study(optuna.load_study(study_name=name, storage=storage))


def pool_from_study(study: optuna.Study) -> Pool:
    """The study's completed, feasible trials that reported a curve."""
    if len(study.directions) > 1:
        raise ValueError(
            f"Replay compares pruners, which need one objective, but {study.study_name} has "
            f"{len(study.directions)}."
        )
    trials = study.get_trials(deepcopy=False)
    usable = [
        trial
        for trial in trials
        if trial.state == TrialState.COMPLETE
        and trial.intermediate_values
        and not breaks_a_constraint(trial)
    ]
    notes = [f"{len(usable)} of {len(trials)} trials completed with a curve, and are replayed."]
    if n_pruned := sum(
        t.state == TrialState.PRUNED and bool(t.intermediate_values) for t in trials
    ):
        notes.append(
            f"{n_pruned} pruned trials are left out, as their ends are unknown. The rest survived "
            "that pruner, which biases the comparison: a study run with NopPruner is fairer."
        )
    distributions: dict[str, BaseDistribution] = {}
    for trial in usable:
        distributions.update(trial.distributions)
    runs = [_run(trial) for trial in usable]
    if any(run.features is None for run in runs):
        notes.append(
            "Some trials have no model features, so the prior has no say on them. gate() records "
            "features under any pruner."
        )
    return Pool(
        name=study.study_name,
        direction="maximize" if study.direction == StudyDirection.MAXIMIZE else "minimize",
        runs=runs,
        # A range that was changed along the way no longer holds every trial.
        distributions={**infer_distributions(runs), **_unchanged(distributions, usable)},
        notes=notes,
    )


def _unchanged(
    distributions: dict[str, BaseDistribution], trials: list[FrozenTrial]
) -> dict[str, BaseDistribution]:
    return {
        name: distribution
        for name, distribution in distributions.items()
        if all(trial.distributions.get(name, distribution) == distribution for trial in trials)
    }


def _run(trial: FrozenTrial) -> Run:
    values = [trial.intermediate_values[step] for step in sorted(trial.intermediate_values)]
    # A study knows how long a trial took, but not when it made each report.
    seconds = trial.duration.total_seconds() if trial.duration else 0.0
    return Run(
        params=trial.params,
        steps=sorted(trial.intermediate_values),
        values=values,
        result=trial.value,
        features=Record.from_attrs(trial.user_attrs).features or None,
        seconds=[seconds * (n + 1) / len(values) for n in range(len(values))] if seconds else None,
    )


def _header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER))


@contextmanager
def _opened(source: str) -> Iterator[BaseStorage]:
    if _header(Path(source)).startswith(_JOURNAL_HEADER):
        try:
            journal = JournalStorage(JournalFileBackend(source))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{source} is a damaged journal file: {error!r}.") from error
        yield journal
        return
    shown = source
    try:
        url = make_url(source if "://" in source else f"sqlite:///{source}")
        shown = url.render_as_string(hide_password=True)
        with tempfile.TemporaryDirectory() as folder:
            if url.get_backend_name() == "sqlite":
                url = url.set(database=_copy_database(Path(url.database or ""), Path(folder)))
            storage = RDBStorage(url.render_as_string(False), skip_table_creation=True)
            try:
                yield storage
            finally:
                storage.engine.dispose()
    except (
        SQLAlchemyError,
        sqlite3.Error,
        RuntimeError,
        optuna.exceptions.StorageInternalError,
    ) as error:
        cause = getattr(error.__cause__ or error, "orig", None) or error.__cause__ or error
        raise ValueError(f"Cannot read an Optuna study from {shown}: {cause}") from error


def _copy_database(path: Path, folder: Path) -> str:
    """Optuna creates a database that is missing, and stamps one that is not its own."""
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}.")
    with (
        closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as original,
        closing(sqlite3.connect(folder / "study.db")) as copy,
    ):
        original.backup(copy)
    return str(folder / "study.db")
