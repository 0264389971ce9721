"""Images on disk: a folder per class, an ``.npz`` file, or a torchvision dataset by its name."""

from __future__ import annotations

import itertools
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image, ImageOps

from nas_surrogate._internal.imports import import_extra
from nas_surrogate._internal.sqlite import refuse_database
from nas_surrogate.dataset.images.source import (
    Array,
    ImageSource,
    Picture,
    channel_mover,
    flat_labels,
    from_pillow,
    one_by_one,
)

_IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
    | {".webp"}
)
# A large JPEG decodes many times faster at a fraction of its size, but no smaller than this.
_DRAFT_SIZE = (128, 128)
_SPLIT = re.compile(
    r"(?:.*[-_ ])?(train|test|val|valid|validation|dev|eval)(?:ing)?"
    r"(?:[-_ ]?(?:set|data|images|\d+))?",
    re.IGNORECASE,
)


def open_folder(root: Path) -> ImageSource:
    """List the files. None is opened yet."""
    if training := _training_split(root):
        return open_folder(training)
    files = [(folder.name, path) for folder in _subfolders(root) for path in _image_files(folder)]
    if not files:
        raise ValueError(
            f"{root} has no subfolder with images. Lay it out as {root / 'CLASS' / 'IMAGE.png'}."
        )
    labels, paths = zip(*files, strict=True)
    return ImageSource(
        np.array(labels), one_by_one(lambda i: _read_file(paths[i]), lambda i: f"image {paths[i]}")
    )


def _training_split(root: Path) -> Path | None:
    """Otherwise a dataset that comes split would have the classes "test" and "train"."""
    folders = _subfolders(root)
    splits = {f: match[1].lower() for f in folders if (match := _SPLIT.fullmatch(f.name))}
    is_split = len(set(splits.values())) > 1
    is_all_splits = is_split and len(splits) == len(folders)
    for folder, split in splits.items():
        # A lone "freight_train" is a class, and so is a "train" that holds its images itself.
        is_plain = folder.name.lower() in ("train", "training") or len(folders) == 1
        has_classes = (is_plain or is_split) and len(_subfolders(folder)) > 1
        if split == "train" and (has_classes or is_all_splits):
            return folder
    if is_all_splits:
        raise ValueError(
            f"The subfolders of {root} are splits, not classes: "
            f"{', '.join(folder.name for folder in folders)}. Give one of them."
        )
    return None


