"""What a user's own trials add to the shipped prediction: a Gaussian process (GP) of its errors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.checks import read_as, wrong_field
from nas_surrogate._internal.columns import Floats

_FARTHEST = 1e3
_BLOCK_ROWS = 4096
# Standard deviations before any trial. A wrong baseline mostly stretches accuracies, since a run
# that fails is at chance whatever the baseline, so the slope is freer than the level.
_LEVEL_SD, _SLOPE_SD = 0.03, 0.08
# In units of the spread: what like trials share, what one trial's reports share, and the rest.
_SHARED_SD, _RUN_SD, _NOISE_SD = 0.35, 0.3, 0.2
# How far the trials may move the logs of those three, and of the axes' lengths.
_LOG_SD = 0.7
_MAX_ITERATIONS = 25


class KernelAxis(NamedTuple):
    """A column as a coordinate: its distance from ``centre``, in units of ``length``."""

    column: str
    is_log: bool
    centre: float
    length: float

    def locate(self, columns: Mapping[str, Floats]) -> Floats:
        """An unknown value is at the centre."""
        with np.errstate(all="ignore"):
            values = np.log(columns[self.column]) if self.is_log else columns[self.column]
            return np.nan_to_num((values - self.centre) / self.length).clip(-_FARTHEST, _FARTHEST)


def _coordinates(axes: Sequence[KernelAxis], columns: Mapping[str, Floats]) -> Floats:
    """One point per row."""
    return np.column_stack([axis.locate(columns) for axis in axes])


def _rbf_kernel(a: Floats, b: Floats) -> Floats:
    """exp(-d²/2) for each pair of points at a distance d."""
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    return np.exp(-squares.clip(0) / 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Correction:
    """GP posterior mean of the residuals: intercept, slope and RBF terms.

    Attributes:
        level: The intercept.
        slope: Times ``height_above_chance``, the shipped prediction's share of the way from chance
            to the baseline.
        axes: What trials are compared by.
        points: The trials on those axes.
        weights: The weight of each one's RBF term, in units of ``spread``.
        widening: The factor on the width of intervals, in place of the description's.
        aliases: For some of Stage 2's inputs, the user's name for it.
        full_marks: 1, or 100 if the user's accuracies are percentages.
    """

    level: float
    slope: float
    axes: tuple[KernelAxis, ...]
    points: Floats
    weights: Floats
    widening: float = 1.0
    aliases: Mapping[str, str] = field(default_factory=dict)
    full_marks: float = 1.0

    def __call__(self, columns: Mapping[str, Floats]) -> Floats:
        """The change in each row's accuracy, from 0 to 1."""
        points = _coordinates(self.axes, columns)
        rbf_terms = np.empty(len(points))
        for start in range(0, len(points), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            rbf_terms[rows] = _rbf_kernel(points[rows], self.points) @ self.weights
        return (
            self.level + self.slope * columns["height_above_chance"] + columns["spread"] * rbf_terms
        )

    def to_json(self) -> dict[str, Any]:
        """The inverse of ``from_json``."""
        return {
            **vars(self),
            "axes": [axis._asdict() for axis in self.axes],
            "points": self.points.tolist(),
            "weights": self.weights.tolist(),
            "aliases": dict(self.aliases),
        }

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raises ``ValueError`` on a malformed one."""
        scalars = dict.fromkeys(("level", "slope", "widening", "full_marks"), float)
        arrays = {"axes": list[KernelAxis], "points": list[list[float]], "weights": list[float]}
        read = read_as({**scalars, **arrays, "aliases": Mapping[str, str]}, "correction", value)
        axes, points, weights = (read.pop(name) for name in arrays)
        if not min((axis.length for axis in axes), default=0) > 0:
            raise wrong_field("correction.axes", "one or more, with lengths above 0", axes)
        if len(points) != len(weights) or {*map(len, points)} != {len(axes)}:
            raise wrong_field("correction.points", "one for each weight, on all the axes", points)
        if read["widening"] < 0 or read["full_marks"] < 1:
            raise wrong_field("correction", "of widening from 0 and full_marks from 1", read)
        numbers = np.r_[[read[name] for name in scalars], weights, np.ravel(points)]
        if (largest := float(np.abs(numbers).max())) > 1e9:
            raise wrong_field("The size of each number of correction", "at most 1e9", largest)
        return cls(axes=tuple(axes), points=np.array(points), weights=np.array(weights), **read)


def fit_correction(
    columns: Mapping[str, Floats],
    residuals: Floats,
    run: NDArray[np.intp],
    axes: Sequence[KernelAxis],
    prior_scale: float,
) -> Correction:
    """Fit the GP by maximum a posteriori. With few trials its hyperparameters stay at the prior's.

    Args:
        columns: What the axes read, with ``spread`` and ``height_above_chance``.
        residuals: Each row's accuracy less its prediction.
        run: Each row's trial.
        axes: With the lengths to expect.
        prior_scale: A factor on how wrong the baseline is expected to be.
    """
    from scipy import linalg, optimize  # Loading a surrogate should not wait for SciPy.

    spread, height = columns["spread"], columns["height_above_chance"]
    level_variance, slope_variance = (prior_scale * _LEVEL_SD) ** 2, (prior_scale * _SLOPE_SD) ** 2
    affine = level_variance + slope_variance * np.outer(height, height)
    scales = np.outer(spread, spread)
    within_run, noise = scales * (run[:, None] == run), np.diag(spread**2)
    unscaled = _coordinates(axes, columns)

    def unpack(logs: Floats) -> tuple[Floats, Floats, list[Floats]]:
        variances = (np.exp(logs[:3]) * (_SHARED_SD, _RUN_SD, _NOISE_SD)) ** 2
        points = unscaled / np.exp(logs[3:])
        shapes = (scales * _rbf_kernel(points, points), within_run, noise)
        return variances, points, [v * shape for v, shape in zip(variances, shapes, strict=True)]

    def loss_and_gradient(logs: Floats) -> tuple[float, Floats]:
        _, points, parts = unpack(logs)
        root = linalg.cho_factor(affine + sum(parts))
        inverse = linalg.cho_solve(root, np.eye(len(run)))
        weights = inverse @ residuals
        loss = residuals @ weights / 2 + np.log(root[0].diagonal()).sum()
        pull = inverse - np.outer(weights, weights)
        shared = pull * parts[0]
        by_length = shared.sum(axis=1) @ points**2 - (points * (shared @ points)).sum(axis=0)
        gradient = np.r_[[(pull * part).sum() for part in parts], by_length]
        return loss + logs @ logs / (2 * _LOG_SD**2), gradient + logs / _LOG_SD**2

    logs = optimize.minimize(
        loss_and_gradient,
        np.zeros(3 + len(axes)),
        jac=True,
        bounds=optimize.Bounds(-3, 3),
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-4},
    ).x
    variances, points, parts = unpack(logs)
    weights = linalg.cho_solve(linalg.cho_factor(affine + sum(parts)), residuals)
    return Correction(
        level=float(level_variance * weights.sum()),
        slope=float(slope_variance * height @ weights),
        axes=tuple(
            axis._replace(length=axis.length * float(factor))
            for axis, factor in zip(axes, np.exp(logs[3:]), strict=True)
        ),
        points=points,
        weights=variances[0] * spread * weights,
    )
