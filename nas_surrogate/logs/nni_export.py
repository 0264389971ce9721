"""Reads the JSON and CSV files that ``nnictl experiment export`` writes."""

from __future__ import annotations

import ast
import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nas_surrogate.logs.nni_database import Job
from nas_surrogate.logs.nni_metrics import (
    CARGO_KEY,
    DEFAULT,
    cargo_of,
    decode,
    flatten,
    value_of,
)

_ID_COLUMN = "trialJobId"
_CURVE_COLUMN = "intermediate"
_JSON_PARAMETER = "parameter."
_NAS_SAMPLE = "sample."


def read_export(path: Path) -> tuple[list[Job], list[str]]:
    """The trials, all of which succeeded, and what the user should know about them."""
    rows = _rows(path)
    columns = dict.fromkeys(name for row in rows for name in row)
    if _ID_COLUMN not in columns:
        raise ValueError(
            f"{path} has no column {_ID_COLUMN!r}, so it is not from `nnictl experiment export`."
        )
    is_json = any(name.startswith(_JSON_PARAMETER) for name in columns)
    jobs: dict[str, Job] = {}
    notes = {
        "NNI leaves stopped and failed trials out of an export, so these are only the survivors. "
        "The experiment's folder has them all.": None
    }
    if n_unnamed := sum(_ID_COLUMN not in row for row in rows):
        notes[f"{n_unnamed} rows have no {_ID_COLUMN}, and are left out."] = None
    for row in (row for row in rows if _ID_COLUMN in row):
        name = str(row.pop(_ID_COLUMN))
        reports = _reports(row.pop(_CURVE_COLUMN, []), f"{path}, trial {name}")
        final = _json_final(row) if is_json else _csv_final(row, reports)
        if is_json:
            row = _under(_JSON_PARAMETER, row)
        elif isinstance(final, Mapping) and not reports and cargo_of(final) is None:
            notes[
                "A CSV export mixes a metric's further keys with the parameters, and they were "
                "read as parameters. Export JSON, or add --intermediate, to keep them apart."
            ] = None
        if isinstance(final, str):
            raise ValueError(f"{path}: the result of trial {name} is {final!r:.60}, not a number.")
        parameters = _under(_NAS_SAMPLE, row) if "__instance_type__" in row else row
        steps = dict(enumerate(_without_final(reports, final), 1))
        jobs[name] = Job(
            name=name, parameters=parameters, end="SUCCEEDED", reports=steps, final=final
        )
    if any(cargo_of(metric) is None for metric in map(_first_metric, jobs.values())):
        notes[
            "With trialConcurrency above 1, NNI may export a trial with the parameters of one "
            "that started beside it. Reading the experiment's folder corrects that."
        ] = None
    return list(jobs.values()), list(notes)


def _first_metric(job: Job) -> Any:
    return job.reports.get(1, job.final)


def _rows(path: Path) -> list[dict[str, Any]]:
    import pandas as pd  # Slow to import, and a database does not need it.

    from nas_surrogate.tables import MAX_BYTES, read_table

    limit = csv.field_size_limit(MAX_BYTES)  # A whole curve is one cell.
    try:
        table = read_table(path)
    finally:
        csv.field_size_limit(limit)
    own = (_ID_COLUMN, _CURVE_COLUMN, DEFAULT, CARGO_KEY, "reward", "value")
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


def _json_final(row: Mapping[str, Any]) -> Any:
    return decode(row["value"]) if "value" in row else _under("value.", row) or None


def _csv_final(row: dict[str, Any], reports: list[Any]) -> Any:
    """Take the final metric out of a row, in which a dict's keys stand among the parameters."""
    cells = {name: _literal(cell) for name, cell in row.items()}
    if "reward" in cells and DEFAULT not in cells:
        final = cells.pop("reward")
    else:
        keys = {DEFAULT, CARGO_KEY}
        if reports and isinstance(reports[-1], Mapping):
            keys.update(reports[-1])
        elif (cargo := cargo_of(cells)) is not None and cargo.parameters:
            keys.update(cells.keys() - cargo.parameters.keys())
        folded = set(map(_folded, keys))
        final = {name: cells.pop(name) for name in list(cells) if _folded(name) in folded}
    row.clear()
    row.update(flatten(cells))
    return final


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
