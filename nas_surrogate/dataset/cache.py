"""Measures kept on disk under a hash of what was measured. A fault here costs only time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nas_surrogate._internal.checks import check_number, check_record
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.dataset.images import Images
from nas_surrogate.dataset.measures import MEASURES, PROBES, STEPS, Measured

FOLDER_VARIABLE = "NAS_SURROGATE_CACHE"

_FORMAT = FileFormat("nas-surrogate-measures", "a cache of measures", ("values", "seconds"))
# Raise it when a measure's definition changes, so that old entries are no longer found.
_DEFINITIONS = 1


def path_for(sample: Images, seed: int) -> Path:
    """The entry for this sample. It depends on all that the measures do, and on no file's name."""
    digest = hashlib.sha256(repr((_DEFINITIONS, seed, sample.x.shape)).encode())
    for array in (sample.x, sample.y, sample.counts):
        digest.update(np.ascontiguousarray(array).data)
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(FOLDER_VARIABLE) or os.path.join(shared, "nas-surrogate")
    return Path(os.path.expanduser(folder), "measures", f"{digest.hexdigest()[:32]}.json")


def read(path: Path) -> Measured | None:
    """The entry, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return _FORMAT.read(path, _parse)
    return None


def write(path: Path, measured: Measured) -> str | None:
    """Keep the entry, or say why it could not be kept."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _FORMAT.write(path, measured._asdict())
    except OSError as error:
        return f"The measures were not cached: {error}. Set {FOLDER_VARIABLE} to a writable folder."
    return None


def _parse(document: Mapping[str, Any]) -> Measured:
    def numbers(field: str, names: tuple[str, ...]) -> dict[str, float]:
        record = check_record(field, document[field], required=names)
        return {name: check_number(name, record[name]) for name in names}

    return Measured(numbers("values", (*MEASURES, *PROBES)), numbers("seconds", STEPS))
