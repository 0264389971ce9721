"""Columns that hold a result again, perhaps rescaled or as an error."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nas_surrogate._internal.columns import Floats

# Each as a factor and a shift.
_FORMS = [(1, 0), (-1, 0), (-1, 1), (-1, 100), (0.01, 0), (100, 0), (-0.01, 1), (1e-3, 0), (1e3, 0)]
# A share of the result's own spread.
_NEAR = 0.02
# What is lost in writing four significant digits.
_RELATIVE_ROUNDING = 5e-4


def resembles(column: Floats, result: Floats) -> bool:
    """Whether the column is close to the result, as a good estimate of it may be too."""
    return any(True for _ in _near_forms(column, result))


def repeats(column: Floats, result: Floats) -> bool:
    """Whether the column is the result itself, apart from rounding."""
    return any(np.mean(gaps <= rounding) >= 0.9 for gaps, rounding in _near_forms(column, result))


def _near_forms(column: Floats, result: Floats) -> Iterator[tuple[Floats, Floats]]:
    """For each form that is near: each row's gap, and the most of it that rounding can explain."""
    is_known = np.isfinite(column) & np.isfinite(result)
    x, y = column[is_known], result[is_known]
    if len(y) < 3:
        return
    spread = np.abs(y - np.median(y)).mean()
    for factor, shift in _FORMS:
        gaps = np.abs(factor * x + shift - y)
        if gaps.mean() < _NEAR * spread:
            last_places = abs(factor) * _last_place(x) + _last_place(y)
            yield gaps, last_places / 2 + _RELATIVE_ROUNDING * np.abs(y)


def _last_place(numbers: Floats) -> float:
    """The unit to which the numbers are rounded, or 0 if they have many decimals."""
    places = (n for n in range(7) if np.allclose(numbers, numbers.round(n), rtol=1e-7, atol=0))
    return 10.0 ** -next(places, np.inf)
