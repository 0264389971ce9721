"""A pool: the recorded full runs of one task."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from nas_surrogate._internal.columns import Floats
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.names import Direction


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    """Runs that can be compared with each other, and what was left out on the way to them.

    Curves belong to the first objective. A run that has no result on it ends on its last report.
    """

    name: str
    objectives: Mapping[str, Direction]
    runs: Sequence[LoggedTrial]
    distributions: Mapping[str, BaseDistribution]
    notes: Sequence[str] = ()

    @cached_property
    def direction(self) -> Direction:
        """That of the first objective."""
        return next(iter(self.objectives.values()))

    @cached_property
    def sign(self) -> int:
        """What turns a value into one where greater is better."""
        return 1 if self.direction == "maximize" else -1

    @cached_property
    def curves(self) -> list[list[float]]:
        """Each run's reports, in order."""
        return [[run.curve[step] for step in sorted(run.curve)] for run in self.runs]

    @cached_property
    def results(self) -> Floats:
        """How each run ended on the first objective."""
        first, ends = next(iter(self.objectives)), zip(self.runs, self.curves, strict=True)
        return np.array([run.results.get(first, curve[-1]) for run, curve in ends], float)

    @cached_property
    def prices(self) -> Floats:
        """A row per run of its other objectives, such as latency, with lower as better."""
        signs = {n: 1 if way == "minimize" else -1 for n, way in [*self.objectives.items()][1:]}
        return np.array([[s * run.results[n] for n, s in signs.items()] for run in self.runs])

    @cached_property
    def n_steps(self) -> int:
        """The number of reports of the longest run."""
        return max(map(len, self.curves))

    @cached_property
    def is_ragged(self) -> bool:
        """Whether runs differ in length."""
        return min(map(len, self.curves)) < self.n_steps

    @cached_property
    def has_seconds(self) -> bool:
        """Whether every run was timed."""
        return all(run.seconds for run in self.runs)

    @cached_property
    def costs(self) -> Floats:
        """Each run's seconds or, unless all were timed, its number of reports."""
        return np.array([r.seconds if self.has_seconds else len(r.curve) for r in self.runs], float)


def distributions_of(runs: Sequence[LoggedTrial]) -> dict[str, BaseDistribution]:
    """A search space that holds every run's parameters: the recorded one, as far as it does."""
    distributions = {}
    # Sorted, so that a seeded replay does not depend on the order of a table's columns.
    for name in sorted({name for run in runs for name in run.params}):
        holders = [run for run in runs if name in run.params]
        first, *others = (run.distributions.get(name) for run in holders)
        # A range that was changed along the way no longer holds every trial.
        if first is None or any(other != first for other in others):
            first = _holding([run.params[name] for run in holders])
        distributions[name] = first
    return distributions


def _holding(values: Sequence[Any]) -> BaseDistribution:
    if all(type(value) in (int, float) for value in values):
        low, high = min(values), max(values)
        # Half of a uniform sample lies above the middle of its range, but little of a log one.
        is_log = low > 0 and bool(np.median(values) < low + (high - low) / 3)
        return FloatDistribution(low, high, log=is_log)
    # A choice may be a list, which cannot be hashed. Optuna warns that it cannot store one.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return CategoricalDistribution(list({repr(value): value for value in values}.values()))
