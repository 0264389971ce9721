"""Fits the constants of a formula by least squares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression, Node
from nas_surrogate.formula.operators import Operator
from nas_surrogate.symbolic.sample import Sample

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


def tune(expression: Expression, sample: Sample, *, n_steps: int = 10) -> Expression:
    """The expression with better constants, or as it was if none are found."""
    nodes = list(expression.nodes)
    places = [index for index, node in enumerate(nodes) if isinstance(node, float)]
    if not places or not np.isfinite(sample.error(expression)):
        return expression
    # Constants range over twenty powers of ten, so each is fitted as a multiple of its start.
    units = np.array([nodes[index] or 1.0 for index in places], dtype=float)
    roots = np.sqrt(sample.weights / (sample.variance or 1.0))

    def set_constants(multiples: Floats) -> list[Node]:
        for index, value in zip(places, (multiples * units).tolist(), strict=True):
            nodes[index] = value
        return nodes

    def residuals(multiples: Floats) -> Floats:
        values, _ = _forward(set_constants(multiples), sample)
        return roots * (values[-1] - sample.target)

    def jacobian(multiples: Floats) -> Floats:
        slopes = _backward(set_constants(multiples), sample, roots)
        matrix = np.array([slopes[index] for index in places]).T * units
        matrix[~np.isfinite(matrix)] = 0.0
        return matrix

    start = np.array([float(nodes[index] != 0) for index in places])
    try:
        with np.errstate(all="ignore"):
            fit = least_squares(
                residuals, start, jacobian, x_scale="jac", ftol=1e-5, gtol=None, max_nfev=n_steps
            )
            return Expression(tuple(set_constants(fit.x)))
    except (ValueError, np.linalg.LinAlgError):
        return expression


def _forward(nodes: Sequence[Node], sample: Sample) -> tuple[list[Any], list[list[int]]]:
    """Each node's value, and the places of its operands."""
    values: list[Any] = []
    operands: list[list[int]] = []
    stack: list[int] = []
    for index, node in enumerate(nodes):
        if isinstance(node, Operator):
            operands.append(stack[-node.arity :])
            del stack[-node.arity :]
            values.append(node.compute(*(values[place] for place in operands[-1])))
        else:
            operands.append([])
            values.append(sample.columns[node] if isinstance(node, str) else np.float64(node))
        stack.append(index)
    return values, operands


def _backward(nodes: Sequence[Node], sample: Sample, scale: Floats) -> dict[int, Floats]:
    """The derivative of the whole by each node, times ``scale``."""
    values, operands = _forward(nodes, sample)
    slopes = {len(nodes) - 1: scale}
    for index in reversed(range(len(nodes))):
        if isinstance(node := nodes[index], Operator):
            local = _SLOPES[node](values[index], *(values[place] for place in operands[index]))
            for place, slope in zip(operands[index], local, strict=True):
                slopes[place] = slopes[index] * slope
    return slopes
