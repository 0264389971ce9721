"""The weighted rows that formulas are fitted to, and the least-squares fit of their constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator

# A part's value, and what turns the whole's derivative by it into those by each of its constants.
_Value = tuple[Any, Callable[[Floats], list[Floats]]]
# For each operator, its derivative by each operand, from its result and its operands.
_SLOPES: dict[Operator, Callable[..., tuple[Any, ...]]] = {
    Operator.ADD: lambda y, a, b: (1.0, 1.0),
    Operator.SUBTRACT: lambda y, a, b: (1.0, -1.0),
    Operator.MULTIPLY: lambda y, a, b: (b, a),
    Operator.DIVIDE: lambda y, a, b: (1 / b, -y / b),
    Operator.NEGATE: lambda y, a: (-1.0,),
    Operator.POWER: lambda y, a, b: (b * y / a, y * np.log(np.abs(a))),
    Operator.SQRT: lambda y, a: (0.5 / y,),
    Operator.LOG: lambda y, a: (1 / a,),
    Operator.ABS: lambda y, a: (np.sign(a),),
    Operator.EXP: lambda y, a: (y,),
    Operator.SQUARE: lambda y, a: (2 * a,),
}


@dataclass(frozen=True, eq=False)
class WeightedSample:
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

    def draw(self, n_rows: int, rng: np.random.Generator) -> WeightedSample:
        """At most ``n_rows`` rows of equal weight, each drawn in proportion to its own."""
        n_rows = min(n_rows, len(self))
        # Evenly spaced draws repeat a row only if its weight demands it.
        order = rng.permutation(len(self))
        ends = np.cumsum(self.weights[order])
        rows = order[np.searchsorted(ends, (np.arange(n_rows) + 0.5) / n_rows * ends[-1])]
        return WeightedSample(
            {name: column[rows] for name, column in self.columns.items()},
            self.target[rows],
            np.full(n_rows, 1 / n_rows),
            min(self.n_independent, n_rows),
        )


def tune(expression: Expression, sample: WeightedSample, *, n_steps: int = 10) -> Expression:
    """The expression with better constants, or as it was if none are found."""
    constants = np.array([node for node in expression.nodes if isinstance(node, float)])
    if not len(constants) or not np.isfinite(sample.error(expression)):
        return expression
    # Constants range over twenty powers of ten, so each is fitted as a multiple of its start.
    units = np.where(constants, constants, 1.0)
    roots = np.sqrt(sample.weights / (sample.variance or 1.0))

    def evaluate(multiples: Floats) -> _Value:
        values = iter(multiples * units)
        return expression.fold(
            lambda _: (next(values), lambda outer: [outer]),
            lambda name: (sample.columns[name], lambda _: []),
            _chained,
        )

    def residuals(multiples: Floats) -> Floats:
        return roots * np.subtract(evaluate(multiples)[0], sample.target)

    def jacobian(multiples: Floats) -> Floats:
        matrix = np.array(evaluate(multiples)[1](roots)).T * units
        matrix[~np.isfinite(matrix)] = 0.0
        return matrix

    start = (constants != 0).astype(float)
    try:
        with np.errstate(all="ignore"):
            fit = least_squares(
                residuals, start, jacobian, x_scale="jac", ftol=1e-5, gtol=None, max_nfev=n_steps
            )
            fitted = iter(fit.x * units)
        return Expression(tuple(next(fitted) if type(n) is float else n for n in expression.nodes))
    except (ValueError, np.linalg.LinAlgError):
        return expression


def _chained(op: Operator, operands: list[_Value]) -> _Value:
    values = [value for value, _ in operands]
    result = op.compute(*values)

    def slopes(outer: Floats) -> list[Floats]:
        pairs = zip(operands, _SLOPES[op](result, *values), strict=True)
        return [slope for (_, inner), own in pairs for slope in inner(outer * own)]

    return result, slopes
