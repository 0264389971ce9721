"""Distance correlation (Székely, Rizzo and Bakirov 2007) and its tests, in O(n log n)."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.screening.dcor_import import load_dcor

# Of standardised values. All but one being equal gives a variance of 0, up to rounding.
_LEAST_VARIANCE = 1e-11


def distance_correlation(x: Floats, y: Floats) -> float:
    """From 0 for independence to 1 for a straight line. Both must vary."""
    stats = load_dcor().distance_stats_sqr(standardised(x), standardised(y), method="avl")
    return math.sqrt(np.clip(stats.correlation_xy, 0.0, 1.0))


def t_test(x: Floats, y: Floats) -> float:
    """The p-value of Székely and Rizzo (2013). For single columns it is too small in the tail."""
    r = _bias_corrected(x, y)
    if abs(r) == 1:
        return float(r < 0)
    degrees = len(x) * (len(x) - 3) / 2 - 1
    return float(special.stdtr(degrees, -r * math.sqrt(degrees / (1 - r**2))))


def chi_square_test(x: Floats, y: Floats) -> float:
    """The p-value of Shen, Panda and Vogelstein (2022), which errs on the large side."""
    return float(special.chdtrc(1, max(len(x) * _bias_corrected(x, y) + 1, 0.0)))


def standardised(values: Floats) -> Floats:
    """With mean 0 and variance 1, or all 0. The AVL sums would lose an offset to cancellation."""
    if values.min() == values.max():
        return np.zeros(len(values))
    # A power of two scales exactly, and keeps the squares finite.
    scaled = np.ldexp(values, -math.frexp(np.abs(values).max())[1])
    centred = scaled - scaled.mean()
    return centred / centred.std()


def _bias_corrected(x: Floats, y: Floats) -> float:
    stats = load_dcor().u_distance_stats_sqr(standardised(x), standardised(y), method="avl")
    if min(stats.variance_x, stats.variance_y) < _LEAST_VARIANCE:
        return 0.0
    return float(np.clip(stats.correlation_xy, -1.0, 1.0))
