"""Learning curves as standard scores, so that the metric's scale and shape do not matter.

Curves are read at a few rungs. At each, a trial's score says how it stands among all trials at
that same rung. One that stopped earlier takes part with an imputed value, or else the few good
trials that go far would be scored only against each other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from nas_surrogate._internal.columns import Floats

# Gaps to the best value count as alike below this share of the usual gap.
_RESOLUTION = 0.2


@dataclass
class Scores:
    """Both have a row per trial, then some that only set the scale, and a column per rung.

    Attributes:
        values: The values given, and imputed ones for the rungs that were not reached.
        scores: Their standard scores within each column.
    """

    values: Floats
    scores: Floats

    @cached_property
    def in_order(self) -> list[Floats]:
        """For each rung, its known values and their scores, as two rising rows."""
        by_rung = np.sort([self.values.T, self.scores.T]).transpose(1, 0, 2)
        return [pair[:, ~np.isnan(pair[0])] for pair in by_rung]

    def of(self, rung: int, value: float) -> float:
        """The score that one more trial would have, with this value at a rung."""
        values, scores = self.in_order[rung]
        if not len(values):
            return 0.0
        inside = min(max(value, values[0]), values[-1])
        score = float(np.interp(inside, values, scores))
        if inside == value:
            return score
        # Few trials say little of the spread, but how far their curves climb gives a scale.
        climb = (np.nanmax(self.values) - np.nanmin(self.values)) / len(values)
        spread = values[-1] - values[len(values) // 2] + climb / 2 + 1e-12
        return score + 2 * math.tanh((value - inside) / spread / 2)


def standard_scores(values: Floats) -> Scores:
    """Score a table in which greater is better, NaN is not reached, and -inf has diverged.

    A score is the mean of two: the normal score of the value's rank, which no outlier can upset,
    and the log of its gap to the best value, which tells a near miss from a wide one. A trial has
    none before its first report.
    """
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    filled = _impute(np.maximum(values, low - 0.1 * (high - low) - 1e-9))
    leader = np.lexsort(np.where(np.isnan(values), -math.inf, values).T)[-1]
    filled = np.vstack([filled, _laggards(filled[leader])])
    is_known = ~np.isnan(filled)
    counts, columns = is_known.sum(axis=0).clip(1), np.arange(filled.shape[1])
    ordered = np.sort(filled, axis=0)
    ranks = np.empty_like(filled)
    for column, (own, all_) in enumerate(zip(filled.T, ordered.T, strict=True)):
        ranks[:, column] = all_.searchsorted(own) + all_.searchsorted(own, "right")
    by_rank = ndtri(np.where(is_known, (ranks / 2 + 0.125) / (counts + 0.25), 0.5))

    best, middle, poor = ordered[[counts - 1, (counts - 1) // 2, counts // 10], columns]
    usual = np.maximum(best - middle, 1e-3 * (best - poor))
    by_gap = -np.log(best - np.maximum(filled, poor) + _RESOLUTION * usual + 1e-300)
    by_gap = np.where(is_known, by_gap - np.where(is_known, by_gap, 0).sum(axis=0) / counts, 0)
    by_gap *= np.sqrt(np.square(by_rank).sum(axis=0) / (np.square(by_gap).sum(axis=0) + 1e-12))
    return Scores(filled, np.where(is_known, (by_rank + by_gap) / 2, math.nan))


def _laggards(leader: Floats) -> Floats:
    """Two runs that are some rungs behind the leader. They give a scale where trials are few."""
    delays, first = np.array([[2], [4]]), np.isnan(leader).argmin()
    earlier = np.maximum(np.arange(len(leader)) - delays, first)
    rows = leader - np.abs(leader[np.minimum(earlier + delays, len(leader) - 1)] - leader[earlier])
    return np.asarray(rows[(rows < leader).any(axis=1)])


def _impute(values: Floats) -> Floats:
    """A stopped trial keeps its place among those that went on, and gains as its neighbours."""
    filled = values.T.copy()
    is_known = ~np.isnan(filled)
    # For each rung after the first: the sorted values before and at it, of those that reached it.
    went_on = is_known[:-1] & is_known[1:]
    n_went_on = went_on.sum(axis=1).tolist()
    pairs = np.empty((2, len(went_on), len(values) + 1))
    pairs[:, :, 1:] = np.sort(np.where(went_on, [filled[:-1], filled[1:]], np.nan))
    # Runs at the bottom have learned nothing, and will gain nothing.
    firsts = values[np.arange(len(values)), is_known.argmax(axis=0)]
    bottom = np.sort(firsts)[len(values) // 10]
    pairs[:, :, 0] = np.fmin(bottom, np.nextafter(pairs[0, :, 1], -np.inf) - 1e-300)
    starts, gains, is_unknown = pairs[0], pairs[1] - pairs[0], ~is_known
    gains[:, 0] = np.fmin(gains[:, 1], 0)  # Where the others lose, so do they.
    for rung, n in enumerate(n_went_on):
        guesses = filled[rung] + np.interp(
            filled[rung], starts[rung, : n + 1], gains[rung, : n + 1]
        )
        np.copyto(filled[rung + 1], guesses, where=is_unknown[rung + 1])
    return filled.T
