"""A cheap stand-in for a CNN: a ridge classifier on pooled edges and colours.

Raw pixels say little about what a CNN can do once objects move within the frame. This is a fixed
first layer with pooling, so its accuracy is the anchor that the baseline corrects.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

Matrix = NDArray[np.float32]
Labels = NDArray[np.int64]

_N_DIRECTIONS = 8
_FINE_CELLS, _COARSE_CELLS = 6, 3
_N_PARTS = 4
_BLOCK_IMAGES = 64


def probe_accuracies(images: Matrix, y: Labels) -> tuple[float, float]:
    """Held-out accuracy when fitted on the whole sample, and on a quarter. ``y`` is sorted."""
    blocks = [_describe(images[i : i + _BLOCK_IMAGES]) for i in range(0, len(y), _BLOCK_IMAGES)]
    groups = [np.concatenate(group) for group in zip(*blocks, strict=True)]
    groups = [group - group.mean(axis=0) for group in groups]
    points = np.hstack([group / max(np.linalg.norm(group), 1e-4) for group in groups])
    products = points.T @ points if points.shape[1] < len(y) else points @ points.T
    part = np.arange(len(y)) % _N_PARTS
    from_a_part = [
        (_classify(points[part == p], y[part == p], points[part != p]) == y[part != p]).mean()
        for p in np.unique(part)
    ]
    return 1 - leave_one_out_error(points, y, products), float(np.mean(from_a_part))


def smoothness(images: Matrix) -> float:
    """The correlation of neighbouring pixels: near 1 in photographs, near 0 in noise or a table."""
    some = images[:: 1 + len(images) // 500]
    centred = some - some.mean(axis=0)
    pairs = [(centred[..., 1:], centred[..., :-1]), (centred[..., 1:, :], centred[..., :-1, :])]
    shared = sum(float((a * b).sum()) for a, b in pairs)
    return shared / (sum(float((a * a + b * b).sum()) for a, b in pairs) / 2 or 1.0)


def _describe(images: Matrix) -> list[Matrix]:
    grey = images.mean(axis=1)
    edges = _edges(grey)
    halved = _pool(grey, *((side + 1) // 2 for side in grey.shape[1:]))
    groups = [
        np.sqrt(_pool(edges, _FINE_CELLS, _FINE_CELLS)),
        np.sqrt(_pool(edges, _COARSE_CELLS, _COARSE_CELLS)),
        np.sqrt(_pool(_edges(halved), _COARSE_CELLS + 1, _COARSE_CELLS + 1)),
        _pool(images, _FINE_CELLS, _FINE_CELLS),
    ]
    return [group.reshape(len(images), -1) for group in groups]


def _edges(grey: Matrix) -> Matrix:
    """How strongly brightness rises in each direction, beyond what it does in the next ones."""
    padded = np.pad(grey, ((0, 0), (1, 1), (1, 1)), mode="edge")
    across = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    down = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    angles = np.arange(_N_DIRECTIONS) * 2 * np.pi / _N_DIRECTIONS
    margin = np.cos(angles[1])
    filters = np.column_stack([np.cos(angles), np.sin(angles), np.full(_N_DIRECTIONS, -margin)])
    parts = np.stack([across, down, np.sqrt(across**2 + down**2)], axis=1)
    responses = filters.astype(np.float32) @ parts.reshape(len(grey), 3, -1)
    return np.maximum(responses, 0, out=responses).reshape(len(grey), -1, *grey.shape[1:])


def _pool(maps: Matrix, height: int, width: int) -> Matrix:
    """Means over overlapping triangular windows."""
    *outer, rows, columns = maps.shape
    narrowed = maps.reshape(-1, columns) @ _windows(columns, width).T
    return _windows(rows, height) @ narrowed.reshape(*outer, rows, -1)


def _windows(n_pixels: int, n_cells: int) -> Matrix:
    n_cells = min(n_cells, n_pixels)
    places = (np.arange(n_pixels) + 0.5) * n_cells / n_pixels - 0.5
    weights = (1 - np.abs(places - np.arange(n_cells)[:, None])).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def leave_one_out_error(points: Matrix, y: Labels, products: Matrix) -> float:
    """The leave-one-out error of a one-against-all ridge classifier, which needs only one fit.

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


def _classify(points: Matrix, y: Labels, others: Matrix) -> Labels:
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
