"""One log as a row per report of its target, whether a search or a table holds it."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Flags, Floats, Rows, Rowwise
from nas_surrogate.logs.columns import Diagnostics, find_feature_columns, find_value, unclear_value
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.nni_metrics import DEFAULT
from nas_surrogate.logs.table_log import TableLog
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import (
    LATENCY,
    MS_PER_UNIT,
    Direction,
    find_name,
    is_latency_name,
    listing,
    named_column,
    words_in_order,
)
from nas_surrogate.tables.columns import list_text, numeric_column

_OTHER_UNITS = {"cycles", "ticks", "clocks", "minutes", "mins", "hours", "frames", "fps"}
_NO_VALUE = "{} trials, for having no value at a known epoch"


@dataclass(kw_only=True, eq=False)
class LogRows(Rowwise):
    """A row per report, or per trial where there are no curves. Each step changes it in place.

    Attributes:
        columns: Every column but the target, by the user's names.
        settings: Those of them that are inputs unless the user names others, without the epoch.
        features: The model's features by LEMUR's names, as far as they are known.
        column: The target as the log calls it. ``target`` is its name in a result.
        values: The target, in ms if it is a latency.
        direction: The one that the source records, if any.
        epoch: Each row's ordinal, or NaN.
        epoch_column: The table's own column of epochs.
        model_column: The table's column that names the architecture.
        trial: A number that the rows of one trial share.
        diagnostics: What the user is told of those steps. All sources share it.
    """

    name: str
    columns: pd.DataFrame
    settings: Sequence[str]
    features: pd.DataFrame
    column: str
    target: str = ""
    values: Floats
    direction: Direction | None = None
    epoch: Floats
    epoch_column: str | None = None
    model_column: str | None = None
    is_final: Flags
    trial: Rows
    diagnostics: Diagnostics

    @property
    def is_latency(self) -> bool:
        """Whether the target is one."""
        return is_latency_name(self.column)

    @property
    def results(self) -> Floats:
        """The final values that are finite."""
        return self.values[self.is_final & np.isfinite(self.values)]

    def drop(self, is_dropped: Flags, why: str) -> None:
        """Lose some rows, and count them under their cause."""
        self.diagnostics.count(f"rows dropped {why}", is_dropped.sum())
        vars(self).update(vars(self.take(~is_dropped)))


def rows_of(log: TrialLog, choice: ColumnChoice, diagnostics: Diagnostics) -> LogRows:
    """The rows of a log that have a value of the target, or may have."""
    diagnostics.notes += log.notes
    diagnostics.warnings += log.warnings
    if isinstance(log, TableLog):
        data = _of_table(log, choice, diagnostics)
    else:
        data = _of_trials(log, choice, diagnostics)
    data.target = "result" if data.column == DEFAULT else data.column  # NNI's key says nothing.
    if data.is_latency:
        data.target, ms_per_unit = _in_ms(data.column)
        is_duration = isinstance(log, TableLog) and log.table.is_duration
        data.values = data.values * (MS_PER_UNIT["s"] if is_duration else ms_per_unit)
        if data.target != data.column:
            diagnostics.notes.append(f"{data.column} is converted to milliseconds.")
    return data


def link(first: Rows, second: Rows) -> Rows:
    """A number from 0 for each row, shared by rows that any chain of two numberings joins."""
    a, b = pd.factorize(first)[0], len(first) + pd.factorize(second)[0]
    graph = coo_array((np.ones(len(a), bool), (a, b)), shape=(2 * len(a),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][a], np.intp)


def _in_ms(column: str) -> tuple[str, float]:
    """A latency's name once it is in ms, and the ms in one of its units."""
    words = words_in_order(column)
    if unit := next((word for word in words if word in _OTHER_UNITS), None):
        raise ValueError(
            f"The latency {column!r} is in {unit}. Convert it to milliseconds, and name it "
            "latency_ms."
        )
    # Only the last word is a unit for certain: lat_pixel_s_1 is a phone.
    unit = words[-1] if words[-1] in MS_PER_UNIT and "ms" not in words else "ms"
    if unit == "ms":
        unit = next((word for word in words if len(word) > 1 and word in MS_PER_UNIT), "ms")
    plain = unicodedata.normalize("NFKC", column)
    stem = re.sub(rf"[\W_]*{unit}(?:[\W_]*$|[)\]]?(?=[\W_]))", "", plain, flags=re.IGNORECASE)
    return column if MS_PER_UNIT[unit] == 1 else f"{stem}_ms", MS_PER_UNIT[unit]


