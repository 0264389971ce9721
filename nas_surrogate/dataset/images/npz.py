"""Images in an ``.npz`` file, read a row at a time."""

from __future__ import annotations

import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from nas_surrogate.dataset.images.pixels import channel_mover
from nas_surrogate.dataset.images.source import Array, Picture, Source, flat_labels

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


def open_npz(path: Path, open_files: ExitStack) -> Source:
    """The file stays open until ``open_files`` is closed."""

    def unreadable(error: Exception) -> ValueError:
        return ValueError(
            f"Cannot read {path} as an .npz file of images and labels: {error}. "
            "Write it with numpy.savez(path, x=images, y=labels)."
        )

    faults = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)
    try:
        archive = open_files.enter_context(zipfile.ZipFile(path))
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        named = (pair for pair in _NPZ_KEYS if set(pair) <= members.keys())
        keys = next(named, None) or _pair_by_shape(archive, members)
        pixels = _NpyReader(open_files.enter_context(archive.open(members[keys[0]])))
        labels = flat_labels(_read_member(archive, members[keys[1]]))
        channels_first = channel_mover(pixels.shape)
        if pixels.dtype.kind not in "biuf":
            raise ValueError(f"its images hold {pixels.dtype} values, not numbers")
        if pixels.shape[0] != len(labels):
            raise ValueError(f"it has {pixels.shape[0]} images but {len(labels)} labels")
        names = _npz_class_names(archive, members.get("classes") or members.get("class_names"))
    except faults as error:
        raise unreadable(error) from error

    def read(indices: Sequence[int]) -> Iterator[Picture]:
        try:
            yield from (Picture(channels_first(row)) for row in pixels.rows(indices))
        except faults as error:
            raise unreadable(error) from error

    return Source(labels, read, names)


def _pair_by_shape(archive: zipfile.ZipFile, members: Mapping[str, str]) -> tuple[str, str]:
    """The names of the images and of their labels, if only one pair of arrays can be those."""
    shapes = {}
    for name, member in members.items():
        if member.endswith(".npy"):
            with archive.open(member) as stream:
                shapes[name] = _NpyReader(stream).shape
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


class _NpyReader:
    """Reads chosen rows from an .npy stream, where ``numpy.load`` would hold all in memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read_header(stream)
        self._stream = stream

    def whole(self) -> Array:
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled Python objects, which are not safe to load; convert such labels "
                "with .astype(str)"
            )
        return self._take(self.shape).reshape(self.shape, order="F" if self._fortran_order else "C")

    def rows(self, indices: Sequence[int]) -> Iterator[Array]:
        if self._fortran_order:  # Each row is spread over the whole file.
            yield from self.whole()[list(indices)]
            return
        row_shape, position = self.shape[1:], 0
        stride = max(1, _SKIP_BYTES // (math.prod(row_shape) * self.dtype.itemsize))
        for index in indices:
            # Reading past, unlike seeking, keeps the archive's checksum at work.
            for start in range(position, index, stride):
                self._take((min(stride, index - start), *row_shape))
            yield self._take(row_shape).reshape(row_shape)
            position = index + 1

    def _take(self, shape: Sequence[int]) -> Array:
        n_bytes = math.prod(shape) * self.dtype.itemsize
        data = self._stream.read(n_bytes)
        if len(data) < n_bytes:
            raise ValueError("an array is cut short")
        return np.frombuffer(data, self.dtype)


def _read_member(archive: zipfile.ZipFile, member: str) -> Array:
    with archive.open(member) as stream:
        return _NpyReader(stream).whole()


def _npz_class_names(archive: zipfile.ZipFile, member: str | None) -> list[Any]:
    try:
        return [] if member is None else _read_member(archive, member).ravel().tolist()
    except ValueError:
        return []  # Pickled names are no reason to refuse the images: numbers will do.
