"""Images that can only be iterated over, such as a torch IterableDataset's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from nas_surrogate.dataset.images.objects import one_item
from nas_surrogate.dataset.images.source import Picture, Source

# A stream that repeats itself for ever must not hang the caller.
MAX_ITEMS = 2_000_000


def open_stream(
    items: Iterable[Any],
    capacity: int,
    shrink: Callable[[Picture], Picture],
    rng: np.random.Generator,
) -> Source:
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
    return Source(
        np.array(labels), lambda indices: map(kept.get, indices), kept=np.array(sorted(kept), int)
    )


def _pictures(items: Iterable[Any]) -> Iterator[Picture]:
    index = 0
    try:
        for item in items:
            yield one_item(item)
            index += 1
    except Exception as error:  # It runs the user's code, and cannot go on after a fault.
        raise ValueError(
            f"Cannot read item {index} of the {type(items).__name__}: "
            f"{type(error).__name__}: {error}"
        ) from error
