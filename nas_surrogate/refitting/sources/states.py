"""How trials ended, in the words of the usual frameworks."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import listing
from nas_surrogate.logs.trial import State, state_of
from nas_surrogate.refitting.sources.inputs import as_numbers
from nas_surrogate.refitting.sources.sheet import Remarks
from nas_surrogate.tables import find_column

_STATE_NAMES = ["state", "status", "trial_state", "trial_status", "run_state", "run_status"]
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


def row_states(table: pd.DataFrame, remarks: Remarks) -> NDArray[np.str_] | None:
    """The state on each row, if a column of words or of flags gives it."""
    states = None
    if (column := _state_column(table)) is not None:
        codes, words = pd.factorize(table[column], use_na_sentinel=False)
        known = [state_of(word) for word in words]
        unknown = listing([repr(w) for w, state in zip(words, known, strict=True) if not state], 5)
        if not any(known):
            remarks.warnings.append(
                f"The column {column} has {unknown}, which are not known states, so every trial "
                "counts as complete. Write complete, pruned, failed or running there."
            )
        else:
            states = np.array([state or "failed" for state in known], "U8")[codes]
            if unknown:
                remarks.warnings.append(f"Trials whose {column} is {unknown} count as failed.")
    for name, (state, shown_by) in _FLAGS.items():
        if (flags := _flags(table, name)) is not None:
            is_shown = flags == shown_by
            before = np.full(len(table), "complete") if states is None else states
            states = np.where(is_shown & (before == "complete"), state, before)
    # That may mean pruned, or that the training had converged.
    flags = _flags(table, "early_stopped", "stopped_early", "stopped")
    if states is None and flags is not None and (flags == 1).any():
        remarks.warnings.append(
            "Rows that are marked as stopped count as complete. If those trials were cut short, "
            "rename that column to pruned."
        )
    return states


def _state_column(table: pd.DataFrame) -> str | None:
    """Under a less telling name, only if it holds nothing but states."""
    if (column := find_column(table, *_STATE_NAMES)) is not None:
        return column
    column = find_column(table, "outcome", "result")
    words = [] if column is None else table[column].dropna().unique()
    return column if len(words) and all(map(state_of, words)) else None


def _flags(table: pd.DataFrame, *names: str) -> Floats | None:
    """The first such column as 0, 1 and NaN, if it holds flags or the words yes and no."""
    column = find_column(table, *(form for name in names for form in (name, f"is_{name}")))
    if column is None:
        return None
    flags = as_numbers(table[column])
    if flags is None:
        codes, words = pd.factorize(table[column])
        flags = np.array([*(_ANSWERS.get(str(word).lower(), -1) for word in words), np.nan])[codes]
    return flags if np.isin(flags[~np.isnan(flags)], [0, 1]).all() else None