def _image_files(folder: Path) -> list[str]:
    """Plain strings, since half a million ``Path`` objects take ten seconds to make and sort."""
    files = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _is_clutter(name)]
        files += [
            os.path.join(parent, name)
            for name in names
            if os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES and not _is_clutter(name)
        ]
    return sorted(files)


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _is_clutter(path.name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read_file(path: str) -> Picture:
    with Image.open(path) as image:
        full_width = image.width
        image.draft(None, _DRAFT_SIZE)
        factor = full_width / image.width
        upright = ImageOps.exif_transpose(image) or image
        size = round(upright.height * factor), round(upright.width * factor)
        return Picture(from_pillow(upright), size)


_SKIP_BYTES = 2**18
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
_LABEL_NAME = re.compile(r"label|target|class|^y|_y$")


def open_npz(path: Path) -> ImageSource:
    """Read the labels. Of the images, ``numpy.load`` would hold all in memory."""
    with _archive(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        named = (pair for pair in _NPZ_KEYS if set(pair) <= members.keys())
        x, y = (members[key] for key in next(named, None) or _pair_by_shape(archive, members))
        shape, is_fortran, dtype = _header(archive.open(x))
        labels, channels_first = flat_labels(_whole(archive, y)), channel_mover(shape)
        if dtype.kind not in "biuf":
            raise ValueError(f"its images hold {dtype} values, not numbers")
        if shape[0] != len(labels):
            raise ValueError(f"it has {shape[0]} images but {len(labels)} labels")
        names = []
        with suppress(KeyError, ValueError):  # Without names, or with pickled ones, numbers do.
            names = (
                _whole(archive, members.get("classes") or members["class_names"]).ravel().tolist()
            )

    def read(indices: Sequence[int]) -> Iterator[Picture]:
        with _archive(path) as archive:
            # In Fortran's order, each image is spread over the whole file.
            rows = (
                _whole(archive, x)[list(indices)] if is_fortran else _rows(archive.open(x), indices)
            )
            yield from (Picture(channels_first(row)) for row in rows)

    return ImageSource(labels, read, names)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        refuse_database(path)
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read {path} as an .npz file of images and labels: {str(error).rstrip('.')}. "
            "Write it with numpy.savez(path, x=images, y=labels)."
        ) from error


def _pair_by_shape(archive: zipfile.ZipFile, members: Mapping[str, str]) -> tuple[str, str]:
    """The names of the images and of their labels, if only one pair of arrays can be those."""
    shapes = {
        name: _header(archive.open(m))[0] for name, m in members.items() if m.endswith(".npy")
    }
    pairs = [
        (x, y)
        for x, y in itertools.permutations(shapes, 2)
        if len(shapes[y]) in (1, 2) and shapes[x][:1] == shapes[y][:1]
        if math.prod(shapes[x]) > math.prod(shapes[y])
    ]
    pairs = [(x, y) for x, y in pairs if len(shapes[x]) > 2] or pairs
    pairs = [(x, y) for x, y in pairs if "train" in x and "train" in y] or pairs
    pairs = [(x, y) for x, y in pairs if _LABEL_NAME.search(y)] or pairs
    if len(pairs) != 1:
        raise ValueError(
            f"its arrays are {list(members)[:10]}, not a pair such as "
            + ", ".join("/".join(pair) for pair in _NPZ_KEYS[:5])
        )
    return pairs[0]


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """An array's shape, whether it is in Fortran's order, and its type."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)


def _whole(archive: zipfile.ZipFile, member: str) -> Array:
    if _header(archive.open(member))[2].hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are not safe to load; convert such labels "
            "with .astype(str)"
        )
    return npy.read_array(archive.open(member))


def _rows(stream: IO[bytes], indices: Sequence[int]) -> Iterator[Array]:
    shape, _, dtype = _header(stream)
    start, n_bytes = stream.tell(), math.prod(shape[1:]) * dtype.itemsize
    for index in indices:
        # Reading past, unlike seeking, keeps the archive's checksum at work.
        while stream.read(min(start + index * n_bytes - stream.tell(), _SKIP_BYTES)):
            pass
        if len(data := stream.read(n_bytes)) < n_bytes:
            raise ValueError("an array is cut short")
        yield np.frombuffer(data, dtype).reshape(shape[1:])


# The classification datasets that download themselves.
_NAMED = (
    "CIFAR10, CIFAR100, Country211, DTD, EMNIST, EuroSAT, FashionMNIST, FGVCAircraft, Flowers102, "
    "Food101, GTSRB, Imagenette, KMNIST, MNIST, Omniglot, OxfordIIITPet, SEMEION, STL10, SVHN, USPS"
)


def named_dataset(text: str, cache: Path) -> Any:
    """The Dataset that ``text`` names, downloaded to ``cache`` if it is not there."""
    wanted = re.sub(r"[-_ ]", "", text.lower())
    name = next((name for name in _NAMED.split(", ") if name.lower() == wanted), None)
    if name is None:
        raise ValueError(
            f"{text!r} is not a file, a folder or a dataset that torchvision can fetch. Give an "
            f".npz file, a folder with one subfolder per class, or one of: {_NAMED}."
        )
    dataset_class = getattr(import_extra("torchvision.datasets", extra="vision"), name)
    options = {"split": "balanced"} if name == "EMNIST" else {}
    try:
        # With its files in place, torchvision does not touch the network.
        return dataset_class(str(cache), download=True, **options)
    except Exception as error:  # Mirrors, archives and parsers each have their own kinds.
        raise ValueError(
            f"Cannot download or read {name} in {cache}: {error}. Check the connection, delete "
            "any damaged files there, or give an .npz file or an image folder instead."
        ) from error
