"""One source as rows, before sources are pooled and inputs are chosen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.columns import Direction, listing
from nas_surrogate.refitting.observations import Rows
from nas_surrogate.refitting.sources.target import Target


@dataclass(frozen=True, kw_only=True)
class Request:
    """The columns that the user named."""

    target: str | None
    features: Sequence[str] | None
    group: Sequence[str]
    family: str | None


@dataclass
class Remarks:
    """What the user is told about a reading."""

    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fills: dict[str, float] = field(default_factory=dict)

    def count(self, what: str, number: int | np.integer) -> None:
        """Add to a count. One that stays at zero is not shown."""
        if number:
            self.counts[what] += int(number)

    def drop_trials(self, what: str, number: int | np.integer) -> None:
        """Add to the trials that lose something. They are also among ``counts``, by state."""
        if number:
            self.dropped[what] += int(number)

    def drop_without_value(self, state: str, number: int | np.integer) -> None:
        """Note trials that did not complete, and left nothing that can be used."""
        self.drop_trials(f"the {state} trials, for having no value at a known epoch", number)

    def all_notes(self) -> list[str]:
        """The notes, each once, after those on dropped trials."""
        dropped = [f"Dropped {number:,} of {what}." for what, number in self.dropped.items()]
        return list(dict.fromkeys([*dropped, *self.notes]))

    def left_out(self, why: str, columns: Sequence[str]) -> None:
        """Say why some columns are no inputs, if there are any."""
        if columns:
            self.notes.append(f"Left out {why}: {listing(columns, 12)}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Sheet:
    """A row per report, or per trial where there are no curves.

    Attributes:
        table: Every column but the target, by the user's names.
        settings: Those of them that are inputs unless the user names others, without the epoch.
        has_declared_settings: Whether the source says which they are, so that none is an outcome.
        features: The model's features by LEMUR's names, as far as they are known.
        values: The target, in ms if it is a latency.
        direction: The one that the source records, if any.
        epoch: Each row's ordinal, or NaN.
        epoch_column: The table's own column of epochs.
        model_column: The table's column that names the architecture.
        trial: A number that the rows of one trial share.
    """

    name: str
    table: pd.DataFrame
    settings: Sequence[str]
    has_declared_settings: bool
    features: pd.DataFrame
    target: Target
    values: Floats
    direction: Direction | None = None
    epoch: Floats
    epoch_column: str | None = None
    model_column: str | None = None
    is_final: NDArray[np.bool_]
    trial: Rows

    def take(self, is_kept: NDArray[np.bool_]) -> Sheet:
        """Some of the rows."""
        if is_kept.all():
            return self
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                changes[name] = value[is_kept]
            elif isinstance(value, pd.DataFrame):
                changes[name] = value[is_kept].reset_index(drop=True)
        return replace(self, **changes)
