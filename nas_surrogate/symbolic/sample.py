"""The rows that formulas are fitted to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression


@dataclass(frozen=True, eq=False)
class Sample:
    """Inputs and a target.

    Attributes:
        weights: How much each row counts. They add up to 1.
        n_independent: How many of the rows are separate evidence, such as the number of runs.
    """

    columns: Mapping[str, Floats]
    target: Floats
    weights: Floats
    n_independent: int

    def __len__(self) -> int:
        return len(self.target)

    @cached_property
    def mean(self) -> float:
        """The target's mean."""
        return float(self.weights @ self.target)

    @cached_property
    def variance(self) -> float:
        """The target's variance."""
        return float(self.weights @ np.square(self.target - self.mean))

    def predict(self, expression: Expression) -> Floats:
        """The expression's value in each row."""
        return np.broadcast_to(expression.evaluate(self.columns), len(self))

    def error(self, expression: Expression) -> float:
        """The mean squared error, which is infinite if some row has no value."""
        with np.errstate(over="ignore"):
            error = float(self.weights @ np.square(self.predict(expression) - self.target))
        return error if math.isfinite(error) else math.inf

    def draw(self, n_rows: int, rng: np.random.Generator) -> Sample:
        """At most ``n_rows`` rows of equal weight, each drawn in proportion to its own."""
        n_rows = min(n_rows, len(self))
        # Evenly spaced draws repeat a row only if its weight demands it.
        order = rng.permutation(len(self))
        ends = np.cumsum(self.weights[order])
        rows = order[np.searchsorted(ends, (np.arange(n_rows) + 0.5) / n_rows * ends[-1])]
        return Sample(
            {name: column[rows] for name, column in self.columns.items()},
            self.target[rows],
            np.full(n_rows, 1 / n_rows),
            min(self.n_independent, n_rows),
        )
