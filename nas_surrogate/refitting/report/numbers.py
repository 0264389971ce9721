"""Numbers for reading."""

from __future__ import annotations

import math

from nas_surrogate.formula.export_mathml import MINUS

MISSING = "\N{EN DASH}"


def figure(value: float, decimals: int = 3) -> str:
    """A score. Large ones lose their decimals, and one that could not be had is a dash."""
    if math.isnan(value):
        return MISSING
    if math.isinf(value):
        text = "-∞" if value < 0 else "∞"
    elif abs(value) >= 1e6:
        text = f"{value:.2g}"
    else:
        n_whole_digits = len(f"{abs(value):.0f}")
        text = f"{value:z,.{max(decimals + 1 - n_whole_digits, 0)}f}"
    return text.replace("-", MINUS)


def quantity(value: float, digits: int = 4) -> str:
    """A value in unknown units, to some significant digits."""
    if not math.isfinite(value):
        return figure(value)
    is_whole = 10 ** (digits - 1) <= abs(value) < 1e7
    return (f"{value:,.0f}" if is_whole else f"{value:z.{digits}g}").replace("-", MINUS)


def rounded(constant: float) -> float:
    """Four digits, and more near 1: as the base of a power, 0.99996 is nothing like 1."""
    gap = abs(abs(constant) - 1)
    digits = 2 - math.floor(math.log10(gap)) if 0 < gap < 0.01 else 4
    shortened = float(f"{constant:.{digits}g}")
    return shortened if math.isfinite(shortened) else constant
