"""Compilation with numba, on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from nas_surrogate._internal.extras import import_extra

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """The function as machine code that releases the GIL, cached on disk where that is possible."""
    numba = import_extra("numba", extra="refit")
    # Without the promise of no NaN, a running maximum cannot use vector instructions.
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"nnan", "nsz"}}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the install nor the home folder can be written to.
        return cast(F, numba.njit(**options)(function))
