"""``describe_dataset``: sample, measure or find the measures in a cache, and predict a baseline."""

from __future__ import annotations

import hashlib
import os
import random
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from nas_surrogate._internal.checks import check_count, read_as, wrong_field
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.dataset.baseline import BaselineModel
from nas_surrogate.dataset.images import Images, load_images
from nas_surrogate.dataset.measures import MEASURES, PROBES, STEPS, TimedMeasures, measure
from nas_surrogate.names import listing

MAX_SIDE = 32
_SAMPLE_SHARE = 0.1
_MIN_SAMPLE, _MIN_PER_CLASS, _MAX_SAMPLE = 1000, 10, 5000
_MAX_NAMED_CLASSES = 3
_MAX_COPIES = 0.1

_CACHE_VARIABLE = "NAS_SURROGATE_CACHE"
_CACHE_FORMAT = FileFormat("nas-surrogate-measures", "a cache of measures", ("values", "seconds"))
# Raise it when a measure's definition changes, so that old entries are no longer found.
_DEFINITIONS = 1


class UnfamiliarDataWarning(UserWarning):
    """The data is unlike all that the predictor was fitted on."""


@dataclass(frozen=True, kw_only=True)
class DatasetDescription:
    """How hard a labelled image set is.

    Attributes:
        measures: The fifteen complexity measures, by name.
        baseline: The held-out accuracy, from 0 to 1, to expect of a good small CNN after 20 epochs.
        interval: The ends of its 90% interval.
        chance: The accuracy of always naming the largest class.
        widening: 1, or on unfamiliar data the factor by which that interval is widened.
        notes: What to know before trusting it, a sentence each.
        n_train: The number of training images that the baseline is for.
        shape: An image's channels, height and width; the median if they differ.
        seconds: What reading, each measure, the probe and the baseline took. If ``is_cached``,
            the measures and the probe were not run again, and their times are the first run's.
    """

    measures: Mapping[str, float]
    baseline: float
    interval: tuple[float, float]
    chance: float
    widening: float
    notes: tuple[str, ...]
    n_images: int
    n_train: int
    n_sampled: int
    n_classes: int
    shape: tuple[int, int, int]
    seconds: Mapping[str, float] = field(compare=False, repr=False)
    is_cached: bool = field(compare=False)

    @property
    def is_familiar(self) -> bool:
        """Whether the data is like some that the predictor was fitted on."""
        return self.widening == 1

    def __str__(self) -> str:
        low, high = self.interval
        return "\n".join(
            [
                f"{self.n_images:,} images of {'x'.join(map(str, self.shape))} in "
                f"{self.n_classes:,} classes; {self.n_sampled:,} sampled.",
                f"Baseline accuracy {self.baseline:.3f} (90% interval {low:.3f} to {high:.3f}) "
                f"from {self.n_train:,} training images; chance is {self.chance:.3f}.",
                *self.notes,
            ]
        )


def describe_dataset(
    data: Any, *, n_train: int | None = None, seed: int = 0, cache: bool = True
) -> DatasetDescription:
    """Measure a sample of an image set, and predict its baseline accuracy without training.

    Args:
        data: A torch Dataset, an ``(x, y)`` pair, an ``.npz`` file, or a folder with one subfolder
            of images per class.
        n_train: How many images a model will train on, if not all of them.
        seed: Picks the sample.
        cache: Whether to reuse and keep the measures, under a hash of the sample. The folder is
            ``$NAS_SURROGATE_CACHE``, or else ``~/.cache/nas-surrogate``.

    Raises:
        TypeError: If ``data`` is none of these.
        ValueError: If it cannot be read as labelled images of two or more classes.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> description = describe_dataset(load_digits(return_X_y=True), cache=False)
        >>> len(description.measures), description.baseline > 0.9
        (15, True)
    """
    start = time.perf_counter()
    sample = read_sample(data, n_train, seed)
    path, measured = _cache_path(sample, int(seed)) if cache else None, None
    with suppress(OSError, ValueError):  # A missing or damaged entry costs only time.
        measured = _CACHE_FORMAT.read(path, _parse_cache) if path else None
    reading_s, is_cached = time.perf_counter() - start, measured is not None
    notes = _sampling_notes(sample)
    if measured is None:
        measured = measure(sample, seed)
    if path and not is_cached:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _CACHE_FORMAT.write(path, measured._asdict())
        except OSError as error:
            cure = f"Set {_CACHE_VARIABLE} to a writable folder."
            notes.append(f"The measures were not cached: {error}. {cure}")

    start = time.perf_counter()
    row = inputs_of(sample, measured, n_train)
    value, half_width, widening, outliers = BaselineModel.shipped().estimate(row)
    if outliers:
        message = (
            f"This data is unlike any that the predictor was fitted on: {'; '.join(outliers)}. "
            "Its intervals are widened. Check it against a few real trials, and refit on them."
        )
        notes.insert(0, message)
        warnings.warn(message, UnfamiliarDataWarning, stacklevel=2)
    return DatasetDescription(
        measures={name: measured.values[name] for name in MEASURES},
        baseline=value,
        interval=(max(value - half_width, 0.0), min(value + half_width, 1.0)),
        chance=row["chance"],
        widening=widening,
        notes=tuple(notes),
        n_images=int(sample.counts.sum()),
        n_train=int(row["n_train"]),
        n_sampled=len(sample.y),
        n_classes=len(sample.classes),
        shape=(sample.x.shape[1], *sample.size),
        seconds={"reading": reading_s, **measured.seconds, "baseline": time.perf_counter() - start},
        is_cached=is_cached,
    )