def _of_table(log: TableLog, choice: ColumnChoice, diagnostics: Diagnostics) -> LogRows:
    """A plain table's own rows, in the order of their trials."""
    table, epoch, is_kept = log.table, log.table.epoch, log.table.is_report
    diagnostics.count(f"rows dropped for having no finite {table.value}", (~is_kept).sum())
    step = table.step if np.isfinite(epoch).any() else None
    is_final = np.ones(len(epoch), bool)
    if step is not None:
        diagnostics.count(f"rows dropped for having no {step}", (np.isnan(epoch) & is_kept).sum())
        is_kept = ~np.isnan(epoch)
        is_final = epoch == pd.Series(epoch).groupby(table.trial).transform("max").to_numpy()
    if table.states is not None:
        diagnostics.counts.update(f"{state} trials" for state in table.states)
        states = table.states[table.trial]
        finals = ["complete", "pruned"] if is_latency_name(table.value) else ["complete"]
        is_final = is_final & np.isin(states, finals)
        if not table.has_curves:
            # The lone value of a trial that failed is more likely a placeholder than a report.
            is_usable = np.isin(states, [*finals, "pruned"] if step else finals)
            diagnostics.lost.update(map(_NO_VALUE.format, states[is_kept & ~is_usable]))
            is_kept = is_kept & is_usable
    elif table.has_curves and step is not None and np.ptp(last := epoch[is_final]) > 0:
        diagnostics.notes.append(
            f"Curves end between epochs {last.min():g} and {last.max():g}, and all count as "
            "complete. If some were stopped early, say so in a column named state."
        )
    if choice.value is None:
        diagnostics.notes.append(f"The target is {table.value}, going by its name.")
    rows, features = np.flatnonzero(is_kept), find_feature_columns(table.rows).items()
    if not pd.Index(pd.unique(table.trial)).is_monotonic_increasing:  # It was not sorted by time.
        rows = rows[np.argsort(table.trial[rows], kind="stable")]
    counts = {name: numeric_column(table.rows, column) for name, column in features}
    return LogRows(
        name=log.name,
        columns=table.rows,
        settings=table.settings,
        features=pd.DataFrame(counts, index=table.rows.index),
        column=table.value,
        values=table.values,
        epoch=epoch,
        epoch_column=step,
        model_column=table.model,
        is_final=is_final,
        trial=table.trial if table.ids is None else link(table.ids, table.trial),
        diagnostics=diagnostics,
    ).take(rows)


def _of_trials(log: TrialLog, choice: ColumnChoice, diagnostics: Diagnostics) -> LogRows:
    """A row per report where the curves show the target, and else a row per result."""
    if not log.trials:
        raise ValueError("There are no trials. Run the search first.")
    params, features, attrs, results = (
        _table([getattr(trial, part) for trial in log.trials])
        for part in ("params", "features", "attrs", "results")
    )
    results = results.reindex(columns=list(log.objectives))
    # Where names clash, the user's own comes before the one that we recorded.
    table = pd.concat([params, results, attrs, features], axis=1)
    table = table.loc[:, ~table.columns.duplicated()]
    column = _target(log, table, choice.value, diagnostics)
    if column == LATENCY and LATENCY not in {*results, *params, *attrs}:
        diagnostics.warnings.append(
            f"{LATENCY} is what the gate recorded, which may be a device profile's prediction. A "
            "formula fitted to it may only imitate that profile: record measured times instead."
        )
    values = numeric_column(results if column in results else table, column)
    # A parameter may be called "value" or "loss" too.
    if column not in params or column not in results:
        table = table.drop(columns=column)
    endings = [trial.state if trial.is_feasible else "infeasible" for trial in log.trials]
    diagnostics.counts.update(f"{ending} trials" for ending in endings)
    curves = [[trial.curve[step] for step in sorted(trial.curve)] for trial in log.trials]
    has_curves = column == next(iter(log.objectives), None) and not is_latency_name(column)
    finals = np.where(np.equal(endings, "complete"), values, np.nan)
    has_curves = has_curves and _curves_show(curves, finals, diagnostics)
    # A time that was noted down does not depend on how far the training got.
    is_timing = is_latency_name(column) and column not in log.objectives

    rows = []
    for trial, ending, curve, value in zip(log.trials, endings, curves, values, strict=True):
        own = [(float(epoch), report, False) for epoch, report in enumerate(curve, 1) if has_curves]
        if ending == "complete" or (is_timing and trial.state in ("complete", "pruned")):
            own[-1:] = [(len(own) or math.nan, value, True)]
        elif trial.state == "complete":
            diagnostics.lost["infeasible trials' final values, which may be made up"] += 1
        elif not own:
            diagnostics.lost[_NO_VALUE.format(ending)] += 1
        rows.append(own)
    owners = np.repeat(np.arange(len(rows)), [len(own) for own in rows])
    epoch, values, is_final = np.array([row for own in rows for row in own]).reshape(-1, 3).T

    model = features.drop(columns=LATENCY, errors="ignore")
    usable = [name for name in model.columns if name not in attrs and name not in results]
    settings = [n for n in dict.fromkeys([*params.columns, *usable]) if n in table]
    if choice.params is None:
        others = (n for n in table.columns if n not in settings and n not in choice.group)
        varied = [name for name in others if table[name].nunique() > 1]
        diagnostics.left_out("as neither parameters nor model features", varied)
    return LogRows(
        name=log.name,
        columns=table.take(owners).reset_index(drop=True),
        settings=settings,
        features=model.take(owners).reset_index(drop=True),
        column=column,
        values=values,
        direction=log.objectives.get(column) if log.is_direction_recorded else None,
        epoch=epoch,
        is_final=is_final.astype(bool),
        trial=owners,
        diagnostics=diagnostics,
    )


