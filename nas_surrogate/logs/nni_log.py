"""An NNI experiment as a trial log: from its folder, its ``nni.sqlite`` or an export."""

from __future__ import annotations

import ast
import re
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas_surrogate._internal.sqlite import head_of, journal_of, read_only_uri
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
# In JSON the first id follows a trial's parameters, which may hold a whole pickled evaluator.
_HEAD_BYTES = 2**18
_ID_NAME = re.compile(rb"trial[ _-]?job[ _-]?id", re.IGNORECASE)
_ID_COLUMN = "trialJobId"
_CURVE_COLUMN = "intermediate"
_JSON_PARAMETER = "parameter."
_NAS_SAMPLE = "sample."


def is_nni_log(path: Path) -> bool:
    """Whether ``path`` is an experiment's folder, its ``nni.sqlite``, or an export of it."""
    if path.is_dir():
        return _database_in(path) is not None or find_store(path) is not None
    if journal := journal_of(path):
        # NNI's never has a write-ahead log, beside which even a reader leaves files.
        return journal != "wal" and _has_nni_tables(path)
    # Without its zero bytes, UTF-16 reads as ASCII.
    return _ID_NAME.search(head_of(path, _HEAD_BYTES).replace(b"\0", b"")) is not None


def read_nni_log(path: Path) -> TrialLog:
    """Read an experiment, running or not, without changing it.

    The objective is named ``default``, as in NNI, and steps count the reports from 1. Proposals
    that our tuner or middleware turned away are among the pruned trials.
    """
    if path.is_file() and not journal_of(path):
        return _read_export(path)
    database = _database_in(path) if path.is_dir() else path
    is_in_place = database is not None and database.resolve().parent.name == DATABASE.parent.name
    folder = database.resolve().parents[1] if database and is_in_place else path
    store = find_store(folder)
    if not path.exists() or (database is None and store is None):
        raise ValueError(
            f"{path} holds no NNI experiment. Give its folder, such as ~/nni-experiments/ID, its "
            f"{DATABASE}, or a file from `nnictl experiment export`."
        )
    stored, notes = read_store(store) if store else ([], [])
    name, config = read_config(database) if database else (folder.resolve().name, {})
    trials: list[LoggedTrial] = []
    if database:
        trials, remarks = read_trials(database)
        trials, notes = _with_decisions(trials, read_parameters(database), stored), notes + remarks
    trials += [
        _with_params(one.as_logged(), one.parameters)
        for one in stored
        if one.is_turned_away or not database
    ]
    if len({trial.number for trial in trials}) < len(trials):  # The store lacks some of them.
        trials = [replace(trial, number=number) for number, trial in enumerate(trials)]
    return TrialLog(
        name=config.get("experimentName") or name,
        objectives={DEFAULT: _direction(config, stored)},
        trials=trials,
        notes=notes,
    )


def _with_decisions(
    trials: Sequence[LoggedTrial], parameters: Mapping[str, _Form], stored: Sequence[StoredProposal]
) -> list[LoggedTrial]:
    """Add what the trial store knows to what NNI recorded."""
    by_name = {one.trial_id: one for one in stored}
    # Only an assessor hears a trial's name, so the others are found by their parameters.
    unnamed = {canonical_json(s.parameters): s for s in stored if not s.trial_id and s.parameters}
    merged = []
    for trial in trials:
        if ours := by_name.get(trial.name) or unnamed.get(canonical_json(parameters[trial.name])):
            # NNI stops a trial with SIGINT, on which training code may exit with any status.
            if ours.outcome == "stopped" and ours.state != "complete":
                trial = replace(trial, state="pruned", results={})
            trial = replace(
                trial,
                number=ours.number,
                distributions=ours.distributions,
                features={**trial.features, **ours.record.features},
                record=ours.record,
                decision=ours.decision,
            )
        nested = parameters[trial.name] or trial.nested_params
        merged.append(replace(_with_params(trial, trial.params), nested_params=nested))
    return merged


