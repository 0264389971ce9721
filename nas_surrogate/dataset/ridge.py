"""A one-against-all ridge classifier, whose leave-one-out error needs only one fit."""

from __future__ import annotations

import numpy as np
from scipy import linalg

from nas_surrogate.dataset.pixel_measures import Labels, Matrix


def leave_one_out_error(points: Matrix, y: Labels, products: Matrix) -> float:
    """The share of points that a classifier fitted on all the others gets wrong.

    Args:
        points: Centred, one per row.
        y: Their labels, from 0.
        products: The inner products of the columns or of the rows, whichever are fewer.
    """
    n_points = len(points)
    targets = _one_hot(y, int(y.max()) + 1)
    centred = targets - targets.mean(axis=0)
    root, penalty = _factor(products, n_points)
    if len(products) < n_points:
        whitened = linalg.solve_triangular(root, points.T, lower=True, check_finite=False)
        residuals = centred - whitened.T @ (whitened @ centred)
        unexplained = 1 - np.einsum("ij,ij->j", whitened, whitened)
    else:
        inverse, _ = linalg.lapack.strtri(root, lower=True)
        residuals = penalty * (inverse.T @ (inverse @ centred))
        unexplained = penalty * np.einsum("ij,ij->j", inverse, inverse)
    scores = targets - residuals / (unexplained - 1 / n_points)[:, None]
    return float((scores.argmax(axis=1) != y).mean())


def classify(points: Matrix, y: Labels, others: Matrix) -> Labels:
    """The labels that a classifier fitted on ``points`` gives to ``others``."""
    middle = points.mean(axis=0)
    points = points - middle
    targets = _one_hot(y, int(y.max()) + 1)
    root, _ = _factor(points.T @ points, len(points))
    weights = linalg.cho_solve((root, True), points.T @ targets, check_finite=False)
    return ((others - middle) @ weights + targets.mean(axis=0)).argmax(axis=1)


def _factor(products: Matrix, n_points: int) -> tuple[Matrix, float]:
    """The penalty is a point's mean squared length, so that the scale of the pixels is moot."""
    penalty = float(products.trace()) / n_points or 1.0
    penalised = products.copy()
    penalised.flat[:: len(products) + 1] += penalty
    return linalg.cholesky(penalised.T, lower=True, overwrite_a=True, check_finite=False), penalty


def _one_hot(y: Labels, n_classes: int) -> Matrix:
    return (y[:, None] == np.arange(n_classes)).astype(np.float32)
