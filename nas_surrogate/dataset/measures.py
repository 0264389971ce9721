"""From a sample to its fifteen complexity measures, each one timed."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from nas_surrogate.dataset.geometry import Geometry
from nas_surrogate.dataset.images import Images
from nas_surrogate.dataset.pixel_measures import (
    Labels,
    Matrix,
    PixelStatistics,
    class_entropy,
    imbalance_ratio,
)
from nas_surrogate.dataset.probe import probe_accuracies, smoothness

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


class Measured(NamedTuple):
    """The value of each of ``MEASURES`` and ``PROBES``, and the seconds of each step.

    Work that several measures share counts for the first of them.
    """

    values: dict[str, float]
    seconds: dict[str, float]


def measure(sample: Images, seed: int) -> Measured:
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
        "class_entropy": lambda: class_entropy(sample.counts),
        "imbalance_ratio": lambda: imbalance_ratio(sample.counts),
    }
    for name in MEASURES:
        values[name] = float(timed(name, steps[name]))
    probes = timed("probe", lambda: (*probe_accuracies(images, y), smoothness(images)))
    values.update(zip(PROBES, probes, strict=True))
    return Measured(values, {name: seconds[name] for name in STEPS})


def in_canonical_order(sample: Images) -> tuple[Matrix, Labels]:
    """Sorted by class, and by content, so that neither names nor order change a measure."""
    keys = np.array([zlib.crc32((image * 255 + 0.5).astype(np.uint8)) for image in sample.x])
    least_keys = np.full(len(sample.classes), keys.max())
    np.minimum.at(least_keys, sample.y, keys)
    y = least_keys.argsort(kind="stable").argsort()[sample.y]
    order = np.lexsort((keys, y))
    return sample.x[order], y[order]
