"""The measures that look at one pixel at a time, or only at the labels."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]
Labels = NDArray[np.int64]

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


def class_entropy(counts: Labels) -> float:
    """The entropy of the labels over its greatest possible value: 1 for equal classes."""
    shares = counts / counts.sum()
    return float(-(shares @ np.log(shares)) / np.log(len(counts)))


def imbalance_ratio(counts: Labels) -> float:
    """The size of the largest class over that of the smallest."""
    return float(counts.max() / counts.min())
