"""Images that the caller holds: a pair of arrays or lists, a torch Dataset, or an iterator."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from nas_surrogate.dataset.images.source import (
    Array,
    ImageSource,
    Picture,
    channel_mover,
    flat_labels,
    from_pillow,
    one_by_one,
)

# Some are private, as torchvision's only public way to a label is to decode the image too.
_LABEL_HOLDERS = ("targets", "_labels", "_samples", "_flat_character_images", "labels", "y")
_IMAGE_KEYS = ("image", "img", "pixel_values", "x", "input")
_LABEL_KEYS = ("label", "labels", "target", "y", "fine_label")


def open_pair(x: Any, y: Any) -> ImageSource:
    """An array, a tensor or a list of images, and their labels. Nothing large is copied."""
    if hasattr(x, "iloc"):
        x = x.to_numpy()
    try:
        labels = flat_labels(_as_array(y))
        if len(x) != len(labels):
            raise ValueError(f"it has {len(x)} images but {len(labels)} labels")
        if getattr(x, "ndim", 0) > 1:
            channel_mover(tuple(x.shape))  # For its message.
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read the pair as (images, labels): {error}.") from error
    read = one_by_one(lambda i: Picture(_one_image(x[i])), lambda i: f"image {i} of the pair")
    return ImageSource(labels, read)


def open_dataset(dataset: Any) -> ImageSource:
    """Anything with a length whose items are ``(image, label)``, or mappings that hold the two."""
    name = type(dataset).__name__
    read = one_by_one(lambda i: _one_item(dataset[i]), lambda i: f"item {i} of the {name}")
    labels = _declared_labels(dataset)
    listed = getattr(dataset, "classes", None)
    # Imagenette lists several synonyms for each class.
    names = [n[0] if isinstance(n, tuple) else n for n in listed] if type(listed) is list else []
    return ImageSource(len(dataset) if labels is None else labels, read, names)


def loaded_by(loader: Any) -> Any:
    """The items that a DataLoader draws from, which its sampler may narrow to one split."""
    from torch.utils.data import Subset

    indices = getattr(loader.sampler, "indices", None)
    if indices is None:
        return loader.dataset
    return Subset(loader.dataset, _as_array(indices).tolist())


def _declared_labels(dataset: Any) -> Array | None:
    """Every item's label, if the Dataset keeps them where torch's and torchvision's do."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        whole = _declared_labels(dataset.dataset)
        candidates = [] if whole is None else [whole[_as_array(dataset.indices).astype(int)]]
    elif isinstance(getattr(dataset, "datasets", None), list):
        parts = [part for part in map(_declared_labels, dataset.datasets) if part is not None]
        candidates = [np.concatenate(parts)] if parts else []
    else:
        candidates = [getattr(dataset, name, None) for name in _LABEL_HOLDERS]
        candidates += getattr(dataset, "tensors", ())[1:2]
    for labels in candidates:
        with suppress(TypeError, ValueError, LookupError):
            if isinstance(labels[0], tuple):
                labels = [label for _, label in labels]
            if len(flat := flat_labels(_as_array(labels))) == len(dataset):
                return flat
    return None


def _one_item(item: Any) -> Picture:
    """An ``(image, label)`` pair, or a mapping that holds the two."""
    if isinstance(item, Mapping):
        found = [[item[key] for key in keys if key in item] for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
        if not all(found):
            raise ValueError(f"its keys {list(item)} do not include 'image' and 'label'")
        item = [values[0] for values in found]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ValueError(f"it is a {type(item).__name__}, not an (image, label) pair")
    label = _as_array(item[1])
    label = flat_labels(label.reshape(1) if label.size == 1 else np.stack([label, label]))
    return Picture(_one_image(item[0]), label=label[0])


def _one_image(image: Any) -> Array:
    if isinstance(image, Image.Image):
        return from_pillow(image)
    pixels = _as_array(image)
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"it holds {pixels.dtype} values, not numbers")
    return channel_mover((1, *pixels.shape))(pixels)


def _as_array(values: Any) -> Array:
    torch = sys.modules.get("torch")  # There can be no tensor unless the caller has imported it.
    if torch is not None and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


# A stream that repeats itself for ever must not hang the caller.
MAX_ITEMS = 2_000_000


def open_stream(
    items: Iterable[Any],
    capacity: int,
    shrink: Callable[[Picture], Picture],
    rng: np.random.Generator,
) -> ImageSource:
    """One pass, which keeps every label, ``capacity`` images at random, and two of each class."""
    labels: list[Any] = []
    counts: Counter[Any] = Counter()
    firsts: dict[int, Picture] = {}
    reservoir: dict[int, tuple[int, Picture]] = {}
    for index, picture in enumerate(_pictures(items)):
        if index == MAX_ITEMS:
            raise ValueError(
                f"The {type(items).__name__} has not ended after {MAX_ITEMS:,} items. Give a part "
                "of it, such as itertools.islice(data, 50_000)."
            )
        labels.append(picture.label)
        counts[picture.label] += 1
        if counts[picture.label] <= 2 and len(counts) <= capacity:
            firsts[index] = shrink(picture)
        if (slot := index if index < capacity else int(rng.integers(index + 1))) < capacity:
            reservoir[slot] = index, shrink(picture)
    kept = firsts | dict(reservoir.values())
    return ImageSource(
        np.array(labels), lambda indices: map(kept.get, indices), kept=np.array(sorted(kept), int)
    )


def _pictures(items: Iterable[Any]) -> Iterator[Picture]:
    index = 0
    try:
        for item in items:
            yield _one_item(item)
            index += 1
    except Exception as error:  # It runs the user's code, and cannot go on after a fault.
        raise ValueError(
            f"Cannot read item {index} of the {type(items).__name__}: "
            f"{type(error).__name__}: {error}"
        ) from error
