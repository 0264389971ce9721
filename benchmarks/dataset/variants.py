"""The datasets of the baseline-plus-offset corpus: each shared image set, and variants of it.

Changing a variant invalidates its runs in ``recorded/dataset-runs.csv``.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

RUNS = Path(__file__).parents[1] / "recorded" / "dataset-runs.csv"

_VALID_SHARE = 0.25
_MAX_VALID = 500
# For each source, how many classes are few and how many are some. None is all of them.
_SUBSETS = {
    "animal_mnist": (3, 5),
    "cifar10": (3, 5),
    "cifar100": (15, 40),
    "fashion_mnist": (3, 5),
    "mnist": (3, 5),
    "omniglot": (30, 100),
    "pneumoniamnist": (None, None),
    "sign_digits": (3, 5),
}
_COLOUR = ("cifar10", "cifar100", "sign_digits")


@dataclass(frozen=True)
class Variant:
    """One dataset. Changes to classes, labels and pixels apply to its held-out images too.

    Attributes:
        source: The image set that it comes from, which is its fold.
        label: What sets it apart from the other variants of that source.
        n_classes: How many classes are kept, at random.
        share: The share of the training images that is kept.
        max_train: About the most training images that are kept.
        label_noise: The share of labels that is drawn again at random.
        shift: The most pixels by which an image is moved each way, round its edges.
        side: The side that images are scaled to, which keeps a run to seconds on one core.
        grey: Whether colour is removed.
        file: The name of its images' file, if that is not the source's.
    """

    source: str
    label: str
    n_classes: int | None = None
    share: float = 1.0
    max_train: int = 700
    label_noise: float = 0.0
    shift: int = 0
    side: int | None = 14
    grey: bool = False
    file: str | None = None

    @property
    def name(self) -> str:
        return f"{self.source}/{self.label}"


class Split(NamedTuple):
    """Images as uint8 with channels last, and labels from 0."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_valid: np.ndarray
    y_valid: np.ndarray


def _variants_of(source: str) -> list[Variant]:
    few, some = _SUBSETS[source]
    # A thousand images are too few for hundreds of classes.
    learnable = some if source in ("cifar100", "omniglot") else None
    return [
        Variant(source, "small-whole"),
        *[Variant(source, f"small-classes{few}", n_classes=few)] * (few is not None),
        Variant(source, "small-few", n_classes=some, share=0.15),
        Variant(source, "small-labels40", n_classes=some, label_noise=0.4),
        Variant(source, "small-shifted", n_classes=some, shift=2),
        *[Variant(source, "small-grey", grey=True)] * (source in _COLOUR),
        Variant(source, "native", n_classes=learnable, max_train=1000, side=None),
        Variant(source, "full", max_train=6000, side=None),
    ]


# Never fitted on: scikit-learn's 8-pixel digits.
UNSEEN = Variant("digits", "whole", max_train=2000, side=None)
# From the first 32,000 of Fashion-MNIST's training images.
_LARGE = Variant("fashion_mnist", "full-20000", max_train=20_000, file="fashion_mnist_32000")
VARIANTS = [*(variant for source in _SUBSETS for variant in _variants_of(source)), _LARGE, UNSEEN]


@lru_cache(maxsize=8)
def build(data: Path, variant: Variant) -> Split:
    """The variant's images, the same on every call."""
    rng = np.random.default_rng(zlib.crc32(variant.name.encode()))
    x, y = read_source(data, variant)
    classes = rng.permutation(np.unique(y))[: variant.n_classes]
    train, valid = [], []
    for label in classes:
        members = rng.permutation(np.flatnonzero(y == label))
        n_valid = max(1, round(len(members) * _VALID_SHARE))
        n_kept = min(
            round((len(members) - n_valid) * variant.share), variant.max_train // len(classes)
        )
        valid.append(members[:n_valid][: max(2, _MAX_VALID // len(classes))])
        train.append(members[n_valid:][: max(2, n_kept)])
    order = np.concatenate(train + valid)
    n_train = sum(map(len, train))
    x, y = _change_pixels(x[order], variant, rng), np.unique(y[order], return_inverse=True)[1]
    redrawn = rng.random(len(y)) < variant.label_noise
    y = np.where(redrawn, rng.integers(len(classes), size=len(y)), y)
    return Split(x[:n_train], y[:n_train], x[n_train:], y[n_train:])


def read_source(data: Path, variant: Variant) -> tuple[np.ndarray, np.ndarray]:
    if variant == UNSEEN:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return (digits.images[..., None] * 255 / 16).astype(np.uint8), digits.target
    with np.load(data / "images" / f"{variant.file or variant.source}.npz") as arrays:
        return arrays["x"], arrays["y"]


def _change_pixels(x: np.ndarray, variant: Variant, rng: np.random.Generator) -> np.ndarray:
    if variant.grey:
        x = (x @ np.array([[0.299], [0.587], [0.114]])).round().astype(np.uint8)
    if side := variant.side:
        images = (Image.fromarray(image.squeeze()) for image in x)
        scaled = [image.resize((side, side), Image.Resampling.BILINEAR) for image in images]
        x = np.stack(scaled).reshape(len(x), side, side, -1)
    if variant.shift:
        moves = rng.integers(-variant.shift, variant.shift + 1, (len(x), 2))
        x = np.stack([np.roll(image, move, (0, 1)) for image, move in zip(x, moves, strict=True)])
    return x
