"""Learning curves as standard scores, so that the metric's scale and shape do not matter.

Curves are read at a few rungs. At each, a trial's score says how it stands among all trials at
that same rung. One that stopped earlier takes part with an imputed value, or else the few good
trials that go far would be scored only against each other.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from nas_surrogate._internal.columns import Floats

# Gaps to the best value count as alike below this share of the usual gap.
_RESOLUTION = 0.2


class Scores(NamedTuple):
    """Both have a row per trial and a column per rung.

    Attributes:
        values: The values given, and imputed ones for the rungs that were not reached.
        scores: Their standard scores within each column.
    """

    values: Floats
    scores: Floats


def standard_scores(values: Floats) -> Scores:
    """Score a table in which greater is better, NaN is not reached, and -inf has diverged.

    A score is the mean of two: the normal score of the value's rank, which no outlier can upset,
    and the log of its gap to the best value, which tells a near miss from a wide one.
    """
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    filled = _impute(np.maximum(values, low - 0.1 * (high - low) - 1e-9))
    n_trials = len(filled)
    ordered = np.sort(filled, axis=0)
    ranks = np.empty_like(filled)
    for column, (own, all_) in enumerate(zip(filled.T, ordered.T, strict=True)):
        ranks[:, column] = all_.searchsorted(own) + all_.searchsorted(own, "right")
    by_rank = ndtri((ranks / 2 + 0.125) / (n_trials + 0.25))

    gaps = ordered[-1] - np.maximum(filled, ordered[n_trials // 10])
    usual = ordered[-1] - ordered[(n_trials - 1) // 2]
    by_gap = -np.log(gaps + _RESOLUTION * np.maximum(usual, 1e-3 * gaps.max(axis=0)) + 1e-300)
    by_gap -= by_gap.sum(axis=0) / n_trials
    by_gap *= np.sqrt(np.square(by_rank).sum(axis=0) / (np.square(by_gap).sum(axis=0) + 1e-12))
    return Scores(filled, (by_rank + by_gap) / 2)


def _impute(values: Floats) -> Floats:
    """A stopped trial keeps its place among those that went on, and gains as its neighbours."""
    filled = values.T.copy()
    is_known = ~np.isnan(filled)
    first = filled[0][is_known[0]]
    if len(first) < len(values):
        filled[0][~is_known[0]] = np.median(first) if len(first) else 0.0
    # For each rung after the first: the sorted values before and at it, of those that reached it.
    went_on = is_known[:-1] & is_known[1:]
    n_went_on = went_on.sum(axis=1).tolist()
    pairs = np.empty((2, len(went_on), len(values) + 1))
    pairs[:, :, 1:] = np.sort(np.where(went_on, [filled[:-1], filled[1:]], np.nan))
    # Runs at the bottom have learned nothing, and will gain nothing.
    bottom = np.sort(filled[0])[len(values) // 10]
    pairs[:, :, 0] = np.fmin(bottom, np.nextafter(pairs[0, :, 1], -np.inf) - 1e-300)
    starts, gains, is_unknown = pairs[0], pairs[1] - pairs[0], ~is_known
    for rung, n in enumerate(n_went_on):
        guesses = filled[rung] + np.interp(
            filled[rung], starts[rung, : n + 1], gains[rung, : n + 1]
        )
        np.copyto(filled[rung + 1], guesses, where=is_unknown[rung + 1])
    return filled.T
