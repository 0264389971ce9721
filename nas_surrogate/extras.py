"""Imports of optional dependencies."""

from __future__ import annotations

import importlib
from types import ModuleType


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or raise an error that says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs nas-surrogate's '{extra}' extra: in the folder that you "
            f'installed from, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
