"""The one form that every source of images is brought to: its reader, labels and pixels."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array: TypeAlias = NDArray[Any]

# So many failures before any success are a fault of the source, not of some of its images.
_MAX_FIRST_FAILURES = 20


class Picture(NamedTuple):
    """One image, channels first.

    ``size`` is its height and width if it was decoded smaller, and ``label`` its class if only
    reading it can tell that for sure. ``dtype`` is that of its pixels before they were shrunk.
    """

    pixels: Array
    size: tuple[int, int] | None = None
    label: Any = None
    dtype: np.dtype[Any] | None = None


class ImageSource(NamedTuple):
    """Every image's label, and a way to read some of the images.

    ``labels`` is the number of images if they cannot be had without reading them all. ``read``
    takes rising indices and yields None for an unreadable image. ``names`` are the names of
    integer labels. ``kept`` are the rising indices that can still be read, if not all can.
    """

    labels: Array | int
    read: Callable[[Sequence[int]], Iterable[Picture | None]]
    names: Sequence[Any] = ()
    kept: Array | None = None


def one_by_one(
    read: Callable[[int], Picture], name: Callable[[int], str]
) -> Callable[[Sequence[int]], Iterator[Picture | None]]:
    """A reader that leaves out the images that it cannot read, and names each in a warning."""

    def read_all(indices: Sequence[int]) -> Iterator[Picture | None]:
        failures = []
        for count, index in enumerate(indices, 1):
            try:
                yield read(index)
            except Exception as error:  # It runs decoders and the user's code.
                failures.append(f"{name(index)}: {type(error).__name__}: {error}")
                if len(failures) == count == min(_MAX_FIRST_FAILURES, len(indices)):
                    raise ValueError(f"Cannot read {failures[0]}") from error
                yield None
        for failure in failures:
            warnings.warn(f"Left out the unreadable {failure}", stacklevel=1)

    return read_all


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


# A shorter row is more likely a table's than a flattened image.
_MIN_FLAT_SIDE = 8
# Images that never reach this share of 1 or 255 are on another scale, such as 0 to 16.
_LEAST_PEAK = 1 / 8
# Interpolation overshoots a range by up to this share of it, and this share of the pixels' spread.
_OVERSHOOT, _OVERSHOOT_IN_SDS = 0.25, 0.1


def channel_mover(shape: Sequence[int]) -> Callable[[Array], Array]:
    """A function that takes one image from an array of this shape to channels first."""
    if len(shape) == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1] >= _MIN_FLAT_SIDE**2:
        return lambda image: image.reshape(1, side, side)
    if len(shape) == 3 and all(shape):
        return lambda image: image[None]
    if len(shape) == 4 and all(shape) and min(shape[1], shape[3]) <= 4:
        first, last = ((n not in (1, 3), n) for n in (shape[1], shape[3]))
        is_last = last <= first
        return lambda image: np.moveaxis(image, -1, 0) if is_last else image
    raise ValueError(
        f"its images have shape {tuple(shape)}, not (N, H, W), (N, H, W, C) or (N, C, H, W) "
        "with up to 4 channels and at least one image"
    )


def from_pillow(image: Image.Image) -> Array:
    """Grey or RGB, channels first. 16-bit images run from 0 to 1."""
    if image.mode == "F":
        return np.asarray(image)[None]
    if image.mode.startswith("I"):  # Pillow would clip these to 255 instead of scaling them.
        return np.asarray(image, dtype=np.float32)[None] / 65535
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if "A" in image.getbands() or "transparency" in image.info:
        # Dropping the alpha channel would turn a black drawing on nothing into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.moveaxis(np.atleast_3d(np.asarray(image.convert(mode))), -1, 0)


def shrink(image: Array, max_side: int) -> Array:
    """A float copy of at most ``max_side`` pixels each way, in the same proportions."""
    _, height, width = image.shape
    scale = min(1.0, max_side / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    image = image.astype(np.float32)  # A Dataset may fill the same buffer again.
    if scale < 1 and image.max() <= 1:
        # So that it rounds just as it would from 0 to 255: the measures order images by content.
        return _resize(image * 255, *size) / 255
    return _resize(image, *size)


def _resize(image: Array, height: int, width: int) -> Array:
    if image.shape[1:] == (height, width):
        return image
    return np.stack(
        [
            np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
            for plane in image
        ]
    )


def stack(sample: Sequence[Picture]) -> NDArray[np.float32]:
    """One array, at the median size and with pixels from 0 to 1."""
    # Beside 8-bit images, float ones may run to 1 or to 255, so each type is judged alone.
    types = {picture.dtype for picture in sample}
    ranges = {one: _range([p.pixels for p in sample if p.dtype == one]) for one in types}
    images = [((p.pixels - ranges[p.dtype][0]) / ranges[p.dtype][1]).clip(0, 1) for p in sample]
    if len({len(image) for image in images}) > 1:  # Only some have an alpha channel, if any.
        images = [image[: 1 if len(image) < 3 else 3] for image in images]
    shapes = np.array([image.shape for image in images])
    height, width = np.median(shapes[:, 1:], axis=0).astype(int).tolist()
    x = np.empty((len(images), shapes[:, 0].max(), height, width), dtype=np.float32)
    for slot, image in zip(x, images, strict=True):
        slot[:] = _resize(image, height, width)  # A grey image fills every channel.
    return x


def _range(images: list[Array]) -> tuple[np.float32, np.float32]:
    """The pixel that becomes 0, and how far above it is the one that becomes 1."""
    pixels = np.concatenate([image.ravel() for image in images])
    low, high = float(pixels.min()), float(pixels.max())
    top = 1 if high < 1 + _OVERSHOOT else 255
    # They may run from 0 to the top, but for the overshoot that interpolation leaves.
    if low > -_OVERSHOOT * top and _LEAST_PEAK * top < high < (1 + _OVERSHOOT) * top:
        lost = np.square(pixels - pixels.clip(0, top)).mean() ** 0.5 if low < 0 or high > top else 0
        if not lost or lost < _OVERSHOOT_IN_SDS * pixels.std():
            low, high = 0, top
    # Standardised or 16-bit pixels have no agreed range.
    return np.float32(low), np.float32(high - low or 1)
