"""A small labelled sample of images, from wherever the user keeps them."""

from __future__ import annotations

import math
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nas_surrogate.extras import import_extra

_Array: TypeAlias = NDArray[Any]

_DEFAULT_CACHE = "~/.cache/nas-surrogate/datasets"
_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)
_NPZ_KEYS = (
    ("x", "y"),
    ("images", "labels"),
    ("x_train", "y_train"),
    ("train_x", "train_y"),
    ("train_images", "train_labels"),
    ("data", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
)
# The classification datasets that download themselves, each with the attribute that holds its
# labels: torchvision's only public way to a label is to decode the image too.
_TORCHVISION_LABELS = {
    "CIFAR10": "targets",
    "CIFAR100": "targets",
    "Country211": "targets",
    "DTD": "_labels",
    "EMNIST": "targets",
    "EuroSAT": "targets",
    "FashionMNIST": "targets",
    "FGVCAircraft": "_labels",
    "Flowers102": "_labels",
    "Food101": "_labels",
    "GTSRB": "_samples",
    "Imagenette": "_samples",
    "KMNIST": "targets",
    "MNIST": "targets",
    "Omniglot": "_flat_character_images",
    "OxfordIIITPet": "_labels",
    "SEMEION": "labels",
    "STL10": "labels",
    "SVHN": "labels",
    "USPS": "targets",
}


class Images(NamedTuple):
    """Images as float32 NCHW from 0 to 1, int64 labels from 0, and each label's name."""

    x: NDArray[np.float32]
    y: NDArray[np.int64]
    classes: tuple[str, ...]


class _Source(NamedTuple):
    """Every image's label, and a way to read some of the images.

    ``read`` takes rising indices and yields channels-first arrays, or None for an unreadable one.
    ``names`` are the names of integer labels.
    """

    labels: _Array
    read: Callable[[Sequence[int]], Iterable[_Array | None]]
    names: Sequence[Any] = ()


def load_images(
    source: str | None,
    *,
    max_images: int,
    max_side: int,
    seed: int,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Images:
    """Read a shuffled, stratified sample. Only the sampled images are decoded.

    Args:
        source: An ``.npz`` file, a folder with one subfolder per class, the name of a torchvision
            dataset, or None for scikit-learn's digits. Of several splits, the training one is read.
        max_images: The size of the sample. Classes keep their shares, except that each gets two
            images where there is room, so that the sample can be split.
        max_side: Larger images shrink to this many pixels on their longer side. Images of mixed
            sizes are then brought to their median size.
        seed: Picks the sample and its order.
        cache_dir: Where torchvision's datasets are kept, and downloaded to if missing.

    Raises:
        ValueError: If the source cannot be read as labelled images. A folder's unreadable files
            are left out instead, with a warning that names them.
    """
    if min(max_images, max_side) < 1:
        raise ValueError(f"Sizes must be positive, but got {max_images=} and {max_side=}.")
    with ExitStack() as open_files:
        opened = _open(source, Path(cache_dir or _DEFAULT_CACHE).expanduser(), open_files)
        values, labels = np.unique(opened.labels, return_inverse=True)
        classes = _class_names(values, opened.names)
        if len(classes) < 2:
            raise ValueError(f"{source} needs two or more classes, but has {list(classes)}.")
        if len(classes) > max_images:
            raise ValueError(
                f"{source} has {len(classes)} classes, too many for a sample of {max_images} "
                "images. Ask for more images, or check that the labels are classes."
            )
        rng = np.random.default_rng(seed)
        chosen = _stratified_sample(labels, max_images, rng)
        images = {
            index: _shrink(image, max_side)
            for index, image in zip(chosen, opened.read(chosen), strict=True)
            if image is not None
        }
    order = rng.permutation(list(images)).astype(int)
    if lost := [classes[label] for label in np.setdiff1d(labels, labels[order])]:
        raise ValueError(f"No image of class {lost[0]!r} in {source} is readable. Remove it.")
    x = _stack([images[index] for index in order])
    if not np.isfinite(x).all():
        raise ValueError(f"{source} has NaN or infinite pixels. Replace them with numbers.")
    return Images(_to_unit_range(x), labels[order].astype(np.int64), classes)


def _open(source: str | None, cache: Path, open_files: ExitStack) -> _Source:
    if source is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _Source(digits.target, lambda indices: digits.images[indices, None] / 16)
    path = Path(source).expanduser()
    if source and path.is_dir():
        return _open_folder(path)
    if path.is_file():
        return _open_npz(path, open_files)
    for name in _TORCHVISION_LABELS:
        if name.lower() == re.sub(r"[-_ ]", "", source.lower()):
            return _open_torchvision(name, cache)
    raise ValueError(
        f"{source!r} is not a file, a folder or a dataset that torchvision can fetch. Give an .npz "
        f"file, a folder with one subfolder per class, or one of: {', '.join(_TORCHVISION_LABELS)}."
    )


def _class_names(values: _Array, names: Sequence[Any]) -> tuple[str, ...]:
    items = values.tolist()
    if values.dtype.kind in "iu" and all(0 <= item < len(names) for item in items):
        items = [names[item] for item in items]
    return tuple(
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items
    )


def _stratified_sample(labels: _Array, n_images: int, rng: np.random.Generator) -> list[int]:
    """Rising indices. Each class queues at random, and advances at a pace set by its size."""
    shuffled = rng.permutation(len(labels))
    queue = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    place = np.arange(len(queue)) - np.repeat(np.cumsum(counts) - counts, counts)
    turn = np.where(place < 2, place - 2, (place + 0.5) / np.repeat(counts, counts))
    return sorted(queue[np.argsort(turn, kind="stable")[:n_images]].tolist())


def _shrink(image: _Array, max_side: int) -> _Array:
    _, height, width = image.shape
    scale = min(1.0, max_side / max(height, width))
    return _resize(image, max(1, round(height * scale)), max(1, round(width * scale)))


def _resize(image: _Array, height: int, width: int) -> _Array:
    image = image.astype(np.float32, copy=False)
    if image.shape[1:] == (height, width):
        return image
    return np.stack(
        [
            np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
            for plane in image
        ]
    )


def _stack(images: list[_Array]) -> NDArray[np.float32]:
    shapes = np.array([image.shape for image in images])
    height, width = np.median(shapes[:, 1:], axis=0).astype(int).tolist()
    x = np.empty((len(images), shapes[:, 0].max(), height, width), dtype=np.float32)
    for slot, image in zip(x, images, strict=True):
        slot[:] = _resize(image, height, width)  # A grey image fills every channel.
    return x


def _to_unit_range(x: NDArray[np.float32]) -> NDArray[np.float32]:
    low, high = float(x.min()), float(x.max())
    # The slack is for the overshoot that interpolation leaves in images that were scaled to 0-1.
    if low > -0.25 and high < 1.25:
        return x.clip(0, 1)
    if low >= 0 and high < 256:
        return (x / np.float32(255)).clip(0, 1)
    # Standardised or 16-bit pixels have no agreed range.
    return ((x - np.float32(low)) / np.float32(high - low or 1)).clip(0, 1)


def _open_npz(path: Path, open_files: ExitStack) -> _Source:
    def unreadable(error: Exception) -> ValueError:
        return ValueError(
            f"Cannot read {path} as an .npz file of images and labels: {error}. "
            "Write it with numpy.savez(path, x=images, y=labels)."
        )

    faults = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)
    try:
        archive = open_files.enter_context(zipfile.ZipFile(path))
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        keys = next((pair for pair in _NPZ_KEYS if set(pair) <= members.keys()), None)
        if keys is None:
            raise ValueError(
                f"its arrays are {list(members)[:10]}, not a pair such as "
                + ", ".join("/".join(pair) for pair in _NPZ_KEYS[:5])
            )
        pixels = _NpyReader(open_files.enter_context(archive.open(members[keys[0]])))
        labels = _flat_labels(_read_member(archive, members[keys[1]]))
        channels_first = _channel_mover(pixels.shape)
        if pixels.dtype.kind not in "biuf":
            raise ValueError(f"its images hold {pixels.dtype} values, not numbers")
        if pixels.shape[0] != len(labels):
            raise ValueError(f"it has {pixels.shape[0]} images but {len(labels)} labels")
        names = _npz_class_names(archive, members.get("classes") or members.get("class_names"))
    except faults as error:
        raise unreadable(error) from error

    def read(indices: Sequence[int]) -> Iterator[_Array]:
        try:
            yield from map(channels_first, pixels.rows(indices))
        except faults as error:
            raise unreadable(error) from error

    return _Source(labels, read, names)


class _NpyReader:
    """Reads chosen rows from an .npy stream, where ``numpy.load`` would hold all in memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read_header(stream)
        self._stream = stream

    def whole(self) -> _Array:
        if self.dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which are not safe to load")
        return self._take(self.shape).reshape(self.shape, order="F" if self._fortran_order else "C")

    def rows(self, indices: Sequence[int]) -> Iterator[_Array]:
        if self._fortran_order:  # Each row is spread over the whole file.
            yield from self.whole()[list(indices)]
            return
        row_shape, position = self.shape[1:], 0
        for index in indices:
            # Reading past, unlike seeking, keeps the archive's checksum at work.
            for _ in range(index - position):
                self._take(row_shape)
            yield self._take(row_shape).reshape(row_shape)
            position = index + 1

    def _take(self, shape: Sequence[int]) -> _Array:
        n_bytes = math.prod(shape) * self.dtype.itemsize
        data = self._stream.read(n_bytes)
        if len(data) < n_bytes:
            raise ValueError("an array is cut short")
        return np.frombuffer(data, self.dtype)


def _read_member(archive: zipfile.ZipFile, member: str) -> _Array:
    with archive.open(member) as stream:
        return _NpyReader(stream).whole()


def _npz_class_names(archive: zipfile.ZipFile, member: str | None) -> list[Any]:
    try:
        return [] if member is None else _read_member(archive, member).ravel().tolist()
    except ValueError:
        return []  # Pickled names are no reason to refuse the images: numbers will do.


def _channel_mover(shape: Sequence[int]) -> Callable[[_Array], _Array]:
    """A function that takes one image from an array of this shape to channels first."""
    if len(shape) == 3 and all(shape):
        return lambda image: image[None]
    if len(shape) == 4 and all(shape) and min(shape[1], shape[3]) <= 4:
        return lambda image: np.moveaxis(image, -1, 0) if shape[3] <= shape[1] else image
    raise ValueError(
        f"its images have shape {tuple(shape)}, not (N, H, W), (N, H, W, C) or (N, C, H, W) "
        "with up to 4 channels"
    )


def _flat_labels(labels: _Array) -> _Array:
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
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


def _open_folder(root: Path) -> _Source:
    # Otherwise a dataset that comes split would have the classes "test" and "train".
    for folder in _subfolders(root):
        if folder.name.lower() in ("train", "training") and len(_subfolders(folder)) > 1:
            return _open_folder(folder)
    files = [
        (folder.name, path)
        for folder in _subfolders(root)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _IMAGE_SUFFIXES
        and not any(map(_is_clutter, path.parts[len(folder.parts) :]))
    ]
    if not files:
        raise ValueError(
            f"{root} has no subfolder with images. Lay it out as {root / 'CLASS' / 'IMAGE.png'}."
        )

    def read(indices: Sequence[int]) -> Iterator[_Array | None]:
        for index in indices:
            yield _read_image_file(files[index][1])

    return _Source(np.array([label for label, _ in files]), read)


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read_image_file(path: Path) -> _Array | None:
    try:
        with Image.open(path) as image:
            return _pixels(ImageOps.exif_transpose(image) or image)
    # Pillow reports some broken PNG files as syntax errors.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        warnings.warn(f"Left out the unreadable image {path}: {error}", stacklevel=1)
        return None


def _pixels(image: Image.Image) -> _Array:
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


def _open_torchvision(name: str, cache: Path) -> _Source:
    dataset_class = getattr(import_extra("torchvision.datasets", extra="vision"), name)
    options = {"split": "balanced"} if name == "EMNIST" else {}
    try:
        # With its files in place, torchvision does not touch the network.
        dataset = dataset_class(str(cache), download=True, **options)
    except Exception as error:  # Mirrors, archives and parsers each have their own kinds.
        raise ValueError(
            f"Cannot download or read {name} in {cache}: {error}. Check the connection, delete "
            "any damaged files there, or give an .npz file or an image folder instead."
        ) from error
    labels = getattr(dataset, _TORCHVISION_LABELS[name])
    if isinstance(labels[0], tuple):
        labels = [label for _, label in labels]
    # Imagenette lists several synonyms for each class.
    names = [n[0] if isinstance(n, tuple) else n for n in getattr(dataset, "classes", ())]
    return _Source(
        np.array(labels.tolist() if hasattr(labels, "tolist") else labels),
        lambda indices: (_pixels(dataset[index][0]) for index in indices),
        names,
    )
