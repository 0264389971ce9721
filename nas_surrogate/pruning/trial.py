"""A trial as the decisions see it. Adapters flip signs, so that greater is always better."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from nas_surrogate.pruning.candidate import Candidate


class Curve:
    """A trial's reports in order of step. A value that is not finite counts as the worst."""

    __slots__ = ("best", "steps", "values")

    def __init__(self, reports: Mapping[int, float], sign: int = 1) -> None:
        self.steps = sorted(reports)
        self.values = [as_score(reports[step], sign) for step in self.steps]
        self.best = list(accumulate(self.values, max))

    def __len__(self) -> int:
        return len(self.steps)

    def n_reports_by(self, step: float) -> int:
        """The number of reports up to ``step``."""
        return bisect_right(self.steps, step)

    def best_at(self, step: float) -> float | None:
        """The best value reported up to ``step``, or None if there was no report yet."""
        n_reports = bisect_right(self.steps, step)
        return self.best[n_reports - 1] if n_reports else None


def as_score(value: float, sign: int) -> float:
    """``value`` with greater as better, and as the worst possible if it is not finite."""
    return sign * value if math.isfinite(value) else -math.inf


class Status(Enum):
    """Where a trial stands."""

    RUNNING = auto()
    FINISHED = auto()
    STOPPED = auto()  # It ended early: rejected, pruned by anyone, or failed.
    INFEASIBLE = auto()  # It breaks a limit, so its results must set no standard.


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """One trial of a search.

    Attributes:
        number: Its place in the search, from 0.
        candidate: All that is known of it.
        gated_as: What was known of it at the gate, or None if it has not been there.
        results: For a finished trial, its score on each objective.
        is_limited: Whether it was checked against limits.
        is_forced: Whether the user wants it trained to the end.
        is_rejected: Whether the surrogates turned it away before training.
    """

    number: int
    status: Status
    candidate: Candidate
    curve: Curve
    gated_as: Candidate | None = None
    results: tuple[float, ...] = ()
    is_limited: bool = False
    is_forced: bool = False
    is_rejected: bool = False

    @property
    def peak(self) -> float:
        """Its best report, or its result if it made none."""
        return self.curve.best[-1] if self.curve else self.results[0]

    @property
    def last(self) -> float:
        """Its last report, or its result if it made none."""
        return self.curve.values[-1] if self.curve else self.results[0]