def _logged(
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
    trial = LoggedTrial(
        name=name,
        number=number,
        state="failed" if state == "complete" and last is None else state,
        params={},
        features=metadata.features if metadata else {},
        curve={step: v for step, m in sorted(reports.items()) if (v := value_of(m)) is not None},
        results={} if result is None else {DEFAULT: result},
        attrs=flatten({k: v for k, v in further.items() if k not in (DEFAULT, METADATA_KEY)}),
    )
    return _with_params(trial, parameters)


def _with_params(trial: LoggedTrial, parameters: Mapping[str, Any]) -> LoggedTrial:
    # An export cannot tell a choice of None from a parameter that a trial lacks.
    params = {name: value for name, value in flatten(parameters).items() if value is not None}
    # A list stays a list here, which no distribution can hold.
    scalars = {name for name, value in params.items() if not isinstance(value, list)}
    distributions = {name: d for name, d in trial.distributions.items() if name in scalars}
    return replace(trial, params=params, nested_params=parameters, distributions=distributions)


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


def read_parameters(path: Path) -> dict[str, Mapping[str, Any]]:
    """The parameters that each trial ran with, nested as it received them."""
    return {name: sample_of(form.get("parameters")) for name, (_, form) in _forms(path).items()}


def read_trials(path: Path, *, ends_at_result: bool = False) -> tuple[list[LoggedTrial], list[str]]:
    """Every trial in the order of submission, and what the user should know about them.

    With ``ends_at_result``, one that has reported its final result is complete whatever follows,
    as it is for a tuner.
    """
    parameters = read_parameters(path)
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
        trial = _logged(name, number, state, parameters[name], reports[name], final)
        if start := started_ms.get(name):
            times = {step: ((reported_ms[name, step] or 0) - start) / 1000 for step in trial.curve}
            elapsed = times if min(times.values(), default=0) >= 0 else {}
            trial = replace(trial, started=start / 1000, seconds=seconds[name], elapsed=elapsed)
        trials.append(trial)
    note = f"{n_unreported} trials reported no final result, so their last report is it."
    return trials, [note] if n_unreported else []


def _has_nni_tables(path: Path) -> bool:
    """Whether a SQLite file is NNI's."""
    try:
        return bool(_select(path, "name from sqlite_master where name = 'TrialJobEvent'"))
    except ValueError:
        return path.name == DATABASE.name  # Reading it will say what is wrong.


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


# The JSON and CSV files that `nnictl experiment export` writes.


def _read_export(path: Path) -> TrialLog:
    """An export holds only the trials that succeeded."""
    rows = _rows(path)
    columns = dict.fromkeys(name for row in rows for name in row)
    if _ID_COLUMN not in columns:
        raise ValueError(
            f"{path} has no column {_ID_COLUMN!r}, so it is not from `nnictl experiment export`."
        )
    is_json = any(name.startswith(_JSON_PARAMETER) for name in columns)
    trials: dict[str, LoggedTrial] = {}
    has_metadata = True
    notes = {
        "NNI leaves stopped and failed trials out of an export, so these are only the survivors. "
        "The experiment's folder has them all.": None
    }
    if n_unnamed := sum(_ID_COLUMN not in row for row in rows):
        notes[f"{n_unnamed} rows have no {_ID_COLUMN}, and are left out."] = None
    for row in (row for row in rows if _ID_COLUMN in row):
        name = str(row.pop(_ID_COLUMN))
        reports = _reports(row.pop(_CURVE_COLUMN, []), f"{path}, trial {name}")
        cells, final = _split_json(row) if is_json else _split_csv(row, reports)
        if not is_json and isinstance(final, Mapping) and not (reports or metadata_of(final)):
            notes[
                "A CSV export mixes a metric's further keys with the parameters, and they were "
                "read as parameters. Export JSON, or add --intermediate, to keep them apart."
            ] = None
        if isinstance(final, str):
            raise ValueError(f"{path}: the result of trial {name} is {final!r:.60}, not a number.")
        parameters = _under(_NAS_SAMPLE, cells) if "__instance_type__" in cells else cells
        steps = dict(enumerate(_without_final(reports, final), 1))
        number = trials[name].number if name in trials else len(trials)
        trials[name] = _logged(name, number, "complete", parameters, steps, final)
        has_metadata &= metadata_of(steps.get(1, final)) is not None
    if not has_metadata:
        notes[
            "With trialConcurrency above 1, NNI may export a trial with the parameters of one "
            "that started beside it. Reading the experiment's folder corrects that."
        ] = None
    return TrialLog(
        name=path.stem, objectives={DEFAULT: None}, trials=[*trials.values()], notes=[*notes]
    )


def _rows(path: Path) -> list[dict[str, Any]]:
    import pandas as pd  # Slow to import, and a database does not need it.

    from nas_surrogate.tables import read_table

    table = read_table(path)
    own = (_ID_COLUMN, _CURVE_COLUMN, DEFAULT, METADATA_KEY, "reward", "value")
    respelled = {_folded(name): name for name in own if name not in table}
    names = {name: respelled.get(_folded(name), name) for name in map(str, table)}
    return [
        {
            names[str(name)]: cell
            for name, cell in row.items()
            if isinstance(cell, list | dict) or not pd.isna(cell)
        }
        for row in table.to_dict("records")
    ]


def _reports(cell: Any, where: str) -> list[Any]:
    reports = decode(cell)
    if not isinstance(reports, list):
        raise ValueError(
            f"{where}: {_CURVE_COLUMN} should be a list such as [0.5, 0.7], but is {cell!r:.60}. "
            "Export the experiment again."
        )
    return [decode(report) for report in reports]


def _split_json(row: _Form) -> tuple[_Form, Any]:
    final = decode(row["value"]) if "value" in row else _under("value.", row) or None
    return _under(_JSON_PARAMETER, row), final


def _split_csv(row: _Form, reports: list[Any]) -> tuple[_Form, Any]:
    """A row's parameters and its final metric, whose keys stand among them if it is a dict."""
    cells = {name: _literal(cell) for name, cell in row.items()}
    if "reward" in cells and DEFAULT not in cells:
        final = cells.pop("reward")
    else:
        keys = {DEFAULT, METADATA_KEY}
        if reports and isinstance(reports[-1], Mapping):
            keys.update(reports[-1])
        elif (metadata := metadata_of(cells)) is not None and metadata.parameters:
            keys.update(cells.keys() - metadata.parameters.keys())
        folded = set(map(_folded, keys))
        final = {name: cells.pop(name) for name in list(cells) if _folded(name) in folded}
    return flatten(cells), final


def _literal(cell: Any) -> Any:
    """CSV holds lists and dicts as Python prints them, and a mixed column's numbers as text."""
    if isinstance(cell, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell


def _without_final(reports: list[Any], final: Any) -> list[Any]:
    """NNI lists the final result among the intermediate ones, as a rule at their end."""
    values = [value_of(report) for report in reports]
    matches = [index for index, value in enumerate(values) if value == value_of(final)]
    index = matches[-1] if matches else len(reports) - 1
    return reports[:index] + reports[index + 1 :]


def _folded(name: str) -> str:
    return re.sub("[ _-]", "", name).lower()


def _under(prefix: str, row: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}
