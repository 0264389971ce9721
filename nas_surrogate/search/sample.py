"""The rows that formulas are fitted to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nas_surrogate.formula.columns import Floats
from nas_surrogate.formula.expression import Expression

_FRAGILITY = 2.0


@dataclass(frozen=True, eq=False)
class Sample:
    """Inputs and a target.

    Attributes:
        weights: How much each row counts. They add up to 1.
        n_independent: How many of the rows are separate evidence, such as the number of runs.
        parts: The rows of each dataset, if a formula must hold on one that it has not seen.
    """

    columns: Mapping[str, Floats]
    target: Floats
    weights: Floats
    n_independent: int
    parts: Sequence[slice] = (slice(None),)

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

    def fragility(self, values: Floats) -> float:
        """The share by which a term with these values is charged for resting on few rows.

        Among thousands of terms, some spike at just the rows that a formula misses. A term's
        weight is settled by about n/kurtosis rows, so the charge vanishes as the rows grow many.
        """
        with np.errstate(all="ignore"):
            squares = np.square(values - self.weights @ values)
            kurtosis = self.weights @ np.square(squares / (self.weights @ squares))
        return _FRAGILITY * float(np.nan_to_num(kurtosis) / self.n_independent) ** 2

    def loss_in_transfer(self, terms: Sequence[Floats]) -> float:
        """What a sum of these terms adds to its error, if each part gets the others' weights."""
        if len(self.parts) == 1:
            return 0.0
        matrix = np.array([np.ones(len(self)), *((x - x.mean()) / (x.std() or 1) for x in terms)])
        weighted = matrix * self.weights
        squares = np.array([weighted[:, part] @ matrix[:, part].T for part in self.parts])
        aims = np.array([weighted[:, part] @ self.target[part] for part in self.parts])
        loss = np.linalg.lstsq(squares.sum(0), aims.sum(0), rcond=None)[0] @ aims.sum(0)
        for square, aim in zip(squares, aims, strict=True):
            others = np.linalg.lstsq(squares.sum(0) - square, aims.sum(0) - aim, rcond=None)[0]
            loss += others @ square @ others - 2 * others @ aim
        return max(float(loss), 0.0)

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
