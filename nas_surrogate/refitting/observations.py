"""The rows that a refit learns from."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Flags, Floats, Rows, Rowwise
from nas_surrogate.surrogates.base import KeptTrial

EPOCH = "epoch"
Labels = NDArray[np.object_]


@dataclass(frozen=True, kw_only=True, eq=False)
class RefitRows(Rowwise):
    """One row per report of a trial, or per trial where there are no curves.

    Attributes:
        inputs: What a formula may read, by the user's names: finite, and none constant. A
            category is a column of 0 and 1 named ``optimizer=adam``. ``"epoch"`` is among them
            if it varies.
        context: Every numeric column that is known, constant or not, with NaN for unknown, and
            also under LEMUR's names where one is recognised. Shipped surrogates read these.
        aliases: The user's name for each of LEMUR's, where a column holds it as it is.
        target: The observed values, finite, in their own units.
        is_direction_guessed: Whether neither the user, the log nor the name gave the direction.
        fills: For each conditional input, the value that stands in its gaps.
        is_latency: Whether the target is a time in ms, which is fitted as log(1 + ms).
        epoch: Each row's ordinal within its curve, from 1, if known.
        epoch_name: The input that holds the epoch. A table's own column keeps its name and its
            values there, which may start at 0 or count steps.
        is_final: Whether the row is the last of a trial that completed.
        run: For each row, the number of its trial. Repeats of one candidate share a number.
        architecture: For each row, the number of its model, if models can be told apart.
        group: Each row's dataset or device, from the column ``group_name``.
        family: Each row's family of architectures, if a column gives it.
        sources: What was read, without passwords.
        searches: By name, the telling trials of each log whose own objective is the target.
        counts: Trials by state and dropped rows by cause, such as ``{"pruned trials": 12}``.
            No trial and no row is under two of them.
        notes: What the user should know about the reading, a sentence each.
        warnings: Those notes that call the result into question, such as survivor bias.
    """

    inputs: Mapping[str, Floats]
    context: Mapping[str, Floats]
    aliases: Mapping[str, str] = field(default_factory=dict)
    target: Floats
    target_name: str
    direction: Literal["maximize", "minimize"]
    is_direction_guessed: bool = False
    fills: Mapping[str, float] = field(default_factory=dict)
    is_latency: bool = False
    epoch: Floats | None = None
    epoch_name: str = EPOCH
    is_final: Flags
    run: Rows
    architecture: Rows | None = None
    group: Labels | None = None
    group_name: str | None = None
    family: Labels | None = None
    sources: Sequence[str] = ()
    searches: Mapping[str, Sequence[KeptTrial]] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.target)


def describe_counts(counts: Mapping[str, int]) -> str:
    """Counts of rows and trials as a sentence."""
    parts = (
        f"{n:,} {what}" if n != 1 else "1 " + re.sub(r"\b(row|trial)s\b", r"\1", what, count=1)
        for what, n in counts.items()
    )
    return f"{', '.join(parts)}."
