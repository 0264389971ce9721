"""The measures that need distances or a decomposition. They share one set of coordinates."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import fft, linalg

from nas_surrogate.dataset.pixel_measures import Labels, Matrix
from nas_surrogate.dataset.ridge import leave_one_out_error

# With no more images or pixels than this, every coordinate is kept and the measures are exact.
_EXACT_SIZE = 1024
_KEPT_VARIANCE = 0.995
_EXPLAINED_VARIANCE = 0.95
_BLOCK_ROWS = 256


class Geometry:
    """The sample as centred points.

    A large sample is first rotated by the cosine transform, which keeps distances and principal
    components. Photographs then have nearly all their variance in a third of the coordinates, and
    dropping the others makes the decomposition some thirty times cheaper.

    Args:
        images: NCHW, sorted by label.
        y: The labels, from 0 and with none left out.
        rng: Picks the interpolated points.
    """

    def __init__(self, images: Matrix, y: Labels, rng: np.random.Generator) -> None:
        centred = images - images.mean(axis=0, dtype=np.float64).astype(np.float32)
        is_exact = min(len(images), images[0].size) <= _EXACT_SIZE
        if not is_exact:
            centred = fft.dctn(centred, axes=(1, 2, 3), norm="ortho", overwrite_x=True)
        points = centred.reshape(len(images), -1)
        scatter = np.einsum("ij,ij->j", points, points).astype(np.float64)
        self._total = float(scatter.sum())
        if not is_exact:
            order = np.argsort(-scatter, kind="stable")
            needed = np.searchsorted(scatter[order].cumsum(), _KEPT_VARIANCE * self._total) + 1
            points = points.take(np.sort(order[: max(int(needed), _EXACT_SIZE)]), axis=1)
        self._points, self._y, self._rng = points, y, rng

    def n_components(self) -> int:
        """How many principal components explain 95% of the variance."""
        variances = linalg.eigvalsh(self._products, check_finite=False, driver="evd")[::-1]
        explained = variances.cumsum(dtype=np.float64)
        return int(np.searchsorted(explained, _EXPLAINED_VARIANCE * self._total)) + 1

    def linear_error(self) -> float:
        """The leave-one-out error of a ridge classifier."""
        return leave_one_out_error(self._points, self._y, self._products)

    def neighbour_error(self) -> float:
        """The share of images whose nearest other image is of another class."""
        same, other, _ = self._neighbours
        # A tie, as between copies of one image under two labels, tells nothing about the class.
        return float((other <= same).mean())

    def neighbour_ratio(self) -> float:
        """The distances to the nearest image of the same class over those to any other class."""
        same, other, _ = self._neighbours
        has_peer = np.isfinite(same)
        within, between = (np.sqrt(d[has_peer].clip(0)).sum() for d in (same, other))
        least = 1e-6 * np.sqrt(self._total * len(same))
        return float((within + least) / (between + least))

    def interpolated_error(self) -> float:
        """The share of points between two images of a class whose nearest image is not of it."""
        same, _, nearest = self._neighbours
        return float((self._y[nearest] != self._y)[np.isfinite(same)].mean())

    @cached_property
    def _products(self) -> Matrix:
        """The inner products of the columns or of the rows, whichever are fewer."""
        points = self._points
        return points.T @ points if points.shape[1] < len(points) else points @ points.T

    @cached_property
    def _neighbours(self) -> tuple[Matrix, Matrix, NDArray[np.intp]]:
        """Each image's squared distances to its own and to other classes, and which image is
        nearest to a point between it and a peer."""
        points, y = self._points, self._y
        gram = self._products if points.shape[1] >= len(points) else points @ points.T
        norms = gram.diagonal().copy()
        peers, shares = draw_interpolation(y, self._rng)
        same, other, nearest = [], [], []
        for start in range(0, len(y), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            # Inner products are linear, so those of a point between two images need no new ones.
            between = gram[peers[rows]] - gram[rows]
            between *= shares[rows, None]
            closeness = gram[rows] - norms / 2
            between += closeness
            nearest.append(between.argmax(axis=1))
            np.fill_diagonal(closeness[:, rows], -np.inf)
            is_same = y[rows, None] == y
            same.append(norms[rows] - 2 * closeness.max(axis=1, where=is_same, initial=-np.inf))
            closeness[is_same] = -np.inf
            other.append(norms[rows] - 2 * closeness.max(axis=1))
        return np.concatenate(same), np.concatenate(other), np.concatenate(nearest)


def draw_interpolation(y: Labels, rng: np.random.Generator) -> tuple[Labels, Matrix]:
    """For each image, another one of its class and how far to go towards it. ``y`` is sorted."""
    counts = np.bincount(y)
    size, first = counts[y], (counts.cumsum() - counts)[y]
    steps = 1 + (rng.random(len(y)) * (size - 1)).astype(np.int64)
    return first + (np.arange(len(y)) - first + steps) % size, rng.random(len(y), np.float32)