def _table(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [list_text(record.get(name)) for record in records]
        # Among words, None is a choice like any other.
        if any(isinstance(cell, str) for cell in cells):
            pairs = zip(cells, records, strict=True)
            cells = ["None" if cell is None and name in record else cell for cell, record in pairs]
        columns[name] = pd.Series(cells, dtype=object).infer_objects()
    return pd.DataFrame(columns, index=range(len(records)))


def _target(log: TrialLog, table: pd.DataFrame, given: str | None, diagnostics: Diagnostics) -> str:
    objectives = list(log.objectives)
    if given is not None:
        # An objective answers to its place too, whatever it is called.
        places = {f"values_{i}": name for i, name in enumerate(objectives)}
        places |= {f"{group}_{name}": name for name in objectives for group in ("value", "values")}
        places |= {"value": objectives[0]} if len(objectives) == 1 else {}
        place = None if given in table else find_name(places, given)
        return places[place] if place else named_column(table, "target", given)
    names, why = objectives or list(table.columns), f"out of {listing(objectives)}"
    complete = [trial for trial in log.trials if trial.state == "complete"]
    # NNI's metrics may be dicts without "default".
    if not any(t.results for t in complete) and (keys := [k for t in complete for k in t.attrs]):
        names, why = list(dict.fromkeys(keys)), "going by its name"
    elif len(objectives) == 1:
        return objectives[0]
    if (column := find_value(names)) is None:
        raise unclear_value(names, "target")
    diagnostics.notes.append(f"The target is {column}, {why}.")
    return column


def _curves_show(curves: Sequence[list[float]], final: Floats, diagnostics: Diagnostics) -> bool:
    """Whether the reports are the same quantity as the final values, as far as one can tell."""
    curves = [list(filter(is_number, curve)) for curve in curves]
    if not (known := [i for i in np.flatnonzero(np.isfinite(final)) if curves[i]]):
        return True
    curves, final = [curves[i] for i in known], final[known]
    ends = np.array([(curve[-1], max(curve), min(curve)) for curve in curves])
    is_equal = np.isclose(final[:, None], ends, rtol=1e-6, atol=0)
    if is_equal.any(axis=1).mean() <= 0.5:
        low, high = np.percentile(np.concatenate(curves), [10, 90])
        is_far = np.median(np.abs(final - ends[:, 0])) > 0.25 * (high - low)
        ranks = pd.DataFrame({"final": final, "last": ends[:, 0]}).rank()
        if is_far or (len(final) >= 10 and ranks.corr().to_numpy()[0, 1] < 0.3):
            diagnostics.warnings.append(
                f"The reports are not the same quantity as the results: one trial last reported "
                f"{ends[0, 0]:.4g} and ended with {final[0]:.4g}. Only final values are used."
            )
            return False
    if n_differing := int((~is_equal[:, 0]).sum()):
        diagnostics.notes.append(
            f"In {n_differing} trials the result is not the last report, and replaces it."
        )
    return True
