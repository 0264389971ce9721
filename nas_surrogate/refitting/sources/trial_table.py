"""One log as a row per report of its target, before logs are pooled and inputs are chosen."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nas_surrogate._internal.checks import is_number
from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import Diagnostics, find_feature_columns, find_value, unclear_value
from nas_surrogate.logs.curve_table import CurveTable
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.nni_metrics import DEFAULT
from nas_surrogate.logs.table_log import TableLog
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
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
from nas_surrogate.refitting.observations import Flags, Rows, Rowwise
from nas_surrogate.tables.columns import list_text, numeric_column

_OTHER_UNITS = {"cycles", "ticks", "clocks", "minutes", "mins", "hours", "frames", "fps"}
_NO_VALUE = "{} trials, for having no value at a known epoch"


class Target(NamedTuple):
    """A column, its name in the result, and for a latency the ms in one of its units."""

    column: str
    name: str
    ms_per_unit: float | None = None

    @property
    def is_latency(self) -> bool:
        """Whether it is a latency."""
        return self.ms_per_unit is not None


@dataclass
class RowDiagnostics(Diagnostics):
    """With the counts of trials by state, and of dropped rows by cause.

    The trials that lose their value are in ``dropped``, and also among ``counts``.
    """

    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)

    def count_dropped_rows(self, why: str, is_dropped: Flags) -> None:
        """A count that stays at zero is not shown."""
        self.counts += Counter({f"rows dropped {why}": int(is_dropped.sum())})


@dataclass(kw_only=True, eq=False)
class TrialTable(Rowwise):
    """A row per report, or per trial where there are no curves. Each step changes it in place.

    Attributes:
        columns: Every column but the target, by the user's names.
        settings: Those of them that are inputs unless the user names others, without the epoch.
        features: The model's features by LEMUR's names, as far as they are known.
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
    target: Target
    values: Floats
    direction: Direction | None = None
    epoch: Floats
    epoch_column: str | None = None
    model_column: str | None = None
    is_final: Flags
    trial: Rows
    diagnostics: RowDiagnostics

    def drop(self, is_dropped: Flags, why: str) -> None:
        """Lose some rows, and count them under their cause."""
        self.diagnostics.count_dropped_rows(why, is_dropped)
        vars(self).update(vars(self.take(~is_dropped)))


def trial_table(log: TrialLog, choice: ColumnChoice, diagnostics: RowDiagnostics) -> TrialTable:
    """The rows of a log that have a value of the target, or may have."""
    diagnostics.notes += log.notes
    diagnostics.warnings += log.warnings
    if not isinstance(log, TableLog):
        data = _from_trials(log, choice, diagnostics)
    else:
        data = _from_table(log.table, log.name, diagnostics)
        if choice.value is None:
            diagnostics.notes.append(f"The target is {data.target.column}, going by its name.")
    if data.target.is_latency and data.target.name != data.target.column:
        diagnostics.notes.append(f"{data.target.column} is converted to milliseconds.")
    return data


def link(first: Rows, second: Rows) -> Rows:
    """A number from 0 for each row, shared by rows that any chain of two numberings joins."""
    a, b = pd.factorize(first)[0], len(first) + pd.factorize(second)[0]
    graph = coo_array((np.ones(len(a), bool), (a, b)), shape=(2 * len(a),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][a], np.intp)


def _describe_target(column: str, *, is_duration: bool = False) -> Target:
    """What a column's name says about its unit. Durations arrive in seconds.

    Raises:
        ValueError: If it is a latency in a unit that cannot be turned into ms.
    """
    if not is_latency_name(column):
        return Target(column, "result" if column == DEFAULT else column)  # NNI's key says nothing.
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
    scale = 1e3 if is_duration else MS_PER_UNIT[unit]
    if MS_PER_UNIT[unit] == 1:
        return Target(column, column, scale)
    plain = unicodedata.normalize("NFKC", column)
    stem = re.sub(rf"[\W_]*{unit}(?:[\W_]*$|[)\]]?(?=[\W_]))", "", plain, flags=re.IGNORECASE)
    return Target(column, f"{stem}_ms", scale)


# A plain table


def _from_table(curves: CurveTable, name: str, diagnostics: RowDiagnostics) -> TrialTable:
    long, epoch, is_kept = curves.long, curves.epoch, curves.is_report
    target = _describe_target(long.value, is_duration=long.rows[long.value].dtype.kind == "m")
    diagnostics.count_dropped_rows(f"for having no finite {target.name}", ~is_kept)
    step = long.step if np.isfinite(epoch).any() else None
    is_final = np.ones(len(epoch), bool)
    if step is not None:
        diagnostics.count_dropped_rows(f"for having no {step}", np.isnan(epoch) & is_kept)
        is_kept = ~np.isnan(epoch)
        is_final = epoch == pd.Series(epoch).groupby(curves.trial).transform("max").to_numpy()
    if curves.states is not None:
        diagnostics.counts.update(f"{state} trials" for state in curves.states)
        states = curves.states[curves.trial]
        finals = ["complete", "pruned"] if target.is_latency else ["complete"]
        is_final = is_final & np.isin(states, finals)
        if not curves.has_curves:
            # The lone value of a trial that failed is more likely a placeholder than a report.
            is_usable = np.isin(states, [*finals, "pruned"] if step else finals)
            diagnostics.dropped.update(map(_NO_VALUE.format, states[is_kept & ~is_usable]))
            is_kept = is_kept & is_usable
    elif curves.has_curves and step is not None and np.ptp(last := epoch[is_final]) > 0:
        diagnostics.notes.append(
            f"Curves end between epochs {last.min():g} and {last.max():g}, and all count as "
            "complete. If some were stopped early, say so in a column named state."
        )
    rows, table = np.flatnonzero(is_kept), long.rows.drop(columns=long.value)
    if not pd.Index(pd.unique(curves.trial)).is_monotonic_increasing:  # It was not sorted by time.
        rows = rows[np.argsort(curves.trial[rows], kind="stable")]
    features = {key: numeric_column(table, c) for key, c in find_feature_columns(table).items()}
    return TrialTable(
        name=name,
        columns=table,
        settings=curves.settings,
        features=pd.DataFrame(features, index=table.index),
        target=target,
        values=curves.values * (target.ms_per_unit or 1),
        epoch=epoch,
        epoch_column=step,
        model_column=curves.model,
        is_final=is_final,
        trial=curves.trial if curves.ids is None else link(curves.ids, curves.trial),
        diagnostics=diagnostics,
    ).take(rows)


