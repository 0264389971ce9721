"""Which rows of a plain table make up one learning curve, and each row's place in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.identity import number_rows
from nas_surrogate.tables import find_column

_REPEAT_NAMES = ["seed", "fold", "repeat"]
_MIN_CANDIDATES = 8


def trial_ids(table: pd.DataFrame, column: str, places: Sequence[str]) -> Rows:
    """Trial numbers start again for each dataset or model in ``places``, and a row may lack one."""
    ids = number_rows(table[list(dict.fromkeys([column, *places]))])
    return np.where(table[column].isna(), len(table) + np.arange(len(table)), ids)


def find_curves(
    table: pd.DataFrame,
    settings: Sequence[str],
    places: Sequence[str],
    ids: Rows | None,
    steps: Floats,
) -> Rows:
    """A number for each curve, by its id if that has each step once, or else by its settings."""
    keys = table[[column for name in _REPEAT_NAMES if (column := find_column(table, name))]]
    keys = pd.DataFrame({"repeat": number_rows(keys), "place": number_rows(table[list(places)])})
    if ids is not None and pd.Series(ids).duplicated().any():
        keys["id"] = ids
        if keys.assign(step=steps).duplicated().mean() < 0.1:
            return number_rows(keys)
    # Where curves are written one after another, what was measured along them shows.
    starts = np.flatnonzero(np.diff(steps, prepend=np.inf) <= 0)
    if len(starts) and (steps[starts] == steps[0]).all():
        blocks = np.searchsorted(starts, np.arange(len(steps)), side="right")
        changing = changing_columns(table[list(settings)], blocks)
        settings = [name for name in settings if name not in changing]
    return number_rows(keys.assign(settings=number_rows(table[list(settings)])))


def changing_columns(settings: pd.DataFrame, curve: Rows) -> list[str]:
    """The columns that change along curves, provided that the others tell those curves apart.

    If they do not, these are not curves of one candidate each, or a schedule is all there is.
    """
    groups = settings.groupby(curve)
    is_changing = (groups.max(numeric_only=True) > groups.min(numeric_only=True)).astype(float)
    changing = [str(name) for name in is_changing if is_changing[name].mean() > 0.1]
    if not changing:
        return []
    n_candidates = number_rows(settings.drop(columns=changing)).max() + 1
    return changing if n_candidates >= max(2, min(_MIN_CANDIDATES, groups.ngroups / 2)) else []


def ordinals(steps: Floats, curve: Rows, column: str, *, is_epoch: bool) -> Floats:
    """Places from 1. An epoch keeps its number, since a table may hold only a few of them."""
    steps = np.where(np.isfinite(steps), steps, np.nan)
    if (steps < 0).any():
        raise ValueError(
            f"The column {column!r} has {np.nanmin(steps):g}, but epochs and steps start at 0 or "
            "1. Correct it, or rename the column if it is something else."
        )
    is_lone = len(np.unique(curve)) == len(curve)
    # Trainers that report several times in an epoch write fractions of one.
    if is_epoch and (is_lone or not (steps % 1 > 0).any()):
        return np.asarray(np.ceil(steps) + (steps == 0).any(), np.float64)
    return np.asarray(pd.Series(steps).groupby(curve).rank(method="dense"), np.float64)
