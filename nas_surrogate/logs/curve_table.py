"""A plain table's rows as curves: which rows are one trial, its settings, and how it ended."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Flags, Floats, Rows
from nas_surrogate.logs.columns import (
    Diagnostics,
    input_columns,
    is_copy,
    sample_rows,
    without_suspects,
)
from nas_surrogate.logs.endings import describe_stops, find_stopped
from nas_surrogate.logs.layouts import ColumnChoice, LongTable
from nas_surrogate.logs.times import as_seconds, order_in_time
from nas_surrogate.logs.typos import with_steady_settings
from nas_surrogate.names import (
    DEVICE_NAMES,
    EPOCH_NAMES,
    MODEL_NAMES,
    STATE_NAMES,
    TASK_NAMES,
    State,
    direction_of,
    find_name,
    is_latency_name,
    listing,
    state_of,
    words_of,
)
from nas_surrogate.tables.columns import as_numbers, number_rows

MAX_LEVELS = 12
SPREAD = "each run's total, spread evenly over its steps"
_REPEAT_NAMES = ["seed", "fold", "repeat"]
_MIN_CANDIDATES = 8
# Each flag with the state that it shows, and the value that shows it.
_FLAGS: dict[str, tuple[State, bool]] = {
    "complete": ("pruned", False),
    "completed": ("pruned", False),
    "pruned": ("pruned", True),
    "failed": ("failed", True),
    "crashed": ("failed", True),
    "success": ("failed", False),
    "succeeded": ("failed", False),
}
_ANSWERS = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}


class CurveTable(LongTable):
    """A plain table's trials as columns, in which half a million reports are quick to work on.

    Attributes:
        trial: The number of each row's trial, from 0 in the order of time.
        ids: A number that the rows of one name share. It may join a run's repeats.
        has_curves: Whether some trial has several steps.
        steps: Each row's step as the table has it, or NaN.
        epoch: Each row's place in its curve from 1, or NaN.
        is_report: False for an empty row that stands for no report, such as a training step's.
        states: Each trial's state, if the table gives them.
        settings: The columns that are known before training, without the model's name.
        model: The column that names the architecture.
        started: Each trial's start in seconds since the Unix epoch, or NaN.
        is_order_known: As for a ``TrialLog``.

    Raises:
        ValueError: If it is not clear which column has the results, or one that ``choice`` names
            is missing or unusable.
    """

    def __init__(self, table: pd.DataFrame, choice: ColumnChoice, diagnostics: Diagnostics) -> None:
        super().__init__(table, choice, diagnostics)
        rows, step, values = self.rows, self.step, self.values
        if choice.needs_curves and self.seconds and as_seconds(rows[self.seconds]) is None:
            self.numbers(self.seconds, "--seconds")
        self.model = find_name(rows, *MODEL_NAMES)
        # Names start again for each dataset, device or model.
        places = _found(rows, *TASK_NAMES, *DEVICE_NAMES, *choice.group, *MODEL_NAMES, "family")
        self.ids = None if self.run is None else _ids(rows, [self.run, *places])
        # Where the user names the settings nothing is left out, so remarks on that would mislead.
        chosen = diagnostics if choice.params is None else Diagnostics()
        parts = (self.run, self.seconds) if choice.needs_curves else ()
        roles = [column for column in (step, self.model, *parts) if column is not None]
        self.settings = input_columns(rows, values, self.value, roles, self.declared, chosen)

        self.trial = np.arange(len(rows)) if self.owners is None else self.owners
        self.steps = self.epoch = np.full(len(rows), np.nan)
        self.has_curves, self.is_report = False, np.ones(len(rows), bool)
        is_latency = is_latency_name(self.value)  # It has no epoch.
        if step is not None and (choice.needs_curves or not is_latency):
            self.steps = self.numbers(step, "--step" if choice.needs_curves else None)
            self._join_curves(step, places, choice, diagnostics)
        self._order_trials(choice.params_option, chosen)
        self.states = states = _trial_states(self.rows, self.trial, self.steps, diagnostics)
        if self.has_curves:
            self._mark_stops(diagnostics)
        elif step is not None and not is_latency:
            if find_name([step], *EPOCH_NAMES) or (states is not None and "pruned" in states):
                self.epoch = _ordinals(self.steps, self.trial, step)
            else:  # A "step" without curves may be that of a schedule.
                self.settings += input_columns(rows[[step]], values, self.value, (), (), chosen)

    def _join_curves(
        self, step: str, places: Sequence[str], choice: ColumnChoice, diagnostics: Diagnostics
    ) -> None:
        """Make one trial of the rows of each curve, if there are curves."""
        rows, steps = self.rows, self.steps
        named = [column for column in _found(rows, *choice.params or ()) if column != step]
        alike = [c for c in named or self.settings if c not in places and _is_setting(rows[c])]
        trial = self._find_curves(alike, places, choice) if self.owners is None else self.owners
        if not (pd.Series(steps).groupby(trial).nunique() > 1).any():
            return
        self.has_curves, self.trial = True, trial
        self.is_report = _are_reports(trial, steps, self.values)
        self.epoch = _ordinals(np.where(self.is_report, steps, np.nan), trial, step)
        changing = [] if named else _changing_columns(rows[alike], trial)
        diagnostics.left_out("for changing within a run", changing if choice.params is None else [])
        self.settings = [column for column in self.settings if column not in changing]
        self.rows = with_steady_settings(rows, named or self.settings, trial, diagnostics)

    def _find_curves(self, alike: list[str], places: Sequence[str], choice: ColumnChoice) -> Rows:
        """A number for each curve, by its name if that has each step once, or else by settings."""
        rows, steps, keys = self.rows, self.steps, [*_found(self.rows, *_REPEAT_NAMES), *places]

        def share_repeated(ids: Rows) -> float:
            repeats = pd.DataFrame({"id": ids, "step": steps})[~np.isnan(self.values)].duplicated()
            return float(repeats.sum() / max(len(repeats), 1))

        if self.run is not None and rows[self.run].dropna().duplicated().any():
            # Where there must be curves, a name that has each step once needs no more to go by.
            if choice.needs_curves and share_repeated(ids := _ids(rows, [self.run])) == 0:
                return pd.factorize(ids)[0]
            if share_repeated(ids := _ids(rows, [self.run, *keys])) < 0.1 or choice.run:
                return pd.factorize(ids)[0]
        # Where curves are written one after another, what was measured along them shows.
        starts = np.flatnonzero(np.diff(steps, prepend=np.inf) <= 0)
        if len(starts) and (steps[starts] == steps[0]).all():
            blocks = np.searchsorted(starts, np.arange(len(steps)), side="right")
            changing = _changing_columns(rows[alike], blocks)
            alike = [name for name in alike if name not in changing]
        return number_rows(rows[list(dict.fromkeys([*keys, *alike]))])

    def _order_trials(self, option: str, diagnostics: Diagnostics) -> None:
        """Number the trials as they ran, and leave out the settings that give their results."""
        trial = self.trial
        by_step = np.lexsort((np.nan_to_num(self.steps, nan=np.inf), trial))
        firsts = self.rows.take(by_step[np.unique(trial[by_step], return_index=True)[1]])
        ends = pd.Series(self.values[by_step]).groupby(trial[by_step]).agg(["last", "max", "min"])
        ends = ends if self.has_curves else ends[["last"]]
        order, self.is_order_known, started = order_in_time(firsts.reset_index(drop=True), ends)
        self.trial, self.started = np.argsort(order)[trial], started[order]
        some = order[sample_rows(len(order))]
        firsts, ends = (part.take(some).reset_index(drop=True) for part in (firsts, ends))
        copies = [name for name in self.settings if self.has_curves and is_copy(firsts[name], ends)]
        diagnostics.left_out("for repeating a run's result", copies)
        self.settings = kept = [name for name in self.settings if name not in copies]
        if not self.declared:
            self.settings = without_suspects(firsts[kept], ends, self.value, option, diagnostics)

    def _mark_stops(self, diagnostics: Diagnostics) -> None:
        """Count the complete trials that a scheduler cut short as pruned."""
        states = np.full(len(self.started), "complete") if self.states is None else self.states
        if "pruned" in states:
            return
        rows = self.reports[states[self.trial[self.reports]] == "complete"]
        trials, starts = np.unique(self.trial[rows], return_index=True)
        params = {str(name): cells.tolist() for name, cells in self.constants.loc[trials].items()}
        curves = np.split(self.values[rows], starts)[1:]
        if (is_stopped := find_stopped(curves, params, direction_of(self.value))).any():
            diagnostics.notes.append(describe_stops(is_stopped))
            states[trials[is_stopped]] = "pruned"
            self.states = states

    @cached_property
    def constants(self) -> pd.DataFrame:
        """A row per trial, of the columns that no trial changes and that are no part of a curve."""
        parts = {self.run, self.seconds, self.step if self.has_curves else None}
        groups = self.rows[[name for name in self.rows if name not in parts]].groupby(self.trial)
        return groups.first().loc[:, groups.nunique().max() <= 1]

    @cached_property
    def reports(self) -> Rows:
        """The rows that are reports, by trial and then by step."""
        rows = np.flatnonzero(self.is_report)
        return rows[np.lexsort((np.nan_to_num(self.steps[rows], nan=-1), self.trial[rows]))]

    @cached_property
    def clock(self) -> tuple[Floats, str]:
        """The time since its trial's start at each of ``reports``, and what the column held."""
        rows, column = self.reports, self.seconds
        if column is None or (seconds := as_seconds(self.rows[column])) is None:
            return np.full(len(rows), np.nan), ""
        trials, times = self.trial[rows], pd.Series(seconds[rows])
        times = times.where(times.between(0, math.inf, inclusive="left"))
        changes = (groups := times.groupby(trials)).diff()
        n_rises, n_falls = int((changes > 0).sum()), int((changes < 0).sum())
        # Times per step fall about as often as they rise. A clock falls only when a run is resumed.
        if words_of(column) & {"epoch", "step", "iter"} or n_falls > n_rises / 10:
            times, how = groups.cumsum(), "the time of each step"
        elif n_rises == 0:
            places, lengths = groups.cumcount() + 1, groups.transform("size")
            times, how = times * places / lengths, SPREAD
        else:
            times = times + times.shift().where(changes < 0, 0.0).groupby(trials).cumsum()
            how = "the time since the run's start"
        return np.asarray(times, np.float64), how

    def names(self) -> list[str]:
        """Each trial's name, or else its number."""
        firsts = np.unique(self.trial, return_index=True)[1]
        names = range(len(firsts)) if self.run is None else self.rows[self.run].take(firsts)
        return list(map(str, names))


