"""What makes rows unusable, or a formula fitted to them doubtful."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import DEVICE_NAMES, TASK_NAMES, listing, words_of
from nas_surrogate.refitting.sources.column_kinds import is_named_as_input
from nas_surrogate.refitting.sources.copies import resembles
from nas_surrogate.refitting.sources.inputs import warn_of_spellings
from nas_surrogate.refitting.sources.sheet import Remarks, Sheet
from nas_surrogate.tables import find_column

_N_SAMPLE_ROWS = 2000


def with_usable_target(sheet: Sheet, remarks: Remarks) -> Sheet:
    """The rows whose target is finite, and positive if it is a latency.

    Raises:
        ValueError: If there are none, or most latencies are not positive.
    """
    name, values = sheet.target.name, sheet.values
    is_usable = np.isfinite(values)
    remarks.count(f"rows dropped for having no finite {name}", (~is_usable).sum())
    if sheet.target.is_latency and (bad := values[is_usable & (values <= 0)]).size:
        problem = f"{name} is not positive in {bad.size:,} of {len(values):,} rows"
        if bad.size > is_usable.sum() / 2:
            raise ValueError(
                f"A latency must be a positive time, but {problem}, such as {bad[0]:g}. Correct "
                "it, or rename the column if it holds something else."
            )
        remarks.count(f"rows dropped for having no positive {name}", bad.size)
        remarks.warnings.append(f"{problem}, which are dropped.")
        is_usable &= values > 0
    sheet = sheet.take(is_usable)
    refuse_if_empty(sheet, remarks)
    return sheet


def refuse_if_empty(sheet: Sheet, remarks: Remarks) -> None:
    """Raise a ``ValueError`` that says where the rows went, if none is left."""
    if not len(sheet.values):
        causes = "; ".join(f"{cause}: {number:,}" for cause, number in remarks.counts.items())
        raise ValueError(
            f"No row of {sheet.name} is left to learn {sheet.target.name} from ({causes}). Let "
            "more trials complete, or name other columns."
        )


def warn_of_leaks(sheet: Sheet, inputs: Mapping[str, Floats], remarks: Remarks) -> None:
    """An outcome under an unusual name cannot be told from an input that explains everything."""
    if sheet.has_declared_settings:
        return
    finals = np.flatnonzero(sheet.is_final)
    rows = finals[:: max(-(-len(finals) // _N_SAMPLE_ROWS), 1)]
    table = pd.DataFrame({name: column[rows] for name, column in inputs.items()})
    target = pd.Series(sheet.values[rows])
    if len(inputs) < 2 or target.nunique() < 20:
        return
    table = table.loc[:, table.nunique() > 1]
    correlations = table.rank().corrwith(target.rank()).abs()
    names = [
        name
        for name in inputs
        if name in table and not is_named_as_input(name)
        if correlations[name] > 0.9995 or resembles(inputs[name][rows], sheet.values[rows])
    ]
    if names:
        remarks.warnings.append(
            f"{listing(names)} follows {sheet.target.name} almost exactly. If it is known only "
            "afterwards, name the inputs with features= (--features)."
        )


def warn_of_bias(sheet: Sheet, groups: Sequence[str], remarks: Remarks) -> None:
    """Warn of trials that did not survive, and of rows that are not comparable."""
    lost = [f"{n:,} {s}" for s in ("pruned", "failed") if (n := remarks.counts[f"{s} trials"])]
    # A pruned trial's timing is as good as any, if it has one.
    has_gaps = bool(remarks.dropped) or any("dropped" in key for key in remarks.counts)
    if lost and (not sheet.target.is_latency or has_gaps):
        remarks.warnings.append(
            f"Survivor bias: {' and '.join(lost)} trials have no final score. The formula learns "
            "final scores from the survivors alone, so it may be too hopeful about the others."
        )
    for name in groups:
        warn_of_spellings(name, list(map(str, sheet.table[name].unique())), remarks)
    if groups:
        return
    for name in (*TASK_NAMES, *DEVICE_NAMES):
        column = find_column(sheet.table, name)
        if column is not None and len(levels := sheet.table[column].dropna().unique()) > 1:
            remarks.warnings.append(
                f"The column {column} has {listing(list(levels), 4)}, which are fitted as one. "
                f'Add group="{column}" (--group {column}) to tell them apart.'
            )
            return
    values = sheet.values
    n_fractions, n_percentages = (values <= 1).sum(), (values > 5).sum()
    is_split = min(n_fractions, n_percentages) > 0 and n_fractions + n_percentages == len(values)
    if is_split and words_of(sheet.target.name) & {"accuracy", "acc", "top1"} and values.any():
        remarks.warnings.append(
            f"{sheet.target.name} is at most 1 in {n_fractions:,} rows and over 5 in the rest. If "
            "fractions and percentages are mixed, convert one of them."
        )
