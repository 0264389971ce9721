"""A name or a path to a surrogate."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

from nas_surrogate.dataset.surrogate import DatasetSurrogate
from nas_surrogate.latency.profile import PROFILES, DeviceProfile
from nas_surrogate.surrogates.base import Surrogate, read_surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula
from nas_surrogate.surrogates.trees import TreeEnsemble

# The "kind" field of a stored file, and the class that reads it.
KINDS: dict[str, type[Surrogate]] = {
    Formula.kind: Formula,
    GroupedFormula.kind: GroupedFormula,
    TreeEnsemble.kind: TreeEnsemble,
    DatasetSurrogate.kind: DatasetSurrogate,
    DeviceProfile.kind: DeviceProfile,
}

# Each built-in name, and its file within the package.
BUILT_IN: dict[str, str] = {
    "lemur-prior": "surrogates/fitted/lemur-prior.json",
    "lemur-formula": "surrogates/fitted/lemur-formula.json",
    "lemur-formula-60": "surrogates/fitted/lemur-formula-60.json",
    "universal": "surrogates/published/universal.json",
    "celeba-gender": "surrogates/published/celeba-gender.json",
    "cifar-10": "surrogates/published/cifar-10.json",
    "cifar-10-compute": "surrogates/published/cifar-10-compute.json",
    "cifar-10-simple": "surrogates/published/cifar-10-simple.json",
    "cifar-100": "surrogates/published/cifar-100.json",
    "imagenette": "surrogates/published/imagenette.json",
    "mnist": "surrogates/published/mnist.json",
    "places365": "surrogates/published/places365.json",
    "svhn": "surrogates/published/svhn.json",
    **PROFILES,
}


def load(name_or_path: str | os.PathLike[str]) -> Surrogate:
    """Load a built-in surrogate by name, or a saved one from its file.

    Args:
        name_or_path: A built-in name or a path. A built-in name wins over a file of that name,
            which ``"./mnist"`` or a ``Path`` still reaches.

    Raises:
        ValueError: If there is no such name or file, or the file is not a valid surrogate.

    Example:
        >>> load("mnist").predict({"lr": [0.001, 0.01]}).round(3)
        array([0.915, 0.963])
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"Expected a surrogate's name or path, but got {name_or_path!r}.")
    if isinstance(name_or_path, str) and name_or_path in BUILT_IN:
        return read_surrogate(Path(__file__).parent / BUILT_IN[name_or_path], KINDS)
    path = os.path.expanduser(name_or_path)
    if not os.path.isfile(path):
        raise ValueError(
            f"{os.fspath(name_or_path)!r} is neither a file nor a built-in surrogate. "
            f"Give the path of a saved one, or one of: {', '.join(BUILT_IN)}."
        )
    return read_surrogate(Path(path), KINDS)


@cache
def built_in(name: str) -> Surrogate:
    """A built-in surrogate, read once and shared, so it must not be changed."""
    return load(name)
