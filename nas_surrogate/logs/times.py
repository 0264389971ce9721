"""When a table's trials ran, and for how long. Its rows may be in any order."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.names import START_NAMES, find_name, is_metric_name
from nas_surrogate.tables.columns import as_numbers

_NUMBER_NAMES = ["number", "trial", "trial_number", "trial_id"]
# These may have been given after sorting.
_LABEL_NAMES = ["run", "run_id", "run_name", "name", "Unnamed: 0", "index"]
_MIN_SORTED = 4


class TrialOrder(NamedTuple):
    """The rows from first to last, whether that is their order in time, and each one's start."""

    rows: NDArray[np.intp]
    is_known: bool
    started: Floats


def order_in_time(table: pd.DataFrame, scores: pd.DataFrame) -> TrialOrder:
    """By the trials' numbers, or else their times, or else as they stand. Each has one row."""
    column = find_name(table, *START_NAMES)
    started = np.full(len(table), np.nan) if column is None else _moments(table[column])
    if (rows := _by_number(table, _NUMBER_NAMES)) is not None:
        return TrialOrder(rows, True, started)
    rows = np.arange(len(table))
    if (times := pd.Series(started).ffill().bfill()).nunique() > 1:
        # Trials of one day or second stand in the same direction as the rest.
        ties = -rows if times.is_monotonic_decreasing else rows
        return TrialOrder(np.lexsort((ties, times)), True, started)
    rows = rows if (labelled := _by_number(table, _LABEL_NAMES)) is None else labelled
    others = (cells for name, cells in table.items() if is_metric_name(str(name)))
    columns = (as_numbers(cells) for cells in (*others, *(scores[name] for name in scores)))
    return TrialOrder(rows, not any(_is_sorted(x[rows]) for x in columns if x is not None), started)


def as_seconds(cells: pd.Series[Any]) -> Floats | None:
    """A column of numbers, or of durations such as MLflow's ``1.5min`` and ``0:01:30``."""
    if (numbers := as_numbers(cells)) is not None:
        return numbers
    if pd.to_numeric(cells, errors="coerce").notna().any():  # pandas would take nanoseconds.
        return None
    with warnings.catch_warnings(action="ignore"):
        durations = pd.to_timedelta(cells, errors="coerce")
    return as_numbers(durations) if durations.count() > cells.count() / 2 else None


def _by_number(table: pd.DataFrame, names: list[str]) -> NDArray[np.intp] | None:
    """The order of the first column that counts the trials, as ``7`` and ``trial_007`` do."""
    for column in filter(None, (find_name(table, name) for name in names)):
        numbers = table[column].astype(str).str.extract(r"(\d+)(?:\.0)?$")[0].astype(float)
        if numbers.nunique() == len(numbers) and np.ptp(numbers.to_numpy()) < 10 * len(numbers):
            return np.argsort(numbers.to_numpy())
    return None


def _moments(cells: pd.Series[Any]) -> Floats:
    """In seconds since the Unix epoch. All are NaN unless most can be read."""
    unknown = np.full(len(cells), np.nan)
    if (numbers := as_numbers(cells)) is not None:
        latest = np.nanmax(numbers, initial=0)
        if 3e4 < latest < 7e4:  # A spreadsheet counts days, and 1970 began on its 25,569th.
            return (numbers - 25_569) * 86_400
        # Seconds, or their thousandths, millionths and so on.
        return numbers / 1000 ** (np.log10(latest / 1e8) // 3) if latest > 1e8 else unknown
    readings: list[pd.Series[float]] = []
    for options in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}):
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(cells, errors="coerce", utc=True, **options)
        if times.count() > cells.count() / 2:
            readings.append((times - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
            if "format" in options:
                break
    # Of 01/02 and 02/01, the reading that suits more cells, or makes days of a search, not months.
    best = min(readings, key=lambda x: (-x.count(), x.max() - x.min()), default=unknown)
    return np.asarray(best, np.float64)


def _is_sorted(values: Floats) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return bool(abs(np.sign(steps).sum()) == np.count_nonzero(steps) >= _MIN_SORTED)
