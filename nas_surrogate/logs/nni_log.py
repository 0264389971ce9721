"""An NNI experiment as a trial log: from its folder or its ``nni.sqlite``."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas_surrogate._internal.sqlite import journal_of, read_only_uri
from nas_surrogate.logs.nni_metrics import (
    DEFAULT,
    METADATA_KEY,
    canonical_json,
    decode,
    flatten,
    metadata_of,
    sample_of,
    value_of,
)
from nas_surrogate.logs.nni_store import MODES, Mode, StoredProposal, find_store, read_store
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import State

DATABASE = Path("db", "nni.sqlite")

_Form = Mapping[str, Any]
_STATE_AFTER: dict[str, State] = {
    "SUCCEEDED": "complete",
    "FAILED": "failed",
    "SYS_CANCELED": "failed",
    "USER_CANCELED": "pruned",
    "USER_TO_CANCEL": "pruned",
    "EARLY_STOPPED": "pruned",
}


def is_nni_log(path: Path) -> bool:
    """Whether ``path`` is an experiment's folder or its ``nni.sqlite``."""
    if path.is_dir():
        return _database_in(path) is not None or find_store(path) is not None
    try:
        # NNI's never has a write-ahead log, beside which even a reader leaves files.
        query = "name from sqlite_master where name = 'TrialJobEvent'"
        return journal_of(path) == "rollback" and bool(_select(path, query))
    except ValueError:
        return path.name == DATABASE.name  # Reading it will say what is wrong.


def read_nni_log(path: Path) -> TrialLog:
    """Read an experiment, running or not, without changing it.

    The objective is named ``default``, as in NNI, and steps count the reports from 1. Proposals
    that our tuner or middleware turned away are among the pruned trials.
    """
    database = _database_in(path) if path.is_dir() else path
    is_in_place = database is not None and database.resolve().parent.name == DATABASE.parent.name
    folder = database.resolve().parents[1] if database and is_in_place else path
    stored, notes = read_store(store) if (store := find_store(folder)) else ([], [])
    name, config = read_config(database) if database else (folder.resolve().name, {})
    ran, remarks = read_trials(database) if database else ([], [])
    by_name = {one.trial_id: one for one in stored}
    # Only an assessor hears a trial's name, so the others are found by their parameters.
    unnamed = {canonical_json(s.parameters): s for s in stored if not s.trial_id and s.parameters}
    trials = []
    for trial in ran:
        ours = by_name.get(trial.name) or unnamed.get(canonical_json(trial.nested_params))
        trials.append(_with_decision(trial, ours) if ours else trial)
    for one in stored:
        if one.is_turned_away or not database:
            trials.append(
                _with_decision(replace(one.as_logged(), params=_flat(one.parameters)), one)
            )
    if len({trial.number for trial in trials}) < len(trials):  # The store lacks some of them.
        trials = [replace(trial, number=number) for number, trial in enumerate(trials)]
    return TrialLog(
        name=config.get("experimentName") or name,
        objectives={DEFAULT: _direction(config, stored)},
        trials=trials,
        notes=notes + remarks,
    )


def _with_decision(trial: LoggedTrial, ours: StoredProposal) -> LoggedTrial:
    """Add what the trial store knows to what NNI recorded."""
    # NNI stops a trial with SIGINT, on which training code may exit with any status.
    if ours.outcome == "stopped" and ours.state != "complete":
        trial = replace(trial, state="pruned", results={})
    # A list stays a list here, which no distribution can hold.
    scalars = {name for name, value in trial.params.items() if not isinstance(value, list)}
    return replace(
        trial,
        number=ours.number,
        distributions={name: one for name, one in ours.distributions.items() if name in scalars},
        features={**trial.features, **ours.record.features},
        record=ours.record,
        decision=ours.decision,
    )


def logged_trial(
    name: str,
    number: int,
    state: State,
    parameters: Mapping[str, Any],
    reports: Mapping[int, Any],
    final: Any,
) -> LoggedTrial:
    """A trial from its metrics: the intermediate ones by step, and the final one or None."""
    metadata = next(filter(None, map(metadata_of, [final, *reversed([*reports.values()])])), None)
    last = reports[max(reports)] if final is None and reports else final
    result = value_of(last) if state == "complete" else None
    further = last if isinstance(last, Mapping) else {}
    # An export names the wrong parameters for trials that started out of order.
    parameters = metadata.parameters if metadata and metadata.parameters else parameters
    return LoggedTrial(
        name=name,
        number=number,
        state="failed" if state == "complete" and last is None else state,
        params=_flat(parameters),
        nested_params=parameters,
        features=metadata.features if metadata else {},
        curve={step: v for step, m in sorted(reports.items()) if (v := value_of(m)) is not None},
        results={} if result is None else {DEFAULT: result},
        attrs=flatten({k: v for k, v in further.items() if k not in (DEFAULT, METADATA_KEY)}),
    )


def _flat(parameters: Mapping[str, Any]) -> dict[str, Any]:
    # An export cannot tell a choice of None from a parameter that a trial lacks.
    return {name: value for name, value in flatten(parameters).items() if value is not None}


def _direction(config: Mapping[str, Any], stored: Sequence[StoredProposal]) -> Mode | None:
    algorithms = {kind: config.get(kind) for kind in ("tuner", "advisor", "assessor")}
    modes = [v for name, v in flatten(algorithms).items() if name.endswith(".optimize_mode")]
    modes += [one.optimize_mode for one in stored]
    if "executionEngine" in config:  # Architecture searches always maximise.
        modes.append("maximize")
    return next((mode for mode in modes if mode in MODES), None)


