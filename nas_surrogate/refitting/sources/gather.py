"""From a user's sources to the rows that a refit learns from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import named_column, names_table
from nas_surrogate.logs.reading import Opened, open_sources
from nas_surrogate.logs.trial import TrialLog
from nas_surrogate.refitting.observations import EPOCH, Labels, Observations, Rows
from nas_surrogate.refitting.sources import checks
from nas_surrogate.refitting.sources.column_kinds import SHAPE_NAMES
from nas_surrogate.refitting.sources.context import context_of
from nas_surrogate.refitting.sources.identity import link, number_rows
from nas_surrogate.refitting.sources.inputs import (
    as_numbers,
    complete_rows,
    encode,
    usable_columns,
    without_duplicates,
)
from nas_surrogate.refitting.sources.log_sheet import log_sheet
from nas_surrogate.refitting.sources.pooling import SOURCE, choose_direction, pool
from nas_surrogate.refitting.sources.sheet import Remarks, Request, Sheet
from nas_surrogate.refitting.sources.table_sheet import table_sheet
from nas_surrogate.tables import find_column


def gather(
    source: Any,
    *,
    target: str | None = None,
    features: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    family: str | None = None,
    direction: str | None = None,
    study: str | Sequence[str] | None = None,
) -> Observations:
    """Read trial logs and tables, without changing them.

    Args:
        source: One or a list of: an Optuna study, storage, database URL, SQLite file or journal
            file; an NNI experiment's folder, database or export; a CSV, Parquet, JSON or JSON
            Lines file; a DataFrame; a mapping of columns.
        target: A column, an objective, a user attribute or a metric's key. By default a log's
            objective, or the column with a usual name.
        features: The inputs. By default all that is known before training, and the epoch. If the
            epoch is not among them, only final values are read.
        group: The column of datasets or devices, or several. ``"source"`` tells sources apart.
        family: The column of families of architectures. By default ``family``.
        direction: ``"maximize"`` or ``"minimize"``. By default the log's, or what the name tells.
        study: The studies to read from a storage that holds several.

    Raises:
        ValueError: If a name is unknown, the target is unclear or unusable, the sources do not
            go together, or no row is left.

    Example:
        >>> rows = gather({"id": [7, 8, 9], "lr": [0.1, 0.2, 0.3], "loss": [0.9, 0.4, 0.6]})
        >>> list(rows.inputs), rows.target_name, rows.direction
        (['lr'], 'loss', 'minimize')
    """
    if direction not in (None, "maximize", "minimize"):
        raise ValueError(f"direction must be 'maximize' or 'minimize', but got {direction!r}.")
    request = Request(
        target=None if target is None else str(target),
        features=None if features is None else _names(features),
        group=_names(group),
        family=family,
    )
    if request.features == []:
        raise ValueError("features is empty. Name some columns, or leave it out to use all.")
    remarks = Remarks()
    opened = open_sources(source, _names(study))
    sheets = [_sheet(one, request, remarks, is_alone=len(opened) == 1) for one in opened]
    chosen_direction = choose_direction(sheets, direction, remarks)
    sheet = checks.with_usable_target(pool(sheets, request, remarks), remarks)
    sheet = _with_epochs(sheet, remarks)

    groups = [named_column(sheet.table, "group", name) for name in request.group]
    if groups:
        has_group = sheet.table[groups].notna().all(axis=1).to_numpy()
        remarks.count(f"rows dropped for having no {' or '.join(groups)}", (~has_group).sum())
        sheet = sheet.take(has_group)
    if family is None:
        family = find_column(sheet.table, "family", "model_family", "arch_family")
    else:
        family = named_column(sheet.table, "family", family)

    epoch_name = sheet.epoch_column or EPOCH
    has_epochs = bool(np.isfinite(sheet.epoch).any())
    if request.features is None:
        names = _default_inputs(sheet, groups, family, remarks)
        if has_epochs and epoch_name in names:
            remarks.left_out("for having the name of the reports' ordinal", [epoch_name])
    else:
        names = _given_inputs(sheet, request.features, epoch_name if has_epochs else None)
        if has_epochs and epoch_name not in names:
            sheet, has_epochs = _final_rows(sheet, epoch_name, remarks), False
    names = [name for name in names if not (has_epochs and name == epoch_name)]
    checks.refuse_if_empty(sheet, remarks)
    names = usable_columns(sheet.table, names, is_given=features is not None, remarks=remarks)
    parts = [*groups, *([SOURCE] if len(sheets) > 1 else [])]
    sheet = sheet.take(complete_rows(sheet.table, names, number_rows(sheet.table[parts]), remarks))

    inputs = encode(sheet.table, names, remarks)
    if features is None:
        inputs = without_duplicates(inputs, remarks)
        checks.warn_of_leaks(sheet, inputs, remarks)
    if has_epochs and np.ptp(sheet.epoch) > 0:
        own = None if sheet.epoch_column is None else as_numbers(sheet.table[sheet.epoch_column])
        inputs[epoch_name] = sheet.epoch if own is None else own
    checks.warn_of_bias(sheet, groups, remarks)
    context: dict[str, Floats] = context_of(sheet)
    if np.isfinite(sheet.epoch).all():
        context[EPOCH] = sheet.epoch
    run = _runs(sheet, names)
    return Observations(
        inputs=inputs,
        context=context,
        target=sheet.values,
        target_name=sheet.target.name,
        direction=chosen_direction or "maximize",
        is_direction_guessed=chosen_direction is None,
        fills=remarks.fills,
        is_latency=sheet.target.is_latency,
        epoch=sheet.epoch if has_epochs else None,
        epoch_name=epoch_name,
        is_final=sheet.is_final,
        run=run,
        architecture=_architectures(sheet, run),
        group=_labels(sheet.table[groups]) if groups else None,
        group_name=", ".join(groups) or None,
        family=None if family is None else _labels(sheet.table[[family]]),
        sources=[one.origin for one in opened],
        counts=dict(remarks.counts),
        notes=remarks.all_notes(),
        warnings=list(dict.fromkeys(remarks.warnings)),
    )


def _names(names: Any) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(dict.fromkeys(map(str, names)))


def _sheet(opened: Opened, request: Request, remarks: Remarks, *, is_alone: bool) -> Sheet:
    try:
        if isinstance(opened.content, TrialLog):
            sheet = log_sheet(opened.content, request, remarks)
        else:
            sheet = table_sheet(opened.content, opened.name, request, remarks)
    except ValueError as error:
        if is_alone:
            raise
        raise ValueError(f"{opened.origin}: {error}") from error
    if sheet.target.name != sheet.target.column:
        remarks.notes.append(f"{sheet.target.column} is converted to milliseconds.")
    return dataclasses.replace(sheet, name=opened.name)


def _with_epochs(sheet: Sheet, remarks: Remarks) -> Sheet:
    """Beside trials with curves, one that completed without a curve ran as long as they did."""
    is_unknown = np.isnan(sheet.epoch)
    if is_unknown.all() or not is_unknown.any():
        return sheet
    ends = pd.Series(sheet.epoch[sheet.is_final & ~is_unknown]).mode()
    if not len(ends):
        remarks.count("rows dropped since no complete trial has a curve", (~is_unknown).sum())
        return sheet.take(is_unknown)
    remarks.notes.append(
        f"{is_unknown.sum():,} final values have no curve, and count at epoch {ends.max():g}, "
        "where most complete trials end."
    )
    return dataclasses.replace(sheet, epoch=np.where(is_unknown, ends.max(), sheet.epoch))


def _default_inputs(
    sheet: Sheet, groups: list[str], family: str | None, remarks: Remarks
) -> list[str]:
    table = sheet.table
    names = [name for name in sheet.settings if name not in groups]
    # Without features, a choice among a few models is all that tells them apart.
    model = sheet.model_column
    if model is not None and model not in {*names, *groups} and not _model_features(sheet):
        names += [model] if as_numbers(table[model]) is None else []
    if family in names:
        names.remove(family)
    if groups:
        texts = [name for name in names if as_numbers(table[name]) is None]
        n_levels = table[texts].groupby(number_rows(table[groups])).nunique().max()
        aliases = [name for name in texts if n_levels[name] <= 1 < table[name].nunique()]
        remarks.left_out(f"for following from {' and '.join(groups)}", aliases)
        names = [name for name in names if name not in aliases]
    return names


def _given_inputs(sheet: Sheet, given: Sequence[str], epoch_name: str | None) -> list[str]:
    known = [*sheet.table, sheet.target.column, *([epoch_name] if epoch_name else [])]
    names = []
    for name in given:
        is_epoch = epoch_name is not None and name == EPOCH and name not in known
        names.append(
            str(epoch_name) if is_epoch else named_column(names_table(known), "features", name)
        )
    if sheet.target.column in names and sheet.target.column not in sheet.table:
        raise ValueError(f"{sheet.target.column!r} is the target. Leave it out of features.")
    return list(dict.fromkeys(names))


def _final_rows(sheet: Sheet, epoch_name: str, remarks: Remarks) -> Sheet:
    if n_earlier := int((~sheet.is_final).sum()):
        remarks.count("rows dropped for not being final", n_earlier)
        remarks.notes.append(
            f"Only final values are used, since {epoch_name} is not among the features. Add it to "
            "learn from whole curves and from pruned trials."
        )
    return sheet.take(sheet.is_final)


def _runs(sheet: Sheet, names: Sequence[str]) -> Rows:
    """Trials, with the repeats of one candidate joined."""
    others = [name for name in sheet.settings if name not in names]
    columns = [*names, *usable_columns(sheet.table, others, is_given=False, remarks=Remarks())]
    columns += [sheet.model_column] if sheet.model_column else []
    candidates = sheet.table[list(dict.fromkeys(columns))]
    return link(sheet.trial, number_rows(candidates)) if columns else link(sheet.trial)


def _model_features(sheet: Sheet) -> list[str]:
    features = sheet.features
    return [str(n) for n in features if n not in SHAPE_NAMES and features[n].nunique() > 1]


def _architectures(sheet: Sheet, run: Rows) -> Rows | None:
    columns = _model_features(sheet)
    if sheet.model_column is not None and sheet.table[sheet.model_column].nunique() > 1:
        models = sheet.table[[sheet.model_column]]
    elif columns:
        models = sheet.features[columns]
    else:
        return None
    is_known = models.notna().any(axis=1).to_numpy()
    return link(run, np.where(is_known, number_rows(models), len(run) + run))


def _labels(table: pd.DataFrame) -> Labels:
    numbers = number_rows(table)
    firsts = table.take(np.unique(numbers, return_index=True)[1]).astype(object)
    rows = firsts.where(firsts.notna(), "unknown").itertuples(index=False)
    return np.array([", ".join(map(str, row)) for row in rows], object)[numbers]
