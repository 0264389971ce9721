"""The fifteen complexity measures of a sample of images, each one timed."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import fft, linalg

from nas_surrogate.dataset.images import Images
from nas_surrogate.dataset.probe import (
    Labels,
    Matrix,
    leave_one_out_error,
    probe_accuracies,
    smoothness,
)

MEASURES = (
    "mean_variance",
    "mean_covariance",
    "max_fisher_ratio",
    "overlap_volume",
    "feature_efficiency",
    "linear_error",
    "neighbour_error",
    "neighbour_ratio",
    "interpolated_error",
    "pca_components",
    "pca_per_feature",
    "pca_per_point",
    "features_per_point",
    "class_entropy",
    "imbalance_ratio",
)
PROBES = ("probe_accuracy", "quarter_accuracy", "smoothness")
STEPS = (*MEASURES, "probe")

_Result = TypeVar("_Result")


class TimedMeasures(NamedTuple):
    """The value of each of ``MEASURES`` and ``PROBES``, and the seconds of each step.

    Work that several measures share counts for the first of them.
    """

    values: dict[str, float]
    seconds: dict[str, float]


def measure(sample: Images, seed: int) -> TimedMeasures:
    """Measure a sample in which some class has two images, and some two images differ."""
    values: dict[str, float] = {}
    seconds: dict[str, float] = {}

    def timed(name: str, work: Callable[[], _Result]) -> _Result:
        start = time.perf_counter()
        result = work()
        seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
        return result

    images, y = timed("mean_variance", lambda: in_canonical_order(sample))
    n_points, n_features = len(y), images[0].size
    pixels = timed("mean_variance", lambda: PixelStatistics(images.reshape(n_points, -1), y))
    geometry = timed("linear_error", lambda: Geometry(images, y, np.random.default_rng(seed)))
    steps: dict[str, Callable[[], float]] = {
        "mean_variance": pixels.mean_variance,
        "mean_covariance": pixels.mean_covariance,
        "max_fisher_ratio": pixels.max_fisher_ratio,
        "overlap_volume": pixels.overlap_volume,
        "feature_efficiency": pixels.feature_efficiency,
        "linear_error": geometry.linear_error,
        "neighbour_error": geometry.neighbour_error,
        "neighbour_ratio": geometry.neighbour_ratio,
        "interpolated_error": geometry.interpolated_error,
        "pca_components": geometry.n_components,
        "pca_per_feature": lambda: values["pca_components"] / n_features,
        "pca_per_point": lambda: values["pca_components"] / n_points,
        "features_per_point": lambda: n_features / n_points,
        "class_entropy": lambda: _class_entropy(sample.counts),
        "imbalance_ratio": lambda: _imbalance_ratio(sample.counts),
    }
    for name in MEASURES:
        values[name] = float(timed(name, steps[name]))
    probes = timed("probe", lambda: (*probe_accuracies(images, y), smoothness(images)))
    values.update(zip(PROBES, probes, strict=True))
    return TimedMeasures(values, {name: seconds[name] for name in STEPS})


def in_canonical_order(sample: Images) -> tuple[Matrix, Labels]:
    """Sorted by class, and by content, so that neither names nor order change a measure."""
    keys = np.array([zlib.crc32((image * 255 + 0.5).astype(np.uint8)) for image in sample.x])
    least_keys = np.full(len(sample.classes), keys.max())
    np.minimum.at(least_keys, sample.y, keys)
    y = least_keys.argsort(kind="stable").argsort()[sample.y]
    order = np.lexsort((keys, y))
    return sample.x[order], y[order]


# Pixels run from 0 to 1. Less variance than this is rounding, and would make a ratio infinite.
_LEAST_VARIANCE = 1e-9


class PixelStatistics:
    """Each class's sums and extremes of each pixel, gathered once for five measures.

    Args:
        x: One row per image, sorted by label.
        y: The labels, from 0 and with none left out.
    """

    def __init__(self, x: Matrix, y: Labels) -> None:
        self._x = x
        self._counts = np.bincount(y)
        self._classes = np.split(x, self._counts.cumsum()[:-1])
        means = np.array([rows.mean(axis=0, dtype=np.float64) for rows in self._classes])
        self._between = self._counts @ (means - self._counts @ means / len(x)) ** 2
        self._within = np.zeros(x.shape[1])
        for rows, mean in zip(self._classes, means.astype(np.float32), strict=True):
            self._within += np.square(rows - mean).sum(axis=0)

    def mean_variance(self) -> float:
        """The mean over pixels of their variance."""
        return float((self._between + self._within).mean() / (len(self._x) - 1))

    def mean_covariance(self) -> float:
        """The mean over pairs of different pixels, without making their matrix."""
        n_pixels = self._x.shape[1]
        # The variance of a sum is the sum of all covariances.
        total = self._x.sum(axis=1, dtype=np.float64).var(ddof=1)
        return float((total / n_pixels - self.mean_variance()) / max(n_pixels - 1, 1))

    def max_fisher_ratio(self) -> float:
        """The greatest ratio of one pixel's scatter between classes to that within them."""
        least = _LEAST_VARIANCE * len(self._x)
        return float((self._between / np.maximum(self._within, least)).max())

    def overlap_volume(self) -> float:
        """The share of the bounding box that a class shares with the rest, per dimension.

        It is the volume's root, since the volume itself underflows on thousands of pixels.
        """
        span = np.ptp(self._x, axis=0)
        if not (varies := span > 0).any():
            return 1.0
        low, high = self._overlap
        with np.errstate(divide="ignore"):
            logs = np.log((high - low).clip(0)[:, varies] / span[varies])
        return float(np.exp(logs.mean(axis=1, dtype=np.float64)).mean())

    def feature_efficiency(self) -> float:
        """The share of images that the best single pixel places in or out of a class for sure."""
        low, high = (np.ascontiguousarray(bound.T) for bound in self._overlap)
        columns = np.ascontiguousarray(self._x.T)
        columns.sort(axis=1)
        inside = [
            column.searchsorted(upper, "right") - column.searchsorted(lower)
            for column, lower, upper in zip(columns, low, high, strict=True)
        ]
        return float(1 - np.min(inside, axis=0).clip(0).mean() / len(self._x))

    @cached_property
    def _overlap(self) -> tuple[Matrix, Matrix]:
        """For each class and pixel, the range that both it and the other classes reach."""
        lows = np.array([rows.min(axis=0) for rows in self._classes])
        highs = np.array([rows.max(axis=0) for rows in self._classes])
        # The rest reach the overall extreme, unless the class holds it: then they reach the next.
        lowest, highest = np.partition(lows, 1, axis=0)[:2], np.partition(highs, -2, axis=0)[-2:]
        rest_lows = np.where(lows == lowest[0], lowest[1], lowest[0])
        rest_highs = np.where(highs == highest[1], highest[0], highest[1])
        return np.maximum(lows, rest_lows), np.minimum(highs, rest_highs)


def _class_entropy(counts: Labels) -> float:
    """The entropy of the labels over its greatest possible value: 1 for equal classes."""
    shares = counts / counts.sum()
    return float(-(shares @ np.log(shares)) / np.log(len(counts)))


def _imbalance_ratio(counts: Labels) -> float:
    """The size of the largest class over that of the smallest."""
    return float(counts.max() / counts.min())


# With no more images or pixels than this, every coordinate is kept and the measures are exact.
_EXACT_SIZE = 1024
_KEPT_VARIANCE = 0.995
_EXPLAINED_VARIANCE = 0.95
_BLOCK_ROWS = 256


class Geometry:
    """The measures that need distances or a decomposition, on one set of centred points.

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
