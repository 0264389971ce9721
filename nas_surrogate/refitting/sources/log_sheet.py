"""The rows of a trial log."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import listing, names_table
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import LATENCY
from nas_surrogate.refitting.sources.sheet import Remarks, Request, Sheet
from nas_surrogate.refitting.sources.target import Target, choose_target, describe_target
from nas_surrogate.tables import find_column, numeric_column
from nas_surrogate.tables.columns import list_text

# A row's epoch, its value and whether it is final.
_Row = tuple[float, float, bool]


def log_sheet(log: TrialLog, request: Request, remarks: Remarks) -> Sheet:
    """A row per report where the curves show the target, and else a row per result."""
    trials = log.trials
    if not trials:
        raise ValueError("There are no trials. Run the search first.")
    remarks.notes += log.notes
    remarks.warnings += log.warnings
    params, features, attrs, results = (
        _table([getattr(trial, part) for trial in trials])
        for part in ("params", "features", "attrs", "results")
    )
    results = results.reindex(columns=list(log.objectives))
    # Where names clash, the user's own comes before the one that we recorded.
    table = pd.concat([params, results, attrs, features], axis=1)
    table = table.loc[:, ~table.columns.duplicated()]
    target = _target(log, table, request.target, remarks)
    if target.column == LATENCY and LATENCY not in {*results, *params, *attrs}:
        remarks.warnings.append(
            f"{LATENCY} is what the gate recorded, which may be a device profile's prediction. A "
            "formula fitted to it may only imitate that profile: record measured times instead."
        )
    values = numeric_column(results if target.column in results else table, target.column)
    values = values * (target.ms_per_unit or 1)
    # A parameter may be called "value" or "loss" too.
    if target.column not in params or target.column not in results:
        table = table.drop(columns=target.column)
    has_curves = target.column == next(iter(log.objectives), None) and not target.is_latency
    has_curves = has_curves and _curves_show(trials, values, target.name, remarks)
    # A time that was noted down does not depend on how far the training got.
    is_timing = target.is_latency and target.column not in log.objectives

    rows = []
    for trial, value in zip(trials, values.tolist(), strict=True):
        remarks.count(f"{_heading(trial)} trials", 1)
        if is_timing and trial.state in ("complete", "pruned"):
            rows.append([(math.nan, value, True)])
        else:
            rows.append(_rows(trial, value, has_curves, remarks))
    owners = np.repeat(np.arange(len(trials)), [len(own) for own in rows])
    epoch, values, is_final = np.array([row for own in rows for row in own]).reshape(-1, 3).T

    model = features.drop(columns=LATENCY, errors="ignore")
    usable = [name for name in model.columns if name not in attrs and name not in results]
    settings = [n for n in dict.fromkeys([*params.columns, *usable]) if n in table]
    if request.features is None:
        others = [n for n in table.columns if n not in settings]
        others = [n for n in others if n not in request.group and table[n].nunique() > 1]
        remarks.left_out("as neither parameters nor model features", others)
    return Sheet(
        name=log.name,
        table=table.take(owners).reset_index(drop=True),
        settings=settings,
        has_declared_settings=True,
        features=model.take(owners).reset_index(drop=True),
        target=target,
        values=values,
        direction=log.objectives.get(target.column),
        epoch=epoch,
        is_final=is_final.astype(bool),
        trial=owners,
    )


def _table(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [list_text(record.get(name)) for record in records]
        # Among words, None is a choice like any other.
        if any(isinstance(cell, str) for cell in cells):
            cells = [
                str(c) if name in r and c is None else c
                for c, r in zip(cells, records, strict=True)
            ]
        columns[name] = pd.Series(cells, dtype=object).infer_objects()
    return pd.DataFrame(columns, index=range(len(records)))


def _target(log: TrialLog, table: pd.DataFrame, given: str | None, remarks: Remarks) -> Target:
    objectives = list(log.objectives)
    complete = [trial for trial in log.trials if trial.state == "complete"]
    has_results = any(trial.results for trial in complete)
    # An objective answers to its place too, whatever it is called.
    places = {f"values_{i}": name for i, name in enumerate(objectives)}
    places |= {f"{group}_{name}": name for name in objectives for group in ("value", "values")}
    if len(objectives) == 1:
        places["value"] = objectives[0]
    if given is None and not has_results and any(trial.attrs for trial in complete):
        # NNI's metrics may be dicts without "default".
        column = choose_target(list(dict.fromkeys(k for t in complete for k in t.attrs)), None)
        remarks.notes.append(f"The target is {column}, going by its name.")
    elif given is None and len(objectives) == 1:
        column = objectives[0]
    elif given is None:
        column = choose_target(objectives or list(table.columns), None)
        remarks.notes.append(f"The target is {column}, out of {listing(objectives)}.")
    elif given not in table and (place := find_column(names_table(list(places)), given)):
        column = places[place]
    else:
        column = choose_target(list(table.columns), given)
    return describe_target(column)


def _heading(trial: LoggedTrial) -> str:
    """The one count that a trial belongs to."""
    return trial.state if trial.is_feasible else "infeasible"


def _rows(trial: LoggedTrial, value: float, has_curves: bool, remarks: Remarks) -> list[_Row]:
    reports = [trial.curve[step] for step in sorted(trial.curve)] if has_curves else []
    rows = [(float(epoch), report, False) for epoch, report in enumerate(reports, 1)]
    if trial.state != "complete":
        remarks.drop_without_value(_heading(trial), not rows)
        return rows
    if not trial.is_feasible:
        remarks.drop_trials("the infeasible trials' final values, which may be made up", 1)
        return rows
    return [*rows[:-1], (len(rows) or math.nan, value, True)]


def _curves_show(
    trials: Sequence[LoggedTrial], values: Floats, name: str, remarks: Remarks
) -> bool:
    """Whether the reports are the same quantity as the final values, as far as one can tell."""
    pairs = [
        (value, curve)
        for trial, value in zip(trials, values, strict=True)
        if trial.state == "complete" and trial.is_feasible and math.isfinite(value)
        if (curve := [trial.curve[s] for s in sorted(trial.curve) if is_number(trial.curve[s])])
    ]
    if not pairs:
        return True
    final = np.array([value for value, _ in pairs])
    ends = np.array([(curve[-1], max(curve), min(curve)) for _, curve in pairs])
    is_equal = np.isclose(final[:, None], ends, rtol=1e-6, atol=0)
    if is_equal.any(axis=1).mean() <= 0.5:
        reports = np.concatenate([curve for _, curve in pairs])
        low, high = np.percentile(reports, [10, 90])
        is_far = np.median(np.abs(final - ends[:, 0])) > 0.25 * (high - low)
        ranks = pd.DataFrame({"final": final, "last": ends[:, 0]}).rank()
        if is_far or (len(pairs) >= 10 and ranks.corr().to_numpy()[0, 1] < 0.3):
            remarks.warnings.append(
                f"The reports are not the same quantity as {name}: one trial last reported "
                f"{ends[0, 0]:.4g} and ended with {final[0]:.4g}. Only final values are used."
            )
            return False
    if n_differing := int((~is_equal[:, 0]).sum()):
        remarks.notes.append(
            f"In {n_differing} trials the final {name} is not the last report, and replaces it."
        )
    return True
