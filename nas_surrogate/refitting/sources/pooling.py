"""Several sources as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import (
    MODEL_NAMES,
    TASK_NAMES,
    Direction,
    direction_of,
    listing,
    names_table,
)
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.identity import link, number_rows
from nas_surrogate.refitting.sources.sheet import Remarks, Request, Sheet
from nas_surrogate.tables import find_column

SOURCE = "source"


def choose_direction(
    sheets: Sequence[Sheet], given: str | None, remarks: Remarks
) -> Direction | None:
    """The given direction, or else the one that the sources record or the name tells, if any."""
    told: dict[Direction, Sheet] = {}
    for sheet in sheets:
        by_name = "minimize" if sheet.target.is_latency else direction_of(sheet.target.name)
        if direction := sheet.direction or by_name:
            told.setdefault(direction, sheet)
    sides = " but ".join(f"{s.name} {direction}s {s.target.name}" for direction, s in told.items())
    if given is not None:
        if any(s.direction not in (None, given) for s in sheets) or len(told) > 1:
            remarks.warnings.append(f"The direction is {given}, as given, although {sides}.")
        return "maximize" if given == "maximize" else "minimize"
    if len(told) > 1:
        raise ValueError(
            f"The sources have different directions: {sides}. Refit them apart, or name a "
            "quantity that they share with target= (--target)."
        )
    if not told:
        remarks.notes.append(
            f"Nothing tells whether more {sheets[0].target.name} is better, so it is maximized. "
            'If it is a loss, add direction="minimize" (--direction minimize).'
        )
    return next(iter(told), None)


def pool(sheets: Sequence[Sheet], request: Request, remarks: Remarks) -> Sheet:
    """The rows of all sheets, with a column ``source``, and each trial once."""
    if len({sheet.target.is_latency for sheet in sheets}) > 1:
        targets = listing([f"{sheet.target.name} in {sheet.name}" for sheet in sheets])
        raise ValueError(
            f"A latency cannot be pooled with another quantity, but the targets are {targets}. "
            "Name one with target= (--target)."
        )
    if len(sheets) == 1:
        return _with_source(sheets[0]) if SOURCE in request.group else sheets[0]
    sheets = [_spelled_like(sheet, sheets[0]) for sheet in sheets]
    if len({sheet.target.name for sheet in sheets}) > 1:
        targets = listing([f"{sheet.target.name} in {sheet.name}" for sheet in sheets])
        remarks.notes.append(f"These are taken as one quantity: {targets}.")
    _compare_levels(sheets, bool(request.group), remarks)
    if any(SOURCE not in sheet.table for sheet in sheets):
        sheets = [_with_source(sheet) for sheet in sheets]

    def joined(part: str) -> Any:
        return np.concatenate([getattr(sheet, part) for sheet in sheets])

    origin = np.repeat(np.arange(len(sheets)), [len(sheet.values) for sheet in sheets])
    epoch_columns = {sheet.epoch_column for sheet in sheets}
    table = pd.concat([sheet.table for sheet in sheets], ignore_index=True)
    pooled = Sheet(
        name=listing([sheet.name for sheet in sheets]),
        table=table,
        settings=list(dict.fromkeys(name for sheet in sheets for name in sheet.settings)),
        has_declared_settings=all(sheet.has_declared_settings for sheet in sheets),
        features=pd.concat([sheet.features for sheet in sheets], ignore_index=True),
        target=next((s.target for s in sheets if s.target.name != "value"), sheets[0].target),
        values=joined("values"),
        epoch=joined("epoch"),
        epoch_column=epoch_columns.pop() if len(epoch_columns) == 1 else None,
        model_column=next((s.model_column for s in sheets if s.model_column), None),
        is_final=joined("is_final"),
        trial=number_rows(pd.DataFrame({"origin": origin, "trial": joined("trial")})),
    )
    shared = [n for n in pooled.settings if all(n in sheet.table for sheet in sheets)]
    shared += [c for n in (*TASK_NAMES, *MODEL_NAMES) if (c := find_column(table, n))]
    shared += [c for n in request.group if n != SOURCE and (c := find_column(table, n))]
    return _without_twins(pooled, origin, list(dict.fromkeys(shared)), remarks)


def _with_source(sheet: Sheet) -> Sheet:
    if SOURCE in sheet.table:
        return sheet
    return dataclasses.replace(sheet, table=sheet.table.assign(**{SOURCE: sheet.name}))


def _spelled_like(sheet: Sheet, first: Sheet) -> Sheet:
    """So that ``LR`` in one file and ``lr`` in the next are one column."""
    spare = names_table([name for name in first.table.columns if name not in sheet.table])
    names = {
        n: c for n in sheet.table.columns if n not in first.table and (c := find_column(spare, n))
    }
    return dataclasses.replace(
        sheet,
        table=sheet.table.rename(columns=names),
        settings=[names.get(name, name) for name in sheet.settings],
        epoch_column=names.get(sheet.epoch_column or "", sheet.epoch_column),
        model_column=names.get(sheet.model_column or "", sheet.model_column),
    )


def _compare_levels(sheets: Sequence[Sheet], is_grouped: bool, remarks: Remarks) -> None:
    # Final values, since one source may have curves and the next only their ends.
    finals = [
        (sheet, values)
        for sheet in sheets
        if len(values := sheet.values[sheet.is_final & np.isfinite(sheet.values)])
    ]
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
        remarks.warnings.append(f"The sources are on different scales: {levels}.")
    elif not is_grouped:
        within = sum(len(values) * values.var() for _, values in finals)
        everything = np.concatenate([values for _, values in finals])
        if within < 0.75 * len(everything) * everything.var():
            remarks.notes.append(
                f"The sources' levels differ a lot: {levels}. If they are different tasks or "
                'devices, add group="source" (--group source).'
            )


def _without_twins(sheet: Sheet, origin: Rows, shared: list[str], remarks: Remarks) -> Sheet:
    """A study and its export hold the same trials, which must not sit in different folds."""
    if not shared or not len(origin):
        return sheet
    keys = pd.DataFrame({"value": _rounded(sheet.values), "is_final": sheet.is_final})
    for number, name in enumerate(shared):
        cells = sheet.table[name]
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        keys[number] = _rounded(cells.to_numpy(float, na_value=np.nan)) if is_numeric else cells
    key = number_rows(keys)
    # The source that knows the epoch is the one to keep.
    rank = pd.Series(origin + np.isnan(sheet.epoch) * (origin.max() + 1))
    is_twin = (rank != rank.groupby(key).transform("min")).to_numpy()
    epoch = pd.Series(sheet.epoch)
    is_shared = pd.Series(origin).groupby(key).transform("nunique").to_numpy() > 1
    has_elder = pd.DataFrame({"key": key, "epoch": epoch}).duplicated().to_numpy()
    is_twin = is_twin & is_shared & (has_elder | epoch.isna().to_numpy())
    trial = link(sheet.trial, np.where(is_shared, key, len(key) + np.arange(len(key))))
    remarks.count("rows dropped for repeating another source", is_twin.sum())
    if is_twin.any() and any(key.endswith(" trials") for key in remarks.counts):
        remarks.notes.append("A trial that two sources share is in the counts of both.")
    return dataclasses.replace(sheet, trial=trial).take(~is_twin)


def _rounded(numbers: Floats) -> Floats:
    """To about five digits, since an export may have fewer than the original."""
    mantissa, exponent = np.frexp(numbers)
    return np.ldexp(np.round(mantissa * 2**16), exponent)
