"""An NNI experiment as a trial log: from its folder, its database or an export."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nas_surrogate.logs import nni_database
from nas_surrogate.logs.nni_database import DATABASE, Job
from nas_surrogate.logs.nni_export import read_export
from nas_surrogate.logs.nni_metrics import (
    DEFAULT,
    cargo_of,
    flatten,
    other_values,
    value_of,
)
from nas_surrogate.logs.nni_store import (
    MODES,
    Entry,
    Mode,
    State,
    find_ledger,
    read_ledger,
)
from nas_surrogate.logs.sqlite_header import is_sqlite, uses_write_ahead_log
from nas_surrogate.logs.trial import LoggedTrial, TrialLog

# In JSON the first id follows a trial's parameters, which may hold a whole pickled evaluator.
_HEAD_BYTES = 2**18
_ID_NAME = re.compile(rb"trial[ _-]?job[ _-]?id", re.IGNORECASE)
_STATES: dict[str | None, State] = {
    None: "running",
    "SUCCEEDED": "complete",
    "FAILED": "failed",
    "SYS_CANCELED": "failed",
}


def is_nni_log(path: Path) -> bool:
    """Whether ``path`` is an experiment's folder, its ``nni.sqlite``, or an export of it."""
    if path.is_dir():
        return _database_in(path) is not None or find_ledger(path) is not None
    head = _head(path)
    if is_sqlite(head):
        # NNI's never has such a log.
        return not uses_write_ahead_log(head) and nni_database.has_nni_tables(path)
    # Without its zero bytes, UTF-16 reads as ASCII.
    return _ID_NAME.search(head.replace(b"\0", b"")) is not None


def read_nni_log(path: Path) -> TrialLog:
    """Read an experiment, running or not, without changing it.

    The objective is named ``default``, as in NNI, and steps count the reports from 1. Proposals
    that our tuner or middleware turned away are among the pruned trials.
    """
    database = _database_in(path) if path.is_dir() else path
    if path.is_file() and not is_sqlite(_head(path)):
        jobs, notes = read_export(path)
        trials = [_trial(job, None) for job in jobs]
        return TrialLog(name=path.stem, objectives={DEFAULT: None}, trials=trials, notes=notes)

    is_in_place = database is not None and database.resolve().parent.name == DATABASE.parent.name
    folder = database.resolve().parents[1] if database and is_in_place else path
    ledger = find_ledger(folder)
    if not path.exists() or (database is None and ledger is None):
        raise ValueError(
            f"{path} holds no NNI experiment. Give its folder, such as ~/nni-experiments/ID, its "
            f"{DATABASE}, or a file from `nnictl experiment export`."
        )
    entries, notes = read_ledger(ledger) if ledger else ([], [])
    name, config = nni_database.read_config(database) if database else (folder.resolve().name, {})
    jobs = nni_database.read_jobs(database) if database else []
    trials = list(_merged(jobs, entries))
    trials += [_proposal(entry) for entry in entries if entry.is_turned_away or not database]
    if n_unreported := sum(job.end == "SUCCEEDED" and job.final is None for job in jobs):
        notes.append(f"{n_unreported} trials reported no final result, so their last report is it.")
    return TrialLog(
        name=config.get("experimentName") or name,
        objectives={DEFAULT: _direction(config, entries)},
        trials=trials,
        notes=notes,
    )


def _merged(jobs: Sequence[Job], entries: Sequence[Entry]) -> Iterator[LoggedTrial]:
    by_name = {entry.trial_id: entry for entry in entries}
    # Only an assessor hears a trial's name, so other entries are found by their parameters.
    by_parameters = {_key(e.parameters): e for e in entries if not e.trial_id and e.parameters}
    for job in jobs:
        yield _trial(job, by_name.get(job.name) or by_parameters.get(_key(job.parameters)))


def _trial(job: Job, entry: Entry | None) -> LoggedTrial:
    metrics = [*job.reports.values(), job.final]
    cargo = next(filter(None, map(cargo_of, reversed(metrics))), None)
    curve = {step: v for step, m in sorted(job.reports.items()) if (v := value_of(m)) is not None}
    last = job.final if job.final is not None or not job.reports else job.reports[max(job.reports)]
    state = _STATES.get(job.end, "pruned")
    # NNI stops a trial with SIGINT, on which training code may exit with any status.
    if entry is not None and entry.outcome == "stopped" and entry.state != "complete":
        state = "pruned"
    elif state == "complete" and last is None:
        state = "failed"
    result = value_of(last) if state == "complete" else None
    return LoggedTrial(
        name=job.name,
        state=state,
        # An export names the wrong parameters for trials that started out of order.
        params=_params(cargo.parameters if cargo and cargo.parameters else job.parameters),
        features={**(cargo.features if cargo else {}), **(entry.record.features if entry else {})},
        curve=curve,
        results={} if result is None else {DEFAULT: result},
        attrs=other_values(last),
        seconds=job.seconds,
    )


def _proposal(entry: Entry) -> LoggedTrial:
    return LoggedTrial(
        name=entry.trial_id or f"proposal {entry.number}",
        state=entry.state,
        params=_params(entry.parameters),
        features=entry.record.features,
        curve=dict(enumerate(entry.curve, 1)),
        results={} if entry.value is None else {DEFAULT: entry.value},
        is_feasible=not entry.record.is_infeasible,
    )


def _params(parameters: Mapping[str, Any]) -> dict[str, Any]:
    # An export cannot tell a choice of None from a parameter that a trial lacks.
    return {name: value for name, value in flatten(parameters).items() if value is not None}


def _key(parameters: Mapping[str, Any]) -> str:
    # The manager is JavaScript, which writes 1.0 as 1.
    return repr(json.loads(json.dumps(parameters, sort_keys=True), parse_int=float))


def _direction(config: Mapping[str, Any], entries: Sequence[Entry]) -> Mode | None:
    algorithms = {kind: config.get(kind) for kind in ("tuner", "advisor", "assessor")}
    modes = [v for name, v in flatten(algorithms).items() if name.endswith(".optimize_mode")]
    modes += [entry.optimize_mode for entry in entries]
    if "executionEngine" in config:  # Architecture searches always maximise.
        modes.append("maximize")
    return next((mode for mode in modes if mode in MODES), None)


def _database_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, [folder / DATABASE, folder / DATABASE.name]), None)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
