"""Image files in one subfolder per class."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nas_surrogate.dataset.images.pixels import from_pillow
from nas_surrogate.dataset.images.source import Picture, Source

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


def open_folder(root: Path) -> Source:
    """List the files. None is opened yet."""
    if training := _training_split(root):
        return open_folder(training)
    files = [(folder.name, path) for folder in _subfolders(root) for path in _image_files(folder)]
    if not files:
        raise ValueError(
            f"{root} has no subfolder with images. Lay it out as {root / 'CLASS' / 'IMAGE.png'}."
        )

    def read(indices: Sequence[int]) -> Iterator[Picture | None]:
        for index in indices:
            yield _read_file(files[index][1])

    return Source(np.array([label for label, _ in files]), read)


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


def _read_file(path: str) -> Picture | None:
    try:
        with Image.open(path) as image:
            full_width = image.width
            image.draft(None, _DRAFT_SIZE)
            factor = full_width / image.width
            upright = ImageOps.exif_transpose(image) or image
            size = round(upright.height * factor), round(upright.width * factor)
            return Picture(from_pillow(upright), size)
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        warnings.warn(f"Left out the unreadable image {path}: {error}", stacklevel=1)
        return None