# A study or an experiment


def _from_trials(log: TrialLog, choice: ColumnChoice, diagnostics: RowDiagnostics) -> TrialTable:
    """A row per report where the curves show the target, and else a row per result."""
    trials = log.trials
    if not trials:
        raise ValueError("There are no trials. Run the search first.")
    params, features, attrs, results = (
        _table([getattr(trial, part) for trial in trials])
        for part in ("params", "features", "attrs", "results")
    )
    results = results.reindex(columns=list(log.objectives))
    # Where names clash, the user's own comes before the one that we recorded.
    table = pd.concat([params, results, attrs, features], axis=1)
    table = table.loc[:, ~table.columns.duplicated()]
    target = _target(log, table, choice.value, diagnostics)
    if target.column == LATENCY and LATENCY not in {*results, *params, *attrs}:
        diagnostics.warnings.append(
            f"{LATENCY} is what the gate recorded, which may be a device profile's prediction. A "
            "formula fitted to it may only imitate that profile: record measured times instead."
        )
    values = numeric_column(results if target.column in results else table, target.column)
    values = values * (target.ms_per_unit or 1)
    # A parameter may be called "value" or "loss" too.
    if target.column not in params or target.column not in results:
        table = table.drop(columns=target.column)
    has_curves = target.column == next(iter(log.objectives), None) and not target.is_latency
    has_curves = has_curves and _curves_show(trials, values, target.name, diagnostics)
    # A time that was noted down does not depend on how far the training got.
    is_timing = target.is_latency and target.column not in log.objectives

    rows = []
    for trial, value in zip(trials, values.tolist(), strict=True):
        heading = trial.state if trial.is_feasible else "infeasible"  # Each is counted once.
        diagnostics.counts[f"{heading} trials"] += 1
        reports = [trial.curve[step] for step in sorted(trial.curve)] if has_curves else []
        own = [(float(epoch), report, False) for epoch, report in enumerate(reports, 1)]
        if heading == "complete" or (is_timing and trial.state in ("complete", "pruned")):
            own[-1:] = [(len(own) or math.nan, value, True)]
        elif trial.state == "complete":
            diagnostics.dropped["infeasible trials' final values, which may be made up"] += 1
        elif not own:
            diagnostics.dropped[_NO_VALUE.format(heading)] += 1
        rows.append(own)
    owners = np.repeat(np.arange(len(trials)), [len(own) for own in rows])
    epoch, values, is_final = np.array([row for own in rows for row in own]).reshape(-1, 3).T

    model = features.drop(columns=LATENCY, errors="ignore")
    usable = [name for name in model.columns if name not in attrs and name not in results]
    settings = [n for n in dict.fromkeys([*params.columns, *usable]) if n in table]
    if choice.params is None:
        others = [n for n in table.columns if n not in settings]
        others = [n for n in others if n not in choice.group and table[n].nunique() > 1]
        diagnostics.left_out("as neither parameters nor model features", others)
    return TrialTable(
        name=log.name,
        columns=table.take(owners).reset_index(drop=True),
        settings=settings,
        features=model.take(owners).reset_index(drop=True),
        target=target,
        values=values,
        direction=log.objectives.get(target.column) if log.is_direction_recorded else None,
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


def _target(
    log: TrialLog, table: pd.DataFrame, given: str | None, diagnostics: RowDiagnostics
) -> Target:
    objectives = list(log.objectives)
    complete = [trial for trial in log.trials if trial.state == "complete"]
    has_results = any(trial.results for trial in complete)
    # An objective answers to its place too, whatever it is called.
    places = {f"values_{i}": name for i, name in enumerate(objectives)}
    places |= {f"{group}_{name}": name for name in objectives for group in ("value", "values")}
    if len(objectives) == 1:
        places["value"] = objectives[0]
    if given is not None:
        place = None if given in table else find_name(places, given)
        return _describe_target(places[place] if place else named_column(table, "target", given))
    names, why = objectives or list(table.columns), f"out of {listing(objectives)}"
    # NNI's metrics may be dicts without "default".
    if not has_results and (keys := [key for trial in complete for key in trial.attrs]):
        names, why = list(dict.fromkeys(keys)), "going by its name"
    elif len(objectives) == 1:
        return _describe_target(objectives[0])
    if (column := find_value(names)) is None:
        raise unclear_value(names, "target")
    diagnostics.notes.append(f"The target is {column}, {why}.")
    return _describe_target(column)


def _curves_show(
    trials: Sequence[LoggedTrial], values: Floats, name: str, diagnostics: RowDiagnostics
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
            diagnostics.warnings.append(
                f"The reports are not the same quantity as {name}: one trial last reported "
                f"{ends[0, 0]:.4g} and ended with {final[0]:.4g}. Only final values are used."
            )
            return False
    if n_differing := int((~is_equal[:, 0]).sum()):
        diagnostics.notes.append(
            f"In {n_differing} trials the final {name} is not the last report, and replaces it."
        )
    return True
