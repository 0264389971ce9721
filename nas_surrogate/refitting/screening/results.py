"""What screening found, as plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

FALSE_DISCOVERY_RATE = 0.05


class Measure(NamedTuple):
    """A dependence, its p-value, and that after Benjamini-Hochberg over all cells and measures."""

    value: float
    p: float
    corrected_p: float

    @property
    def is_significant(self) -> bool:
        """Whether it survives the correction."""
        return self.corrected_p <= FALSE_DISCOVERY_RATE


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One input against the target, within one group and epoch where both vary.

    Attributes:
        group: None if there are no groups, or if small ones were merged.
        epoch: None if there are no epochs, or if they were merged.
        n_rows: The rows behind dCor and Spearman. MIC may have had fewer, which a note then says.
        dcor: Its p-value is the analytic t-test's.
        strict_p: A p-value for any dependence at all, by the three measures together. Unlike the
            t-test's, it holds far into the tail, so it is the one that decides.
    """

    input: str
    group: str | None
    epoch: float | None
    n_rows: int
    dcor: Measure
    mic: Measure
    spearman: Measure
    strict_p: float


@dataclass(frozen=True, kw_only=True)
class Pooled:
    """One input over all its cells. With no cell, the measures are 0.

    Attributes:
        i_squared: The share of dCor's variation between groups that chance does not explain,
            from 0 to 1. NaN with fewer than two groups.
        corrected_p: For any dependence in any cell, after Benjamini-Hochberg over the inputs.
        reason: Why it was kept or not, as a phrase.
    """

    dcor: float
    mic: float
    spearman: float
    i_squared: float
    corrected_p: float
    is_kept: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class Screening:
    """The inputs' dependence on the target.

    Attributes:
        pooled: By input, the strongest pooled dCor first.
        notes: What was subsampled, merged or skipped, a sentence each.
    """

    pooled: Mapping[str, Pooled]
    cells: Sequence[Cell]
    notes: Sequence[str]

    @property
    def ranked(self) -> tuple[str, ...]:
        """All inputs, by pooled dCor."""
        return tuple(self.pooled)

    @property
    def kept(self) -> tuple[str, ...]:
        """Those that pass every gate, in that order."""
        return tuple(name for name, pooled in self.pooled.items() if pooled.is_kept)

    @property
    def significant(self) -> tuple[str, ...]:
        """Those with more dependence than chance gives, however weak, in that order."""
        return tuple(
            name
            for name, pooled in self.pooled.items()
            if pooled.corrected_p <= FALSE_DISCOVERY_RATE
        )
