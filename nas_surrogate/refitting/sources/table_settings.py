"""Which columns of a plain table a formula may read, when the user names none."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import STEP_NAMES, listing, words_in_order
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.column_kinds import (
    find_feature_columns,
    is_copy,
    is_identifier,
    is_outcome,
)
from nas_surrogate.refitting.sources.sheet import Remarks
from nas_surrogate.tables import find_column

_N_SAMPLE_ROWS = 2000
_STATISTICS = {"min", "max", "mean", "median", "avg", "std", "sd", "var", "log", "norm", "pct", "z"}


def default_settings(
    table: pd.DataFrame,
    values: Floats,
    target: str,
    roles: Collection[str],
    grouped: Sequence[str],
    remarks: Remarks,
) -> list[str]:
    """The columns that are known before training, apart from those with other ``roles``."""
    names = [name for name in map(str, table) if name not in roles]
    # A table that groups its parameters has said which they are.
    if grouped:
        known = {*grouped, *find_feature_columns(table).values()}
        remarks.left_out("as neither parameters nor features", [n for n in names if n not in known])
        return [name for name in names if name in known]
    sample = _sample(len(table))
    results = pd.DataFrame({"value": values[sample]})
    outcomes, identifiers, copies = [], [], []
    for name in names:
        cells = table[name]
        if is_outcome(cells, table) or find_column(table[[name]], "run_epochs"):
            outcomes.append(name)
        elif is_identifier(cells) or (roles and find_column(table[[name]], *STEP_NAMES)):
            identifiers.append(name)
        elif _is_statistic(name, target) or is_copy(cells.iloc[sample], results):
            copies.append(name)
    kept = [name for name in names if name not in {*outcomes, *identifiers, *copies}]
    # With nothing else to learn from, the user must mean the target to follow this column.
    if copies and not roles and all(table[name].nunique() <= 1 for name in kept):
        remarks.warnings.append(f"{listing(copies)} may only repeat {target}, but is all there is.")
        kept, copies = kept + copies, []
    remarks.left_out("as identifiers", identifiers)
    remarks.left_out("as outcomes or times", outcomes)
    remarks.left_out(f"for repeating {target}", copies)
    return kept


def steady_settings(
    table: pd.DataFrame,
    settings: Sequence[str],
    changing: Sequence[str],
    curve: Rows,
    values: Floats,
    epoch: Floats,
    remarks: Remarks,
) -> list[str]:
    """Without what was measured along a curve, or repeats the way that it ended."""
    order = np.lexsort((epoch, curve))
    ends = pd.Series(values[order]).groupby(curve[order]).agg(["last", "max", "min"])
    sample = _sample(len(table))
    results = ends.loc[curve[sample]]
    copies = [n for n in settings if n not in changing and is_copy(table[n].iloc[sample], results)]
    remarks.left_out("for changing within a run", changing)
    remarks.left_out("for repeating a run's result", copies)
    return [name for name in settings if name not in {*changing, *copies}]


def _is_statistic(name: str, target: str) -> bool:
    """Whether a name is the target's with a word such as ``std``."""
    words, own = set(words_in_order(name)), set(words_in_order(target))
    is_related = words - _STATISTICS == own - _STATISTICS or words <= {"std", "sd"}
    return is_related and bool(words & _STATISTICS)


def _sample(n_rows: int) -> Rows:
    return np.linspace(0, n_rows - 1, min(n_rows, _N_SAMPLE_ROWS)).astype(np.intp)
