"""Fits a Gaussian process to what a dataset's surrogate got wrong about a user's trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import linalg, optimize

from nas_surrogate._internal.columns import Floats
from nas_surrogate.dataset.correction import Axis, Correction, locate, similarity
from nas_surrogate.refitting.observations import Rows

# Standard deviations before any trial. A wrong baseline mostly stretches accuracies, since a run
# that fails is at chance whatever the baseline, so the slope is freer than the level.
_LEVEL_SD, _SLOPE_SD = 0.03, 0.08
# In units of the spread: what like trials share, what one trial's reports share, and the rest.
_SHARED_SD, _RUN_SD, _NOISE_SD = 0.35, 0.3, 0.2
# How far the trials may move the logs of those three, and of the axes' lengths.
_LOG_SD = 0.7
_MAX_ITERATIONS = 25


def fit_correction(
    columns: Mapping[str, Floats], residuals: Floats, run: Rows, axes: Sequence[Axis], doubt: float
) -> Correction:
    """The most probable process, which with few trials is the one assumed before them.

    Args:
        columns: What the axes read, with ``spread`` and ``height_above_chance``.
        residuals: Each row's accuracy less its prediction.
        run: Each row's trial.
        axes: With the lengths to expect.
        doubt: A factor on how wrong the baseline is expected to be.
    """
    spread, height = columns["spread"], columns["height_above_chance"]
    level_variance, slope_variance = (doubt * _LEVEL_SD) ** 2, (doubt * _SLOPE_SD) ** 2
    affine = level_variance + slope_variance * np.outer(height, height)
    scales = np.outer(spread, spread)
    within_run, noise = scales * (run[:, None] == run), np.diag(spread**2)
    unscaled = locate(axes, columns)

    def unpack(logs: Floats) -> tuple[Floats, Floats, list[Floats]]:
        variances = (np.exp(logs[:3]) * (_SHARED_SD, _RUN_SD, _NOISE_SD)) ** 2
        points = unscaled / np.exp(logs[3:])
        shapes = (scales * similarity(points, points), within_run, noise)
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
