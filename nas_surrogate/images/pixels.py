"""Images of any layout, mode, size and range, brought to one form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nas_surrogate.images.source import Array

# A shorter row is more likely a table's than a flattened image.
_MIN_FLAT_SIDE = 8


def channel_mover(shape: Sequence[int]) -> Callable[[Array], Array]:
    """A function that takes one image from an array of this shape to channels first."""
    if len(shape) == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1] >= _MIN_FLAT_SIDE**2:
        return lambda image: image.reshape(1, side, side)
    if len(shape) == 3 and all(shape):
        return lambda image: image[None]
    if len(shape) == 4 and all(shape) and min(shape[1], shape[3]) <= 4:
        return lambda image: np.moveaxis(image, -1, 0) if shape[3] <= shape[1] else image
    raise ValueError(
        f"its images have shape {tuple(shape)}, not (N, H, W), (N, H, W, C) or (N, C, H, W) "
        "with up to 4 channels"
    )


def from_pillow(image: Image.Image) -> Array:
    """Grey or RGB, channels first, with 8-bit and 16-bit images both from 0 to 1."""
    if image.mode == "F":
        return np.asarray(image)[None]
    if image.mode.startswith("I"):  # Pillow would clip these to 255 instead of scaling them.
        return np.asarray(image, dtype=np.float32)[None] / 65535
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if "A" in image.getbands() or "transparency" in image.info:
        # Dropping the alpha channel would turn a black drawing on nothing into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.moveaxis(np.atleast_3d(np.asarray(image.convert(mode), np.float32)), -1, 0) / 255


def shrink(image: Array, max_side: int) -> Array:
    """A float image of at most ``max_side`` pixels each way, in the same proportions."""
    _, height, width = image.shape
    scale = min(1.0, max_side / max(height, width))
    return _resize(image, max(1, round(height * scale)), max(1, round(width * scale)))


def _resize(image: Array, height: int, width: int) -> Array:
    image = image.astype(np.float32, copy=False)
    if image.shape[1:] == (height, width):
        return image
    return np.stack(
        [
            np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
            for plane in image
        ]
    )


def stack(images: list[Array]) -> NDArray[np.float32]:
    """One array, at the median size."""
    if len({len(image) for image in images}) > 1:  # Only some have an alpha channel, if any.
        images = [image[: 1 if len(image) < 3 else 3] for image in images]
    shapes = np.array([image.shape for image in images])
    height, width = np.median(shapes[:, 1:], axis=0).astype(int).tolist()
    x = np.empty((len(images), shapes[:, 0].max(), height, width), dtype=np.float32)
    for slot, image in zip(x, images, strict=True):
        slot[:] = _resize(image, height, width)  # A grey image fills every channel.
    return x


def to_unit_range(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Pixels from 0 to 1."""
    low, high = float(x.min()), float(x.max())
    # The slack is for the overshoot that interpolation leaves in images that were scaled to 0-1.
    if low > -0.25 and high < 1.25:
        return x.clip(0, 1)
    if low >= 0 and high < 256:
        return (x / np.float32(255)).clip(0, 1)
    # Standardised or 16-bit pixels have no agreed range.
    return ((x - np.float32(low)) / np.float32(high - low or 1)).clip(0, 1)
