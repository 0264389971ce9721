"""Choosing and reading a stratified sample."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas_surrogate.dataset.images.files import named_dataset, open_folder, open_npz
from nas_surrogate.dataset.images.objects import (
    MAX_ITEMS,
    loaded_by,
    open_dataset,
    open_pair,
    open_stream,
)
from nas_surrogate.dataset.images.source import (
    Array,
    ImageSource,
    Picture,
    shrink,
    stack,
)

_DEFAULT_CACHE = "~/.cache/nas-surrogate/datasets"


class Images(NamedTuple):
    """A sample, and what is known of the whole that it was drawn from.

    Attributes:
        x: The images as NCHW, from 0 to 1.
        y: Their labels, from 0.
        classes: Each label's name.
        counts: The number of images of each class in the whole.
        size: The median height and width before shrinking.
        is_stratified: False if the labels could not be had without reading every image. The
            sample is then a plain random one, and ``counts`` is estimated from it.
    """

    x: NDArray[np.float32]
    y: NDArray[np.int64]
    classes: tuple[str, ...]
    counts: NDArray[np.int64]
    size: tuple[int, int]
    is_stratified: bool


def load_images(
    source: Any,
    *,
    max_images: int | Callable[[int, int], int],
    max_side: int,
    seed: int,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Images:
    """Read a shuffled, stratified sample. Only the sampled images are decoded.

    Args:
        source: An ``.npz`` file, a folder with one subfolder per class, the name of a torchvision
            dataset, an ``(x, y)`` pair, a torch Dataset, or None for scikit-learn's digits. Of
            several splits, the training one is read.
        max_images: The size of the sample, or a function of the numbers of images and classes
            that gives it. Classes keep their shares, except that each gets two images where there
            is room, so that the sample can be split.
        max_side: Larger images shrink to this many pixels on their longer side. Images of mixed
            sizes are then brought to their median size.
        seed: Picks the sample and its order.
        cache_dir: Where torchvision's datasets are kept, and downloaded to if missing.

    Raises:
        TypeError: If the source is none of these.
        ValueError: If the source cannot be read as labelled images. Unreadable files are left out
            instead, with a warning that names them.
    """
    if max_side < 1 or (isinstance(max_images, int) and max_images < 1):
        raise ValueError(f"Sizes must be positive, but got {max_images=} and {max_side=}.")
    sample_size = max_images if callable(max_images) else lambda *_: max_images
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The dataset"
    rng = np.random.default_rng(seed)

    def shrunk(picture: Picture) -> Picture:
        pixels, size, label, dtype = picture
        if dtype is not None:
            return picture
        return Picture(shrink(pixels, max_side), size or pixels.shape[1:], label, pixels.dtype)

    if hasattr(source, "batch_sampler"):
        source = loaded_by(source)
    if _is_stream(source):
        opened = open_stream(source, sample_size(MAX_ITEMS, MAX_ITEMS), shrunk, rng.spawn(1)[0])
    else:
        opened = _open(source, Path(cache_dir or _DEFAULT_CACHE).expanduser())
    chosen = _choose(name, opened, sample_size, rng)
    read = zip(chosen, opened.read(chosen), strict=True)
    pictures = {index: shrunk(picture) for index, picture in read if picture is not None}
    order = rng.permutation(list(pictures)).astype(int)
    sample = [pictures[index] for index in order]
    labels = opened.labels
    if isinstance(labels, int) or _contradict(sample, labels[order]):
        n_images = labels if isinstance(labels, int) else len(labels)
        classes, y = _classify(name, np.array([picture.label for picture in sample]), ())
        counts = np.diff((np.bincount(y).cumsum() * n_images / len(chosen)).round(), prepend=0)
        is_stratified = len(chosen) == n_images
    else:
        classes, labels = _classify(name, labels, opened.names)
        y, is_stratified = labels[order], True
        if lost := [classes[label] for label in np.setdiff1d(labels, y)]:
            raise ValueError(f"No image of class {lost[0]!r} in {name} is readable. Remove it.")
        counts = np.bincount(np.delete(labels, [i for i in chosen if i not in pictures]))
    if not all(np.isfinite(picture.pixels).all() for picture in sample):
        raise ValueError(f"{name} has NaN or infinite pixels. Replace them with numbers.")
    height, width = np.median(np.array([picture.size for picture in sample]), axis=0)
    y, counts, size = y.astype(np.int64), counts.astype(np.int64), (int(height), int(width))
    return Images(stack(sample), y, classes, counts, size, is_stratified)


def _is_stream(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return isinstance(source, Iterator if data is None else (Iterator, data.IterableDataset))


def _open(source: Any, cache: Path) -> ImageSource:
    if source is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return open_pair(digits.images / 16, digits.target)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source and path.is_dir():
            return open_folder(path)
        if path.is_file():
            return open_npz(path)
        if not isinstance(source, str):  # A path is never a name, which would start a download.
            raise ValueError(f"{str(path)!r} is not a file or a folder. Check the path.")
        return open_dataset(named_dataset(source, cache))
    if isinstance(source, tuple | list) and len(source) == 2:
        return open_pair(*source)
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if is_indexed and not isinstance(source, Mapping) and not hasattr(source, "ndim"):
        return open_dataset(source)
    raise TypeError(
        "Expected an (images, labels) pair, a torch Dataset that has a length or is iterable, or "
        f"the path of an .npz file or an image folder, but got a {type(source).__name__}."
    )


def _choose(
    name: str, opened: ImageSource, sample_size: Callable[[int, int], int], rng: np.random.Generator
) -> list[int]:
    if isinstance(n_images := opened.labels, int):
        size = min(n_images, sample_size(n_images, 0))
        return sorted(rng.choice(n_images, size, replace=False).tolist())
    classes, labels = _classify(name, opened.labels, opened.names)  # type: ignore[arg-type]
    size = sample_size(len(labels), len(classes))
    if len(classes) > size:
        raise ValueError(
            f"{name} has {len(classes)} classes, too many for a sample of {size} "
            "images. Keep fewer classes, or check that the labels are classes."
        )
    if opened.kept is None:
        return _stratified_sample(labels, size, rng)
    return opened.kept[_stratified_sample(labels[opened.kept], size, rng)].tolist()


def _contradict(sample: Sequence[Picture], declared: Array) -> bool:
    """Whether the items group otherwise than declared, as a ``target_transform`` can make them."""
    read = [picture.label for picture in sample if picture.label is not None]
    pairs = set(zip(read, declared.tolist(), strict=False))
    return bool(read) and not len(pairs) == len(set(read)) == len(set(declared.tolist()))


def _classify(name: str, labels: Array, names: Sequence[Any]) -> tuple[tuple[str, ...], Array]:
    """The name of each class, and each image's index into them."""
    values, indices = np.unique(labels, return_inverse=True)
    items = values.tolist()
    if values.dtype.kind in "iu" and all(0 <= item < len(names) for item in items):
        items = [names[item] for item in items]
    classes = tuple(
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items
    )
    if len(classes) < 2:
        raise ValueError(f"{name} needs two or more classes, but has {list(classes)}.")
    return classes, indices


def _stratified_sample(labels: Array, n_images: int, rng: np.random.Generator) -> list[int]:
    """Rising indices. Each class queues at random, and advances at a pace set by its size."""
    shuffled = rng.permutation(len(labels))
    queue = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    place = np.arange(len(queue)) - np.repeat(np.cumsum(counts) - counts, counts)
    turn = np.where(place < 2, place - 2, (place + 0.5) / np.repeat(counts, counts))
    # Equal classes tie, and their names must not decide which of them gets the last places.
    first_seen = np.repeat(np.unique(labels, return_index=True)[1], counts)
    return sorted(queue[np.lexsort((first_seen, turn))[:n_images]].tolist())