def read_sample(data: Any, n_train: int | None, seed: int) -> Images:
    """The images that Stage 1 measures: a tenth, within a floor and a cap."""
    if data is None:
        raise TypeError("data is None. Give a Dataset, an (x, y) pair, an .npz file or a folder.")
    if not isinstance(seed, Integral) or seed < 0:
        raise wrong_field("seed", "a whole number from 0", seed)
    most = _MAX_SAMPLE if n_train is None else check_count("n_train", n_train)

    def size(n_images: int, n_classes: int) -> int:
        wanted = max(round(n_images * _SAMPLE_SHARE), _MIN_SAMPLE, _MIN_PER_CLASS * n_classes)
        return min(wanted, max(most, 2 * n_classes), _MAX_SAMPLE)

    with _own_random_state(int(seed)):
        sample = load_images(data, max_images=size, max_side=MAX_SIDE, seed=seed)
    if most < len(sample.classes):
        raise wrong_field("n_train", f"at least the number of classes, {len(sample.classes)}", most)
    if len(sample.y) == len(sample.classes):
        raise ValueError(
            f"Each of the {len(sample.y)} sampled images has a label of its own, so there is "
            "nothing to learn from. Check that the labels are classes, or add images."
        )
    if not np.ptp(sample.x, axis=0).any():
        raise ValueError(f"All {len(sample.y)} sampled images are the same. Check how they load.")
    return sample


def inputs_of(sample: Images, measured: TimedMeasures, n_train: int | None) -> dict[str, float]:
    """Stage 1's row for a measured sample."""
    n_train = int(n_train or sample.counts.sum())
    chance = float(sample.counts.max() / sample.counts.sum())
    skill, quarter_skill = (
        min(max((measured.values[name] - chance) / (1 - chance), 0.0), 1.0)
        for name in ("probe_accuracy", "quarter_accuracy")
    )
    return {
        **measured.values,
        "chance": chance,
        "skill": skill,
        "gain": max(skill - quarter_skill, 0.0),
        "growth": max(n_train / len(sample.y), 1.0),
        "n_train": n_train,
        "n_classes": len(sample.counts),
        "side": max(sample.size),
    }


@contextmanager
def _own_random_state(seed: int) -> Iterator[None]:
    """A Dataset's augmentation draws from the generators that the user has seeded for training.

    Other threads may be drawing from them too, and then they are neither seeded nor put back.
    """
    torch = sys.modules.get("torch")
    if torch is None or threading.active_count() > 1:
        yield
        return
    from nas_surrogate.features.isolation import restore_global_generators

    with restore_global_generators():
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed % 2**32)
        yield


def _sampling_notes(sample: Images) -> list[str]:
    notes = []
    if single := [name for name, n in zip(sample.classes, sample.counts, strict=True) if n == 1]:
        names = listing([*map(repr, single)], _MAX_NAMED_CLASSES)
        notes.append(f"A class with one image cannot be both learned and tested: {names}.")
    copies = 1 - len({zlib.crc32(image) for image in sample.x}) / len(sample.x)
    if copies > _MAX_COPIES:
        notes.append(
            f"{copies:.0%} of the sampled images are copies of others, so the baseline is too high "
            "for images that are new. Remove the copies."
        )
    if not sample.is_stratified:
        notes.append(
            "The Dataset does not list its labels, so the sample is a random one and rare classes "
            "may be missed. Give it a `targets` attribute for a stratified sample."
        )
    return notes


def _cache_path(sample: Images, seed: int) -> Path:
    """The entry for this sample. It depends on all that the measures do, and on no file's name."""
    digest = hashlib.sha256(repr((_DEFINITIONS, seed, sample.x.shape)).encode())
    for array in (sample.x, sample.y, sample.counts):
        digest.update(np.ascontiguousarray(array).data)
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(_CACHE_VARIABLE) or os.path.join(shared, "nas-surrogate")
    return Path(os.path.expanduser(folder), "measures", f"{digest.hexdigest()[:32]}.json")


def _parse_cache(document: Mapping[str, Any]) -> TimedMeasures:
    values = read_as(dict.fromkeys((*MEASURES, *PROBES), float), "values", document["values"])
    seconds = read_as(dict.fromkeys(STEPS, float), "seconds", document["seconds"])
    return TimedMeasures(values, seconds)