def _found(table: pd.DataFrame, *names: str) -> list[str]:
    columns = (find_name(table, name) for name in names)
    return list(dict.fromkeys(column for column in columns if column is not None))


def _is_setting(cells: pd.Series[Any]) -> bool:
    """Text with many values may be a time or a file's name, which differs from row to row."""
    return as_numbers(cells) is not None or cells.nunique() <= min(MAX_LEVELS, len(cells) // 2)


# Which rows make up a curve, and each one's place in it


def _ids(table: pd.DataFrame, columns: Sequence[str]) -> Rows:
    """A row that lacks the first of the columns is on its own."""
    ids = number_rows(table[list(dict.fromkeys(columns))])
    return np.where(table[columns[0]].isna(), len(table) + np.arange(len(table)), ids)


def _changing_columns(settings: pd.DataFrame, curve: Rows) -> list[str]:
    """The columns that change along curves, provided that the others tell those curves apart.

    If they do not, these are not curves of one candidate each, or a schedule is all there is.
    """
    groups = settings.groupby(curve)
    is_changing = (groups.max(numeric_only=True) > groups.min(numeric_only=True)).astype(float)
    # In a few, it is a slip of the hand.
    few = max(1, groups.ngroups / 10)
    changing = [str(name) for name in is_changing if is_changing[name].sum() > few]
    if not changing:
        return []
    n_candidates = number_rows(settings.drop(columns=changing)).max() + 1
    return changing if n_candidates >= max(2, min(_MIN_CANDIDATES, groups.ngroups / 2)) else []


def _are_reports(curve: Rows, steps: Floats, values: Floats) -> Flags:
    """Loggers write training and validation on rows of their own, or validate every few steps."""
    keys, is_filled = pd.DataFrame({"curve": curve, "step": steps}), pd.Series(~np.isnan(values))
    if is_filled.all() or not is_filled.any():
        return np.ones(len(curve), bool)
    is_spare = is_filled.groupby([keys["curve"], keys["step"]]).transform("any").eq(True)
    is_spare |= ~keys["step"].isin(keys["step"][is_filled]) | keys.duplicated()
    return np.asarray(is_filled | ~is_spare)


def _ordinals(steps: Floats, curve: Rows, column: str) -> Floats:
    """Places from 1. An epoch keeps its number, since a table may hold only a few of them."""
    steps = np.where(np.isfinite(steps), steps, np.nan)
    if (steps < 0).any():
        raise ValueError(
            f"The column {column!r} has {np.nanmin(steps):g}, but epochs and steps start at 0 or "
            "1. Correct it, or rename the column if it is something else."
        )
    is_lone = len(np.unique(curve)) == len(curve)
    # Trainers that report several times in an epoch write fractions of one.
    if is_lone or (find_name([column], *EPOCH_NAMES) and not (steps % 1 > 0).any()):
        return np.asarray(np.ceil(steps) + (steps == 0).any(), np.float64)
    return np.asarray(pd.Series(steps).groupby(curve).rank(method="dense"), np.float64)


# How trials ended


def _trial_states(
    table: pd.DataFrame, trial: Rows, steps: Floats, diagnostics: Diagnostics
) -> NDArray[np.str_] | None:
    """The state of each trial, if a column of words or of flags gives it."""
    order = np.lexsort((steps, trial))

    def last(*names: str) -> pd.Series[Any] | None:
        # A log that grows says "running" until a trial's last row.
        column = find_name(table, *names)
        return None if column is None else table[column].take(order).groupby(trial[order]).last()

    states, cells = None, last(*STATE_NAMES)
    # Under a less telling name, only if it holds nothing but states.
    if cells is None and (cells := last("outcome", "result")) is not None:
        words = cells.dropna().unique()
        cells = cells if len(words) and all(map(state_of, words)) else None
    if cells is not None:
        codes, levels = pd.factorize(cells, use_na_sentinel=False)
        known = [state_of(word) for word in levels]
        unknown = listing([repr(w) for w, state in zip(levels, known, strict=True) if not state], 5)
        if not any(known):
            diagnostics.warnings.append(
                f"The column {cells.name} has {unknown}, which are not known states, so every "
                "trial counts as complete. Write complete, pruned, failed or running there."
            )
        elif unknown:
            diagnostics.warnings.append(f"Trials whose {cells.name} is {unknown} count as failed.")
        states = np.array([s or "failed" for s in known], "U8")[codes] if any(known) else None
    for name, (state, shown_by) in _FLAGS.items():
        if (flags := _flags(last(name, f"is_{name}"))) is not None:
            before = np.full(len(flags), "complete") if states is None else states
            states = np.where((flags == shown_by) & (before == "complete"), state, before)
    # That may mean pruned, or that the training had converged.
    names = ["early_stopped", "stopped_early", "stopped"]
    flags = _flags(last(*names, *(f"is_{name}" for name in names)))
    if states is None and flags is not None and (flags == 1).any():
        diagnostics.warnings.append(
            "Rows that are marked as stopped count as complete. If those trials were cut short, "
            "rename that column to pruned."
        )
    return states


def _flags(cells: pd.Series[Any] | None) -> Floats | None:
    """A column as 0, 1 and NaN, if it holds flags or the words yes and no."""
    if cells is None:
        return None
    flags = as_numbers(cells)
    if flags is None:
        codes, words = pd.factorize(cells)
        flags = np.array([*(_ANSWERS.get(str(word).lower(), -1) for word in words), np.nan])[codes]
    return flags if np.isin(flags[~np.isnan(flags)], [0, 1]).all() else None
