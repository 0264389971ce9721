"""The fifteen complexity measures of a sample of images, each one timed."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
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

# Pixels run from 0 to 1. Less variance than this is rounding, and would make a ratio infinite.
_LEAST_VARIANCE = 1e-9
# With no more images or pixels than this, every coordinate is kept and the measures are exact.
_EXACT_SIZE = 1024
_KEPT_VARIANCE = 0.995
_EXPLAINED_VARIANCE = 0.95
_BLOCK_ROWS = 256


class TimedMeasures(NamedTuple):
    """The value of each of ``MEASURES`` and ``PROBES``, and the seconds of each step.

    Work that several measures share counts for the first of them.
    """

    values: dict[str, float]
    seconds: dict[str, float]


def measure(sample: Images, seed: int) -> TimedMeasures:
    """Measure a sample in which some class has two images, and some two images differ."""
    values, seconds, start = {}, dict.fromkeys(STEPS, 0.0), time.perf_counter()
    for name, value in _all_measures(sample, seed):
        values[name], now = float(value), time.perf_counter()
        seconds[name if name in MEASURES else "probe"] += now - start
        start = now
    return TimedMeasures(values, seconds)


def _all_measures(sample: Images, seed: int) -> Iterator[tuple[str, float]]:
    """Each name and value, as soon as it is known."""
    images, y = in_canonical_order(sample)
    n_points, n_features = len(y), images[0].size
    yield from _of_pixels(images.reshape(n_points, -1), y)

    points, total = centred_points(images)
    # The inner products of the columns or of the rows, whichever are fewer.
    is_tall = points.shape[1] < n_points
    products = points.T @ points if is_tall else points @ points.T
    yield "linear_error", leave_one_out_error(points, y, products)
    gram = points @ points.T if is_tall else products
    yield from _of_neighbours(gram, y, total, np.random.default_rng(seed))

    # How many principal components explain 95% of the variance.
    variances = linalg.eigvalsh(products, check_finite=False, driver="evd")[::-1]
    explained = variances.cumsum(dtype=np.float64)
    n_components = int(np.searchsorted(explained, _EXPLAINED_VARIANCE * total)) + 1
    yield "pca_components", n_components
    yield "pca_per_feature", n_components / n_features
    yield "pca_per_point", n_components / n_points
    yield "features_per_point", n_features / n_points

    # The entropy of the labels over its greatest possible value: 1 for equal classes.
    shares = sample.counts / sample.counts.sum()
    yield "class_entropy", -(shares @ np.log(shares)) / np.log(len(shares))
    yield "imbalance_ratio", sample.counts.max() / sample.counts.min()
    yield from zip(PROBES, (*probe_accuracies(images, y), smoothness(images)), strict=True)


def in_canonical_order(sample: Images) -> tuple[Matrix, Labels]:
    """Sorted by class, and by content, so that neither names nor order change a measure."""
    keys = np.array([zlib.crc32((image * 255 + 0.5).astype(np.uint8)) for image in sample.x])
    least_keys = np.full(len(sample.classes), keys.max())
    np.minimum.at(least_keys, sample.y, keys)
    y = least_keys.argsort(kind="stable").argsort()[sample.y]
    order = np.lexsort((keys, y))
    return sample.x[order], y[order]


def _of_pixels(x: Matrix, y: Labels) -> Iterator[tuple[str, float]]:
    """The measures that need only each class's sums and extremes of each pixel.

    Args:
        x: One row per image, sorted by label.
        y: The labels, from 0 and with none left out.
    """
    (n_images, n_pixels), counts = x.shape, np.bincount(y)
    classes = np.split(x, counts.cumsum()[:-1])
    means = np.array([rows.mean(axis=0, dtype=np.float64) for rows in classes])
    between, within = counts @ (means - counts @ means / n_images) ** 2, np.zeros(n_pixels)
    for rows, mean in zip(classes, means.astype(np.float32), strict=True):
        within += np.square(rows - mean).sum(axis=0)
    variance = (between + within).mean() / (n_images - 1)
    yield "mean_variance", variance
    # The variance of a sum is the sum of all covariances, so their matrix is not needed.
    total = x.sum(axis=1, dtype=np.float64).var(ddof=1)
    yield "mean_covariance", (total / n_pixels - variance) / max(n_pixels - 1, 1)
    # The greatest ratio of one pixel's scatter between classes to that within them.
    yield "max_fisher_ratio", (between / np.maximum(within, _LEAST_VARIANCE * n_images)).max()

    # The share of the bounding box that a class shares with the rest, per dimension. It is the
    # volume's root, since the volume itself underflows on thousands of pixels.
    (low, high), span = _overlap(classes), np.ptp(x, axis=0)
    with np.errstate(divide="ignore"):
        logs = np.log((high - low).clip(0)[:, span > 0] / span[span > 0])
    yield "overlap_volume", np.exp(logs.mean(axis=1, dtype=np.float64)).mean() if span.any() else 1

    # The share of images that the best single pixel places in or out of a class for sure.
    columns, low, high = (np.array(rows.T, order="C") for rows in (x, low, high))
    columns.sort(axis=1)
    inside = [
        column.searchsorted(upper, "right") - column.searchsorted(lower)
        for column, lower, upper in zip(columns, low, high, strict=True)
    ]
    yield "feature_efficiency", 1 - np.min(inside, axis=0).clip(0).mean() / n_images


def _overlap(classes: list[Matrix]) -> tuple[Matrix, Matrix]:
    """For each class and pixel, the range that both it and the other classes reach."""
    lows = np.array([rows.min(axis=0) for rows in classes])
    highs = np.array([rows.max(axis=0) for rows in classes])
    # The rest reach the overall extreme, unless the class holds it: then they reach the next.
    lowest, highest = np.partition(lows, 1, axis=0)[:2], np.partition(highs, -2, axis=0)[-2:]
    rest_lows = np.where(lows == lowest[0], lowest[1], lowest[0])
    rest_highs = np.where(highs == highest[1], highest[0], highest[1])
    return np.maximum(lows, rest_lows), np.minimum(highs, rest_highs)


def centred_points(images: Matrix) -> tuple[Matrix, float]:
    """A point for each image, for distances and the decomposition, and the images' total scatter.

    A large sample is first rotated by the cosine transform, which keeps distances and principal
    components. Photographs then have nearly all their variance in a third of the coordinates, and
    dropping the others makes the decomposition some thirty times cheaper.
    """
    centred = images - images.mean(axis=0, dtype=np.float64).astype(np.float32)
    is_exact = min(len(images), images[0].size) <= _EXACT_SIZE
    if not is_exact:
        centred = fft.dctn(centred, axes=(1, 2, 3), norm="ortho", overwrite_x=True)
    points = centred.reshape(len(images), -1)
    scatter = np.einsum("ij,ij->j", points, points).astype(np.float64)
    if not is_exact:
        order = np.argsort(-scatter, kind="stable")
        needed = np.searchsorted(scatter[order].cumsum(), _KEPT_VARIANCE * scatter.sum()) + 1
        points = points.take(np.sort(order[: max(int(needed), _EXACT_SIZE)]), axis=1)
    return points, float(scatter.sum())


def _of_neighbours(
    gram: Matrix, y: Labels, total: float, rng: np.random.Generator
) -> Iterator[tuple[str, float]]:
    """The measures of nearest images, from the points' inner products and total scatter."""
    norms, (peers, shares) = gram.diagonal().copy(), draw_interpolation(y, rng)
    # Each image's squared distances to its own and to other classes, and which image is nearest
    # to a point between it and a peer.
    same, other, nearest = np.empty_like(norms), np.empty_like(norms), np.empty_like(y)
    for start in range(0, len(y), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        # Inner products are linear, so those of a point between two images need no new ones.
        between = gram[peers[rows]] - gram[rows]
        between *= shares[rows, None]
        closeness = gram[rows] - norms / 2
        between += closeness
        nearest[rows] = between.argmax(axis=1)
        np.fill_diagonal(closeness[:, rows], -np.inf)
        is_same = y[rows, None] == y
        same[rows] = norms[rows] - 2 * closeness.max(axis=1, where=is_same, initial=-np.inf)
        closeness[is_same] = -np.inf
        other[rows] = norms[rows] - 2 * closeness.max(axis=1)
    # A tie, as between copies of one image under two labels, tells nothing about the class.
    yield "neighbour_error", (other <= same).mean()
    has_peer, least = np.isfinite(same), 1e-6 * np.sqrt(total * len(y))
    within, across = (np.sqrt(squares[has_peer].clip(0)).sum() for squares in (same, other))
    yield "neighbour_ratio", (within + least) / (across + least)
    yield "interpolated_error", (y[nearest] != y)[has_peer].mean()


def draw_interpolation(y: Labels, rng: np.random.Generator) -> tuple[Labels, Matrix]:
    """For each image, another one of its class and how far to go towards it. ``y`` is sorted."""
    counts = np.bincount(y)
    size, first = counts[y], (counts.cumsum() - counts)[y]
    steps = 1 + (rng.random(len(y)) * (size - 1)).astype(np.int64)
    return first + (np.arange(len(y)) - first + steps) % size, rng.random(len(y), np.float32)
