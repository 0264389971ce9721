"""Reads ``nni.sqlite``, in which NNI's manager records an experiment."""

from __future__ import annotations

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nas_surrogate.logs.nni_metrics import decode, sample_of

DATABASE = Path("db", "nni.sqlite")

_Form = Mapping[str, Any]
_ENDS = ("SUCCEEDED", "FAILED", "USER_CANCELED", "SYS_CANCELED", "EARLY_STOPPED", "USER_TO_CANCEL")


@dataclass(kw_only=True, eq=False)
class Job:
    """One trial, as NNI recorded it.

    Attributes:
        end: The event that ended it, if any has.
        reports: Its intermediate metrics by step, from 1.
        final: Its final metric, if it reported one.
    """

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    end: str | None = None
    reports: dict[int, Any] = field(default_factory=dict)
    final: Any = None
    seconds: float | None = None


def has_nni_tables(path: Path) -> bool:
    """Whether a SQLite file is NNI's."""
    try:
        return bool(_select(path, "name from sqlite_master where name = 'TrialJobEvent'"))
    except ValueError:
        return path.name == DATABASE.name  # Reading it will say what is wrong.


def read_config(path: Path) -> tuple[str, Mapping[str, Any]]:
    """The experiment's id, and its configuration as it last stood."""
    rows = _select(path, "id, params from ExperimentProfile order by rowid desc limit 1")
    config = decode(rows[0][1]) if rows else None
    return (rows[0][0], config) if isinstance(config, Mapping) else (path.stem, {})


def reported_id(path: Path, trial_id: str) -> int | None:
    """The tuner's number for the parameters that a trial reports with."""
    query = "parameterId from MetricData where trialJobId = ? order by rowid desc limit 1"
    rows = _select(path, query, trial_id)
    return _as_id(rows[0][0]) if rows else None


def received_id(path: Path, submitted_id: int) -> int:
    """The id of the parameters that ran in the latest trial submitted for ``submitted_id``."""
    for submitted, received in reversed(_forms(path).values()):
        if submitted.get("parameter_id") == submitted_id:
            return int(received["parameter_id"])
    return submitted_id


def read_jobs(path: Path) -> list[Job]:
    """Every trial, in the order of submission."""
    jobs = {
        name: Job(name=name, parameters=sample_of(received.get("parameters")))
        for name, (_, received) in _forms(path).items()
    }
    started_ms: dict[str, float] = {}
    for ms, name, event in _select(
        path, "timestamp, trialJobId, event from TrialJobEvent order by rowid"
    ):
        if (job := jobs.get(name)) is None:
            continue
        if event in ("WAITING", "RUNNING"):
            job.end, job.seconds, started_ms[name] = None, None, ms
        elif event in _ENDS and job.end is None:
            job.end = event
            job.seconds = (ms - started_ms[name]) / 1000 if ms and started_ms.get(name) else None
    for name, kind, sequence, data in _select(
        path, "trialJobId, type, sequence, data from MetricData order by rowid"
    ):
        if (job := jobs.get(name)) is None:
            continue
        if kind == "FINAL" and job.final is None:
            job.final = decode(data)
        elif kind == "PERIODICAL":
            if sequence + 1 in job.reports:  # A resumed trial starts again.
                job.reports.clear()
            job.reports[sequence + 1] = decode(data)
    return list(jobs.values())


def _forms(path: Path) -> dict[str, tuple[_Form, _Form]]:
    """For each trial, the parameters that it was submitted for and those that it ran with.

    NNI hands parameters to whichever trial asks first, but records them under the trial that it
    submitted for them. Only the metrics tell which a trial got. Ids recur after a resume.
    """
    submitted: dict[str, _Form] = {}
    # Imported results, and requests that are no trial yet, have no name.
    for name, data in _select(
        path, "trialJobId, data from TrialJobEvent where trialJobId != '' order by rowid"
    ):
        if not submitted.get(name):
            submitted[name] = form if isinstance(form := decode(data), Mapping) else {}
    # The latest metric counts, since a resume may rerun a trial with other parameters.
    rows = _select(path, "trialJobId, parameterId, max(rowid) from MetricData group by trialJobId")
    reported = {name: _as_id(text) for name, text, _ in rows}
    wanted = [reported.get(name) for name in submitted]
    forms = list(submitted.values())
    for index, id_ in enumerate(wanted):
        if id_ is None or forms[index].get("parameter_id") == id_:
            continue
        holders = [i for i, f in enumerate(forms) if f.get("parameter_id") == id_ != wanted[i]]
        if holders:
            other = min((abs(holder - index), holder) for holder in holders)[1]
            forms[index], forms[other] = forms[other], forms[index]
    return {name: (submitted[name], form) for name, form in zip(submitted, forms, strict=True)}


def _as_id(text: object) -> int | None:
    number = decode(text)
    return int(number) if isinstance(number, int | float) else None


def _select(path: Path, query: str, *values: object) -> Sequence[tuple[Any, ...]]:
    """Fetch at once, since a reader that lingers would block the manager's writes."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            return database.execute(f"select {query}", values).fetchall()
    except sqlite3.Error as error:
        raise ValueError(
            f"Cannot read an NNI experiment from {path}: {error}. If it is a copy, copy it again."
        ) from error
