"""Several sources as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import doubts_on_direction
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.logs.typos import without_typos
from nas_surrogate.names import (
    MODEL_NAMES,
    TASK_NAMES,
    Direction,
    direction_of,
    find_name,
    is_metric_name,
    listing,
)
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.trial_table import RowDiagnostics, TrialTable, link
from nas_surrogate.tables.columns import number_rows

SOURCE = "source"


def choose_direction(
    parts: Sequence[TrialTable], given: Direction | None, diagnostics: RowDiagnostics
) -> Direction | None:
    """The given direction, or else the one that the sources record or the name tells, if any."""
    implied: dict[Direction, TrialTable] = {}
    for data in parts:
        by_name = "minimize" if data.target.is_latency else direction_of(data.target.name)
        if direction := data.direction or by_name:
            implied.setdefault(direction, data)
    sides = " but ".join(f"{s.name} {way}s {s.target.name}" for way, s in implied.items())
    if given is not None:
        if any(s.direction not in (None, given) for s in parts) or len(implied) > 1:
            diagnostics.warnings.append(f"The direction is {given}, as given, although {sides}.")
        return given
    if len(implied) > 1:
        raise ValueError(
            f"The sources have different directions: {sides}. Refit them apart, or name a "
            "quantity that they share with target= (--target)."
        )
    for data in parts:
        if data.direction is None:
            diagnostics.warnings += doubts_on_direction(data.target.name, data.values)
    if not implied:
        name, cure = parts[0].target.name, 'direction="maximize" or "minimize" (--direction)'
        if is_metric_name(name):
            raise ValueError(f"The name {name!r} does not tell whether more is better. Add {cure}.")
        diagnostics.notes.append(
            f"Nothing tells whether more {name} is better, so nothing is said of the good trials "
            f"or of ranges to search. For that, add {cure}."
        )
    return next(iter(implied), None)


def pool(
    parts: Sequence[TrialTable], choice: ColumnChoice, diagnostics: RowDiagnostics
) -> TrialTable:
    """The rows of all sources, with a column ``source``, and each trial once."""
    targets = listing([f"{data.target.name} in {data.name}" for data in parts])
    if len({data.target.is_latency for data in parts}) > 1:
        raise ValueError(
            f"A latency cannot be pooled with another quantity, but the targets are {targets}. "
            "Name one with target= (--target)."
        )
    if len(parts) == 1:
        return _with_source(parts[0]) if SOURCE in choice.group else parts[0]
    parts = [_spelled_like(data, parts[0]) for data in parts]
    if len({data.target.name for data in parts}) > 1:
        diagnostics.notes.append(f"These are taken as one quantity: {targets}.")
    _compare_levels(parts, bool(choice.group), diagnostics)
    parts = [_with_source(data) for data in parts]

    def joined(part: str) -> Any:
        return np.concatenate([getattr(data, part) for data in parts])

    origin = np.repeat(np.arange(len(parts)), [len(data.values) for data in parts])
    epoch_columns = {data.epoch_column for data in parts}
    table = pd.concat([data.columns for data in parts], ignore_index=True)
    table = without_typos(table, diagnostics)
    pooled = TrialTable(
        name=listing([data.name for data in parts]),
        columns=table,
        settings=list(dict.fromkeys(name for data in parts for name in data.settings)),
        features=pd.concat([data.features for data in parts], ignore_index=True),
        target=next((s.target for s in parts if s.target.name != "value"), parts[0].target),
        values=joined("values"),
        epoch=joined("epoch"),
        epoch_column=epoch_columns.pop() if len(epoch_columns) == 1 else None,
        model_column=next((s.model_column for s in parts if s.model_column), None),
        is_final=joined("is_final"),
        trial=number_rows(pd.DataFrame({"origin": origin, "trial": joined("trial")})),
    )
    shared = [n for n in pooled.settings if all(n in data.columns for data in parts)]
    shared += [c for n in (*TASK_NAMES, *MODEL_NAMES) if (c := find_name(table, n))]
    shared += [c for n in choice.group if n != SOURCE and (c := find_name(table, n))]
    return _without_twins(pooled, origin, list(dict.fromkeys(shared)), diagnostics)


def _with_source(data: TrialTable) -> TrialTable:
    if SOURCE in data.columns:
        return data
    return dataclasses.replace(data, columns=data.columns.assign(**{SOURCE: data.name}))


def _spelled_like(data: TrialTable, first: TrialTable) -> TrialTable:
    """So that ``LR`` in one file and ``lr`` in the next are one column."""
    spare = [name for name in map(str, first.columns) if name not in data.columns]
    unmatched = (name for name in map(str, data.columns) if name not in first.columns)
    names = {name: twin for name in unmatched if (twin := find_name(spare, name))}
    return dataclasses.replace(
        data,
        columns=data.columns.rename(columns=names),
        settings=[names.get(name, name) for name in data.settings],
        epoch_column=names.get(data.epoch_column or "", data.epoch_column),
        model_column=names.get(data.model_column or "", data.model_column),
    )


def _compare_levels(
    parts: Sequence[TrialTable], is_grouped: bool, diagnostics: RowDiagnostics
) -> None:
    # Final values, since one source may have curves and the next only their ends.
    finals = [(data, data.values[data.is_final & np.isfinite(data.values)]) for data in parts]
    finals = [(data, values) for data, values in finals if len(values)]
    if len(finals) < 2:
        return
    (low, lows), *_, (high, highs) = sorted(finals, key=lambda f: float(np.median(np.abs(f[1]))))
    small, large = np.median(np.abs(lows)), np.median(np.abs(highs))
    levels = f"typically {np.median(lows):.3g} in {low.name} and {np.median(highs):.3g} in "
    levels = f"{low.target.name} is {levels}{high.name}"
    is_apart = np.percentile(np.abs(lows), 90) < np.percentile(np.abs(highs), 10)
    is_percent = np.abs(lows).max() <= 1 and large > 5
    if is_apart and (is_percent or large > 30 * small) and not low.target.is_latency:
        if not is_grouped:
            raise ValueError(
                f"The sources are on different scales: {levels}. Convert one of them, or add "
                'group="source" (--group source) to standardize each by itself.'
            )
        diagnostics.warnings.append(f"The sources are on different scales: {levels}.")
    elif not is_grouped:
        within = sum(len(values) * values.var() for _, values in finals)
        everything = np.concatenate([values for _, values in finals])
        if within < 0.75 * len(everything) * everything.var():
            diagnostics.notes.append(
                f"The sources' levels differ a lot: {levels}. If they are different tasks or "
                'devices, add group="source" (--group source).'
            )


def _without_twins(
    data: TrialTable, origin: Rows, shared: list[str], diagnostics: RowDiagnostics
) -> TrialTable:
    """A study and its export hold the same trials, which must not sit in different folds."""
    if not shared or not len(origin):
        return data
    keys = pd.DataFrame({"value": _rounded(data.values), "is_final": data.is_final})
    for number, name in enumerate(shared):
        cells = data.columns[name]
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        keys[number] = _rounded(cells.to_numpy(float, na_value=np.nan)) if is_numeric else cells
    key = number_rows(keys)
    # The source that knows the epoch is the one to keep.
    rank = pd.Series(origin + np.isnan(data.epoch) * (origin.max() + 1))
    is_twin = (rank != rank.groupby(key).transform("min")).to_numpy()
    epoch = pd.Series(data.epoch)
    is_shared = pd.Series(origin).groupby(key).transform("nunique").to_numpy() > 1
    has_elder = pd.DataFrame({"key": key, "epoch": epoch}).duplicated().to_numpy()
    is_twin = is_twin & is_shared & (has_elder | epoch.isna().to_numpy())
    trial = link(data.trial, np.where(is_shared, key, len(key) + np.arange(len(key))))
    diagnostics.count("rows dropped for repeating another source", is_twin.sum())
    if is_twin.any() and any(key.endswith(" trials") for key in diagnostics.counts):
        diagnostics.notes.append("A trial that two sources share is in the counts of both.")
    return dataclasses.replace(data, trial=trial).take(~is_twin)


def _rounded(numbers: Floats) -> Floats:
    """To about five digits, since an export may have fewer than the original."""
    mantissa, exponent = np.frexp(numbers)
    return np.ldexp(np.round(mantissa * 2**16), exponent)