def _database_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, [folder / DATABASE, folder / DATABASE.name]), None)


# The database, in which NNI's manager records an experiment.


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


def reporters(path: Path, after: int) -> tuple[int, dict[str, int | None]]:
    """The last row of the metrics, and :func:`reported_id` for each trial with one after a row."""
    query = (
        "max(rowid), trialJobId, parameterId from MetricData where rowid > ? group by trialJobId"
    )
    rows = _select(path, query, after)
    return max([after, *(row[0] for row in rows)]), {name: _as_id(id_) for _, name, id_ in rows}


def read_curve(path: Path, trial_id: str) -> list[float]:
    """A trial's intermediate results, up to the first that is missing or holds no number."""
    query = "sequence, data from MetricData where trialJobId = ? and type = 'PERIODICAL'"
    values = {step: value_of(decode(data)) for step, data in _select(path, query, trial_id)}
    curve: list[float] = []
    while (value := values.get(len(curve))) is not None:
        curve.append(value)
    return curve


def was_stopped(path: Path, trial_id: str) -> bool:
    """Whether an assessor or the user ended a trial."""
    rows = _select(path, "event from TrialJobEvent where trialJobId = ?", trial_id)
    return any(_STATE_AFTER.get(event) == "pruned" for (event,) in rows)


def started_at(path: Path, trial_id: str) -> float | None:
    """When a trial last began to run, in seconds since the Unix epoch."""
    query = "max(timestamp) from TrialJobEvent where trialJobId = ? and event = 'RUNNING'"
    [(ms,)] = _select(path, query, trial_id)
    return ms / 1000 if ms else None


def received_id(path: Path, submitted_id: int) -> int:
    """The id of the parameters that ran in the latest trial submitted for ``submitted_id``."""
    for submitted, received in reversed(_forms(path).values()):
        if submitted.get("parameter_id") == submitted_id:
            return int(received["parameter_id"])
    return submitted_id


def read_trials(path: Path, *, ends_at_result: bool = False) -> tuple[list[LoggedTrial], list[str]]:
    """Every trial in the order of submission, and what the user should know about them.

    With ``ends_at_result``, one that has reported its final result is complete whatever follows,
    as it is for a tuner. Its ``nested_params`` are those that it ran with.
    """
    parameters = {
        name: sample_of(form.get("parameters")) for name, (_, form) in _forms(path).items()
    }
    states: dict[str, State] = {}
    started_ms: dict[str, float] = {}
    seconds: dict[str, float | None] = {}
    query = "timestamp, trialJobId, event from TrialJobEvent order by rowid"
    for ms, name, event in _select(path, query):
        if event in ("WAITING", "RUNNING"):
            states[name], seconds[name], started_ms[name] = "running", None, ms
        elif event in _STATE_AFTER and states.get(name, "running") == "running":
            states[name] = _STATE_AFTER[event]
            seconds[name] = (ms - started_ms[name]) / 1000 if ms and started_ms.get(name) else None
    reports: dict[str, dict[int, Any]] = defaultdict(dict)
    reported_ms: dict[tuple[str, int], float] = {}
    finals: dict[str, Any] = {}
    query = "timestamp, trialJobId, type, sequence, data from MetricData order by rowid"
    for ms, name, kind, sequence, data in _select(path, query):
        if kind == "FINAL" and finals.get(name) is None:
            finals[name] = decode(data)
        elif kind == "PERIODICAL":
            if sequence + 1 in reports[name]:  # A resumed trial starts again.
                reports[name].clear()
            reports[name][sequence + 1], reported_ms[name, sequence + 1] = decode(data), ms
    trials, n_unreported = [], 0
    for number, name in enumerate(parameters):
        final = finals.get(name)
        state = "complete" if ends_at_result and final is not None else states.get(name, "running")
        n_unreported += state == "complete" and final is None
        trial = logged_trial(name, number, state, parameters[name], reports[name], final)
        if start := started_ms.get(name):
            times = {step: ((reported_ms[name, step] or 0) - start) / 1000 for step in trial.curve}
            elapsed = times if min(times.values(), default=0) >= 0 else {}
            trial = replace(trial, started=start / 1000, seconds=seconds[name], elapsed=elapsed)
        trials.append(replace(trial, nested_params=parameters[name] or trial.nested_params))
    note = f"{n_unreported} trials reported no final result, so their last report is it."
    return trials, [note] if n_unreported else []


def _forms(path: Path) -> dict[str, tuple[_Form, _Form]]:
    """For each trial, the parameters that it was submitted for and those that it ran with.

    NNI hands parameters to whichever trial asks first, but records them under the trial that it
    submitted for them. Only the metrics tell which a trial got. Ids recur after a resume.
    """
    submitted: dict[str, _Form] = {}
    # Imported results, and requests that are no trial yet, have no name.
    query = "trialJobId, data from TrialJobEvent where trialJobId != '' order by rowid"
    for name, data in _select(path, query):
        if not submitted.get(name):
            submitted[name] = form if isinstance(form := decode(data), Mapping) else {}
    # The latest metric counts, since a resume may rerun a trial with other parameters.
    _, reported = reporters(path, after=0)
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
        with closing(sqlite3.connect(read_only_uri(path.resolve()), uri=True)) as database:
            return database.execute(f"select {query}", values).fetchall()
    except sqlite3.Error as error:
        raise ValueError(
            f"Cannot read an NNI experiment from {path}: {error}. If it is a copy, copy it again."
        ) from error
