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
    one.kind: one
    for one in (Formula, GroupedFormula, TreeEnsemble, DatasetSurrogate, DeviceProfile)
}

_FITTED = ["lemur-prior", "lemur-formula", "lemur-formula-60"]
_PUBLISHED = ["universal", "celeba-gender", "cifar-10", "cifar-10-compute", "cifar-10-simple"]
_PUBLISHED += ["cifar-100", "imagenette", "mnist", "places365", "svhn"]
# Each built-in name, and its file within the package.
BUILT_IN: dict[str, str] = {
    **{name: f"surrogates/fitted/{name}.json" for name in _FITTED},
    **{name: f"surrogates/published/{name}.json" for name in _PUBLISHED},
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
