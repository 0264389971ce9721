"""Chooses the size of the formula, and the length of the search, by validation."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas_surrogate.formula.columns import Floats
from nas_surrogate.refitting.findings import Convergence
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.search.front import Point

_MAX_GAP = 0.05


class SizeChoice(NamedTuple):
    """For each size limit, the held-out error and its standard error against the best one."""

    errors: Floats
    standard_errors: Floats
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


def choose_size(predicted: Floats, tested: Problem, is_used: NDArray[np.bool_]) -> SizeChoice:
    """The smallest size within one standard error of the best.

    The error is that of the difference, over trials or architectures. That of each size alone
    would mostly measure how hard the rows are, which all sizes share.

    Args:
        predicted: A row per size limit, and a column per row of ``tested``.
        tested: The held-out rows.
        is_used: Which of them to go by.
    """
    weights = tested.weights * is_used / (tested.weights @ is_used)
    squares = np.nan_to_num(np.square(predicted - tested.y), nan=1e100, posinf=1e100)
    errors = squares @ weights
    excess = squares - squares[errors.argmin()] - (errors - errors.min())[:, None]
    standard = np.array([np.linalg.norm(np.bincount(tested.unit, row * weights)) for row in excess])
    return SizeChoice(errors, standard, int(np.argmax(errors <= errors.min() + standard)))


def choose_length(tried: Sequence[Convergence]) -> list[Convergence]:
    """Mark the best validation score among those that do not overfit, or else the least overfit."""
    sound = [one for one in tried if one.training_r2 - one.validation_r2 < _MAX_GAP]
    if sound:
        best = max(sound, key=lambda one: round(one.validation_r2, 4))
    else:
        best = min(tried, key=lambda one: one.training_r2 - one.validation_r2)
    return [one._replace(is_chosen=one is best) for one in tried]
