"""The rows of several logs as one table: in one direction, on one scale, with each trial once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.logs.columns import doubts_on_direction
from nas_surrogate.logs.endings import describe_penalties, find_penalties
from nas_surrogate.logs.rows import LogRows, link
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
from nas_surrogate.tables.columns import number_rows

SOURCE = "source"


def pool(parts: Sequence[LogRows], group: Sequence[str], direction: Direction | None) -> LogRows:
    """The usable rows of all sources, with each trial once and their common direction.

    Raises:
        ValueError: If the sources do not go together, or most latencies are not positive.
    """
    direction = _common_direction(parts, direction)
    data = _joined([_without_penalties(part, direction) for part in parts], group)
    data.direction = direction
    _drop_unusable_targets(data)
    _fill_epochs(data)
    return data


def _common_direction(parts: Sequence[LogRows], given: Direction | None) -> Direction | None:
    """The given direction, or else the one that the sources record or the name tells, if any."""
    implied: dict[Direction, LogRows] = {}
    diagnostics = parts[0].diagnostics
    for data in parts:
        by_name = "minimize" if data.is_latency else direction_of(data.target)
        if direction := data.direction or by_name:
            implied.setdefault(direction, data)
    sides = " but ".join(f"{s.name} {way}s {s.target}" for way, s in implied.items())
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
            diagnostics.warnings += doubts_on_direction(data.target, data.values)
    if not implied:
        name, cure = parts[0].target, 'direction="maximize" or "minimize" (--direction)'
        if is_metric_name(name):
            raise ValueError(f"The name {name!r} does not tell whether more is better. Add {cure}.")
        diagnostics.notes.append(
            f"Nothing tells whether more {name} is better, so nothing is said of the good trials "
            f"or of ranges to search. For that, add {cure}."
        )
    return next(iter(implied), None)


def _without_penalties(data: LogRows, direction: Direction | None) -> LogRows:
    """The trials that returned one count as failed. What is not finite is dropped later."""
    if penalties := find_penalties(data.results, direction, data.values[~data.is_final]):
        data.diagnostics.notes.append(describe_penalties(data.target, data.results, penalties))
        data.diagnostics.count("failed trials", n_failed := np.isin(data.results, penalties).sum())
        data.diagnostics.count("complete trials", -n_failed)
    return data.take(~np.isin(data.values, penalties))


def _joined(parts: Sequence[LogRows], group: Sequence[str]) -> LogRows:
    """With a column ``source``, if there are several or the group names it."""
    first, targets = parts[0], listing([f"{data.target} in {data.name}" for data in parts])
    if len({data.is_latency for data in parts}) > 1:
        raise ValueError(
            f"A latency cannot be pooled with another quantity, but the targets are {targets}. "
            "Name one with target= (--target)."
        )
    for data in parts:
        _spell_like(data, first)
        if SOURCE not in data.columns and (len(parts) > 1 or SOURCE in group):
            data.columns = data.columns.assign(**{SOURCE: data.name})
    if len(parts) == 1:
        return first
    if len({data.target for data in parts}) > 1:
        first.diagnostics.notes.append(f"These are taken as one quantity: {targets}.")
    _compare_levels(parts, is_grouped=bool(group))

    table = pd.concat([data.columns for data in parts], ignore_index=True)
    origin = np.repeat(np.arange(len(parts)), [len(data.values) for data in parts])
    trial = np.concatenate([data.trial for data in parts])
    named = next((data for data in parts if data.target != "value"), first)
    pooled = replace(
        first,
        name=listing([data.name for data in parts]),
        columns=without_typos(table, first.diagnostics),
        settings=list(dict.fromkeys(name for data in parts for name in data.settings)),
        features=pd.concat([data.features for data in parts], ignore_index=True),
        column=named.column,
        target=named.target,
        epoch_column=first.epoch_column if len({s.epoch_column for s in parts}) == 1 else None,
        model_column=next((s.model_column for s in parts if s.model_column), None),
        values=np.concatenate([data.values for data in parts]),
        epoch=np.concatenate([data.epoch for data in parts]),
        is_final=np.concatenate([data.is_final for data in parts]),
        trial=number_rows(pd.DataFrame({"origin": origin, "trial": trial})),
    )
    shared = [n for n in pooled.settings if all(n in data.columns for data in parts)]
    places = (*TASK_NAMES, *MODEL_NAMES, *(name for name in group if name != SOURCE))
    shared += [column for name in places if (column := find_name(table, name))]
    if shared and len(origin):
        _drop_twins(pooled, origin, shared)
    return pooled


def _spell_like(data: LogRows, first: LogRows) -> None:
    """So that ``LR`` in one file and ``lr`` in the next are one column."""
    spare = [name for name in map(str, first.columns) if name not in data.columns]
    unmatched = (name for name in map(str, data.columns) if name not in first.columns)
    names = {name: twin for name in unmatched if (twin := find_name(spare, name))}
    data.columns = data.columns.rename(columns=names)
    data.settings = [names.get(name, name) for name in data.settings]
    data.epoch_column = names.get(data.epoch_column or "", data.epoch_column)
    data.model_column = names.get(data.model_column or "", data.model_column)


def _compare_levels(parts: Sequence[LogRows], *, is_grouped: bool) -> None:
    # Final values, since one source may have curves and the next only their ends.
    finals = [(data, data.results) for data in parts if len(data.results)]
    if len(finals) < 2:
        return
    (low, lows), *_, (high, highs) = sorted(finals, key=lambda f: float(np.median(np.abs(f[1]))))
    small, large = np.median(np.abs(lows)), np.median(np.abs(highs))
    levels = f"typically {np.median(lows):.3g} in {low.name} and {np.median(highs):.3g} in "
    levels = f"{low.target} is {levels}{high.name}"
    is_apart = np.percentile(np.abs(lows), 90) < np.percentile(np.abs(highs), 10)
    is_percent = np.abs(lows).max() <= 1 and large > 5
    if is_apart and (is_percent or large > 30 * small) and not low.is_latency:
        if not is_grouped:
            raise ValueError(
                f"The sources are on different scales: {levels}. Convert one of them, or add "
                'group="source" (--group source) to standardize each by itself.'
            )
        low.diagnostics.warnings.append(f"The sources are on different scales: {levels}.")
    elif not is_grouped:
        within = sum(len(values) * values.var() for _, values in finals)
        everything = np.concatenate([values for _, values in finals])
        if within < 0.75 * len(everything) * everything.var():
            low.diagnostics.notes.append(
                f"The sources' levels differ a lot: {levels}. If they are different tasks or "
                'devices, add group="source" (--group source).'
            )


def _drop_twins(data: LogRows, origin: Rows, shared: list[str]) -> None:
    """A study and its export hold the same trials, which must not sit in different folds."""
    keys = pd.DataFrame({"value": _rounded(data.values), "is_final": data.is_final})
    for number, name in enumerate(shared):
        cells = data.columns[name]
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        keys[number] = _rounded(cells.to_numpy(float, na_value=np.nan)) if is_numeric else cells
    key, has_no_epoch = number_rows(keys), np.isnan(data.epoch)
    # The source that knows the epoch is the one to keep.
    rank = pd.Series(origin + has_no_epoch * (origin.max() + 1))
    is_later = (rank != rank.groupby(key).transform("min")).to_numpy()
    is_shared = pd.Series(origin).groupby(key).transform("nunique").to_numpy() > 1
    has_elder = pd.DataFrame({"key": key, "epoch": data.epoch}).duplicated().to_numpy()
    is_twin = is_later & is_shared & (has_elder | has_no_epoch)
    data.trial = link(data.trial, np.where(is_shared, key, len(key) + np.arange(len(key))))
    data.drop(is_twin, "for repeating another source")
    if is_twin.any() and any(key.endswith(" trials") for key in data.diagnostics.counts):
        data.diagnostics.notes.append("A trial that two sources share is in the counts of both.")


def _rounded(numbers: Floats) -> Floats:
    """To about five digits, since an export may have fewer than the original."""
    mantissa, exponent = np.frexp(numbers)
    return np.ldexp(np.round(mantissa * 2**16), exponent)


def _drop_unusable_targets(data: LogRows) -> None:
    """Keep the rows whose target is finite, and positive if it is a latency."""
    name, n_rows = data.target, len(data.values)
    data.drop(~np.isfinite(data.values), f"for having no finite {name}")
    if data.is_latency and (bad := data.values[data.values <= 0]).size:
        problem = f"{name} is not positive in {bad.size:,} of {n_rows:,} rows"
        if bad.size > len(data.values) / 2:
            raise ValueError(
                f"A latency must be a positive time, but {problem}, such as {bad[0]:g}. Correct "
                "it, or rename the column if it holds something else."
            )
        data.drop(data.values <= 0, f"for having no positive {name}")
        data.diagnostics.warnings.append(f"{problem}, which are dropped.")


def _fill_epochs(data: LogRows) -> None:
    """Beside trials with curves, one that completed without a curve ran as long as they did."""
    is_unknown = np.isnan(data.epoch)
    if is_unknown.all() or not is_unknown.any():
        return
    if len(ends := pd.Series(data.epoch[data.is_final & ~is_unknown]).mode()):
        data.epoch = np.where(is_unknown, ends.max(), data.epoch)
        data.diagnostics.notes.append(
            f"{is_unknown.sum():,} final values have no curve, and count at epoch {ends.max():g}, "
            "where most complete trials end."
        )
    else:
        data.drop(~is_unknown, "since no complete trial has a curve")
