"""The torchvision datasets that can be asked for by name."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from nas_surrogate._internal.imports import import_extra
from nas_surrogate.dataset.images.pixels import from_pillow
from nas_surrogate.dataset.images.source import Picture, Source

# The classification datasets that download themselves, each with the attribute that holds its
# labels: torchvision's only public way to a label is to decode the image too.
LABEL_ATTRIBUTES = {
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


def open_named(text: str, cache: Path) -> Source:
    """The dataset that ``text`` names, downloaded to ``cache`` if it is not there."""
    wanted = re.sub(r"[-_ ]", "", text.lower())
    name = next((name for name in LABEL_ATTRIBUTES if name.lower() == wanted), None)
    if name is None:
        raise ValueError(
            f"{text!r} is not a file, a folder or a dataset that torchvision can fetch. Give an "
            ".npz file, a folder with one subfolder per class, or one of: "
            f"{', '.join(LABEL_ATTRIBUTES)}."
        )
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
    labels = getattr(dataset, LABEL_ATTRIBUTES[name])
    if isinstance(labels[0], tuple):
        labels = [label for _, label in labels]
    # Imagenette lists several synonyms for each class.
    names = [n[0] if isinstance(n, tuple) else n for n in getattr(dataset, "classes", ())]
    return Source(
        np.array(labels.tolist() if hasattr(labels, "tolist") else labels),
        lambda indices: (Picture(from_pillow(dataset[index][0])) for index in indices),
        names,
    )
