"""What every way of keeping images is opened as."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Picture(NamedTuple):
    """One image, channels first.

    ``size`` is its height and width if it was decoded smaller, and ``label`` its class if only
    reading it can tell that for sure. ``dtype`` is that of its pixels before they were shrunk.
    """

    pixels: Array
    size: tuple[int, int] | None = None
    label: Any = None
    dtype: np.dtype[Any] | None = None


class Source(NamedTuple):
    """Every image's label, and a way to read some of the images.

    ``labels`` is the number of images if they cannot be had without reading them all. ``read``
    takes rising indices and yields None for an unreadable image. ``names`` are the names of
    integer labels. ``kept`` are the rising indices that can still be read, if not all can.
    """

    labels: Array | int
    read: Callable[[Sequence[int]], Iterable[Picture | None]]
    names: Sequence[Any] = ()
    kept: Array | None = None


def flat_labels(labels: Array) -> Array:
    """One whole number or name per image, from a list, a column or one-hot rows."""
    if labels.dtype.hasobject:
        values = labels.ravel().tolist()
        if missing := [v for v in values if not _is_label(v)]:
            raise ValueError(f"its label {missing[0]!r:.40} is not a whole number or a name")
        labels = np.array(values).reshape(labels.shape)
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        # Smoothed rows are as good, but rows that name two classes or none are not.
        if not ((labels >= 0).all() and np.allclose(labels.sum(axis=1), 1, atol=0.01)):
            raise ValueError(f"its labels of shape {labels.shape} are not one-hot, one class each")
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"its labels have shape {labels.shape}, not one per image")
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == labels.round())
        if not whole.all():
            raise ValueError(f"its label {labels[~whole][0]} is not a whole number or a name")
        labels = labels.astype(np.int64)
    return labels


def _is_label(value: object) -> bool:
    if isinstance(value, float):  # Among names, NaN would become the class "nan".
        return value.is_integer()
    return isinstance(value, str | bytes | int | np.generic)
