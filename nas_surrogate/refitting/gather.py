"""From a user's sources to the rows that a refit learns from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.checks import check_choice
from nas_surrogate._internal.columns import Rows
from nas_surrogate.decisions.history import for_surrogate
from nas_surrogate.decisions.options import Options
from nas_surrogate.decisions.sources import model_of
from nas_surrogate.logs.columns import Diagnostics
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.pooling import SOURCE, pool
from nas_surrogate.logs.reading import naming_errors, read_logs
from nas_surrogate.logs.rows import LogRows, link, rows_of
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.names import (
    DEVICE_NAMES,
    FAMILY_NAMES,
    TASK_NAMES,
    Direction,
    find_name,
    listing,
    named_column,
    words_of,
)
from nas_surrogate.refitting.inputs import (
    choose_inputs,
    context_of,
    drop_incomplete_rows,
    encode,
    is_usable,
    model_features,
    without_duplicates,
)
from nas_surrogate.refitting.observations import EPOCH, Labels, RefitRows
from nas_surrogate.surrogates.base import KeptTrial
from nas_surrogate.tables.columns import as_numbers, number_rows

_MAX_ROWS_OF_A_SEARCH = 200_000
# Each value's name counts towards the limit on texts in a surrogate's file.
_MAX_KEPT_VALUES, _N_OTHER_FIELDS = 20_000, 7


def gather(
    source: Any,
    *,
    target: str | None = None,
    features: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    family: str | None = None,
    direction: Direction | None = None,
    study: str | Sequence[str] | None = None,
) -> RefitRows:
    """Read trial logs and tables, without changing them. ``refit`` describes the arguments.

    Raises:
        ValueError: If a name is unknown, the target is unclear or unusable, the sources do not
            go together, or no row is left.

    Example:
        >>> rows = gather({"id": [7, 8, 9], "lr": [0.1, 0.2, 0.3], "loss": [0.9, 0.4, 0.6]})
        >>> list(rows.inputs), rows.target_name, rows.direction
        (['lr'], 'loss', 'minimize')
    """
    if direction is not None:
        check_choice("direction", direction, ("maximize", "minimize"))
    choice = ColumnChoice(
        value=None if target is None else str(target),
        params=None if features is None else _names(features),
        group=_names(group),
        value_option="target",
        params_option="features",
    )
    if choice.params == []:
        raise ValueError("features is empty. Name some columns, or leave it out to use all.")
    logs = read_logs(source, studies=_names(study), columns=choice)
    parts, diagnostics = [], Diagnostics()
    for log in logs:
        with naming_errors(log.origin, is_needed=len(logs) > 1):
            parts.append(rows_of(log, choice, diagnostics))
    data = pool(parts, choice.group, direction)
    _refuse_if_empty(data)
    groups = [named_column(data.columns, "group", name) for name in choice.group]
    has_no_group = data.columns[groups].isna().any(axis=1).to_numpy()
    data.drop(has_no_group, f"for having no {' or '.join(groups)}")
    if family is None:
        family = find_name(data.columns, *FAMILY_NAMES)
    else:
        family = named_column(data.columns, "family", family)

    names, has_epochs = choose_inputs(data, choice.params, groups, family)
    _refuse_if_empty(data)
    drop_incomplete_rows(data, names, [*groups, SOURCE] if len(parts) > 1 else groups)
    inputs, fills = encode(data, names)
    if features is None:
        inputs = without_duplicates(inputs, diagnostics)
    epoch_name, way = data.epoch_column or EPOCH, data.direction or "maximize"
    if has_epochs and np.ptp(data.epoch) > 0:
        own = None if data.epoch_column is None else as_numbers(data.columns[data.epoch_column])
        inputs[epoch_name] = data.epoch if own is None else own
    _warn_of_bias(data, groups)
    context, aliases = context_of(data)
    run = _runs(data, names)
    dropped = [f"Dropped {n:,} of the {what}." for what, n in diagnostics.lost.items()]
    are_searches = not data.is_latency and set(groups) <= {SOURCE}
    return RefitRows(
        inputs=inputs,
        context=context,
        aliases=aliases,
        target=data.values,
        target_name=data.target,
        direction=way,
        is_direction_guessed=data.direction is None,
        fills=fills,
        is_latency=data.is_latency,
        epoch=data.epoch if has_epochs else None,
        epoch_name=epoch_name,
        is_final=data.is_final,
        run=run,
        architecture=_architectures(data, run),
        group=_labels(data.columns[groups]) if groups else None,
        group_name=", ".join(groups) or None,
        family=None if family is None else _labels(data.columns[[family]]),
        sources=[log.origin for log in logs],
        searches=_searches(logs, parts, inputs, way) if are_searches else {},
        counts=dict(diagnostics.counts),
        notes=list(dict.fromkeys(dropped + diagnostics.notes)),
        warnings=list(dict.fromkeys(diagnostics.warnings)),
    )


def _searches(
    logs: Sequence[TrialLog], parts: Sequence[LogRows], inputs: Iterable[str], way: Direction
) -> dict[str, list[KeptTrial]]:
    """The trials that a search would learn from with these logs as history, the last log first.

    They keep only the parameters that the refit used.
    """
    searches, n_values = {}, 0
    used = {form for name in inputs for form in (name, name.partition("=")[0])}
    for log, part in reversed(list(zip(logs, parts, strict=True))):
        target = part.column
        if target != next(iter(log.objectives), None) or len(part.values) > _MAX_ROWS_OF_A_SEARCH:
            continue
        model = model_of(dataclasses.replace(log, objectives={target: way}), 1, Options())
        trials = for_surrogate(model.evidence())
        # Pooling gave each column its first source's spelling.
        names = {name for trial in trials for name in trial["params"]}
        kept = {name for name in names if name in used or find_name(used, name)}
        for trial in trials:
            trial["params"] = {name: x for name, x in trial["params"].items() if name in kept}
        n_values += sum(len(trial["params"]) + _N_OTHER_FIELDS for trial in trials)
        if trials and n_values <= _MAX_KEPT_VALUES:
            searches[log.name] = trials
    return searches


def _names(names: Any) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(dict.fromkeys(map(str, names)))


def _runs(data: LogRows, names: Sequence[str]) -> Rows:
    """Trials, with the repeats of one candidate joined."""
    others = (n for n in data.settings if n not in names and is_usable(data.columns[n]))
    columns = [*names, *others, *filter(None, [data.model_column])]
    candidates = data.columns[list(dict.fromkeys(columns))]
    return link(data.trial, number_rows(candidates) if columns else data.trial)


def _architectures(data: LogRows, run: Rows) -> Rows | None:
    columns = model_features(data)
    if data.model_column is not None and data.columns[data.model_column].nunique() > 1:
        models = data.columns[[data.model_column]]
    elif columns:
        models = data.features[columns]
    else:
        return None
    is_known = models.notna().any(axis=1).to_numpy()
    return link(run, np.where(is_known, number_rows(models), len(run) + run))


def _labels(table: pd.DataFrame) -> Labels:
    numbers = number_rows(table)
    firsts = table.take(np.unique(numbers, return_index=True)[1]).astype(object)
    rows = firsts.where(firsts.notna(), "unknown").itertuples(index=False)
    return np.array([", ".join(map(str, row)) for row in rows], object)[numbers]


def _refuse_if_empty(data: LogRows) -> None:
    """Raise a ``ValueError`` that says where the rows went, if none is left."""
    if not len(data.values):
        causes = "; ".join(f"{cause}: {n:,}" for cause, n in data.diagnostics.counts.items())
        raise ValueError(
            f"No row of {data.name} is left to learn {data.target} from ({causes}). Let "
            "more trials complete, or name other columns."
        )


def _warn_of_bias(data: LogRows, groups: Sequence[str]) -> None:
    """Warn of trials that did not survive, and of rows that are not comparable."""
    diagnostics = data.diagnostics
    lost = [f"{n:,} {s}" for s in ("pruned", "failed") if (n := diagnostics.counts[f"{s} trials"])]
    # A pruned trial's timing is as good as any, if it has one.
    has_gaps = bool(diagnostics.lost) or any("dropped" in key for key in diagnostics.counts)
    if lost and (not data.is_latency or has_gaps):
        diagnostics.warnings.append(
            f"Survivor bias: {' and '.join(lost)} trials have no final score. The formula learns "
            "final scores from the survivors alone, so it may be too hopeful about the others."
        )
    if groups:
        return
    for name in (*TASK_NAMES, *DEVICE_NAMES):
        column = find_name(data.columns, name)
        if column is not None and len(levels := data.columns[column].dropna().unique()) > 1:
            diagnostics.warnings.append(
                f"The column {column} has {listing(list(levels), 4)}, which are fitted as one. "
                f'Add group="{column}" (--group {column}) to tell them apart.'
            )
            return
    values = data.values
    n_fractions, n_percentages = (values <= 1).sum(), (values > 5).sum()
    is_split = min(n_fractions, n_percentages) > 0 and n_fractions + n_percentages == len(values)
    if is_split and words_of(data.target) & {"accuracy", "acc", "top1"} and values.any():
        diagnostics.warnings.append(
            f"{data.target} is at most 1 in {n_fractions:,} rows and over 5 in the rest. If "
            "fractions and percentages are mixed, convert one of them."
        )
