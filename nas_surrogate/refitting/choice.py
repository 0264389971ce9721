"""Chooses the size of the formula, and the length of the search, by validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.refitting.findings import Convergence
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.symbolic.algebra import Sum, as_sum
from nas_surrogate.symbolic.front import Point

_MAX_GAP = 0.05
_MAX_SHARE_GIVEN_UP = 0.02
# Formulas stop being alike at this gap in size, or in log training error times the root of n.
_UNLIKE_NODES = 8
_UNLIKE_ERROR = 4.0


class SizeChoice(NamedTuple):
    """The chosen formula's place in the front, and these for each formula of it.

    Attributes:
        errors: The held-out error.
        margins: By how much it may exceed the least, and still be chosen.
        factors: The share of its effects that held-out rows bear out.
    """

    errors: Floats
    margins: Floats
    factors: Floats
    chosen: int


def size_limits(front: Sequence[Point], max_nodes: int) -> list[int]:
    """For each formula of the final front, the sizes in other fronts that stand for it.

    Another search writes the same idea with a node or two more, so a limit lies halfway to the
    next size. The mean stands only for itself.
    """
    halfway = [(a.n_nodes + b.n_nodes - 1) // 2 for a, b in pairwise(front)]
    return [1, *halfway[1:], max_nodes][: len(front)]


def within(front: Sequence[Point], limit: int) -> Point:
    """The best formula of at most ``limit`` nodes."""
    return [point for point in front if point.n_nodes <= limit][-1]


def choose_size(
    front: Sequence[Point], predicted: Floats, tested: Problem, is_used: NDArray[np.bool_]
) -> SizeChoice:
    """The smallest size within one standard error of the best.

    The error is that of the difference, over trials or architectures. That of each size alone
    would mostly measure how hard the rows are, which all sizes share. In a small log even this
    can be half of all that there is to gain, so it is capped.

    Args:
        front: The formulas to choose among, from the mean up.
        predicted: For each, what the folds' formulas of its size predict for ``tested``.
        tested: The held-out rows.
        is_used: Which of them to go by.
    """
    weights = tested.weights * is_used / (tested.weights @ is_used)
    effects = np.nan_to_num(predicted - predicted[0], nan=1e50, posinf=1e50, neginf=-1e50)
    aim, pooling = tested.y - predicted[0], _pooling(front, len(np.unique(tested.unit)))
    slopes = (effects * aim) @ weights / np.maximum(np.square(effects) @ weights, 1e-300)
    # A formula that fits its own rows closely has little to give up, whatever the folds found.
    fits = [1 - point.error / (front[0].error or 1.0) for point in front]
    factors = np.maximum(pooling @ slopes.clip(0, 1), fits).clip(0, 1)
    squares = pooling @ np.square(factors[:, None] * effects - aim)
    errors = squares @ weights
    excess = squares - squares[errors.argmin()] - (errors - errors.min())[:, None]
    standard = np.array([np.linalg.norm(np.bincount(tested.unit, row * weights)) for row in excess])
    margins = np.minimum(standard, _MAX_SHARE_GIVEN_UP * (errors[0] - errors.min()))
    return SizeChoice(errors, margins, factors, int(np.argmax(errors <= errors.min() + margins)))


def shrunk(expression: Expression, factor: float, mean: float) -> Expression:
    """The formula drawn towards the mean, as a ridge fit is, unless that would take more nodes."""
    weights, offset = (as_sum(expression) or Sum({})).scaled(factor)
    nodes = Sum(weights, offset + (1 - factor) * mean).nodes()
    return Expression(nodes) if weights and len(nodes) <= len(expression.nodes) else expression


def _pooling(front: Sequence[Point], n_units: int) -> Floats:
    """Averages over formulas that are alike, since among twenty sizes one is always lucky."""
    sizes = np.array([point.n_nodes for point in front])
    logs = np.log([max(point.error, 1e-300) for point in front]) * math.sqrt(n_units)
    gaps = np.maximum(
        np.abs(sizes[:, None] - sizes) / _UNLIKE_NODES, np.abs(logs[:, None] - logs) / _UNLIKE_ERROR
    )
    likeness = np.maximum(1 - gaps, 0) * ((sizes[:, None] == 1) == (sizes == 1))
    pooling: Floats = likeness / likeness.sum(axis=1, keepdims=True)
    return pooling


def choose_length(tried: Sequence[Convergence]) -> list[Convergence]:
    """Mark the best validation score among those that do not overfit, or else the least overfit."""
    sound = [one for one in tried if one.training_r2 - one.validation_r2 < _MAX_GAP]
    if sound:
        best = max(sound, key=lambda one: round(one.validation_r2, 4))
    else:
        best = min(tried, key=lambda one: one.training_r2 - one.validation_r2)
    return [one._replace(is_chosen=one is best) for one in tried]
